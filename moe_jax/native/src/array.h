// Views of XLA's buffers, scratch memory and small integer helpers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>

namespace moe {

using std::byte;

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat8, kInt8, kOther };

constexpr int64_t float_bytes(DType type) { return type == DType::kFloat32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Guards an assumption about shapes that memory safety rests on. Python has checked it already.
inline void require(bool holds, const char* assumption) {
  if (!holds) throw std::invalid_argument(assumption);
}

// A dense row-major array owned by XLA.
struct Array {
  byte* data;
  DType dtype;
  int64_t item_bytes;
  const int64_t* dims;
  int64_t rank;

  int64_t dim(int64_t axis) const {
    require(axis < rank, "an operand has too few axes");
    return dims[axis];
  }
  int64_t size() const {
    int64_t product = 1;
    for (int64_t axis = 0; axis < rank; ++axis) product *= dims[axis];
    return product;
  }
  bool is_float() const { return dtype <= DType::kFloat16; }
  byte* at(int64_t element) const { return data + element * item_bytes; }

  // The elements, which the caller is about to treat as `count` values of type T.
  template <class T>
  T* as(int64_t count) const {
    require(item_bytes == sizeof(T) && size() == count, "an operand has the wrong size or type");
    return reinterpret_cast<T*>(data);
  }
  void require_floats(int64_t count) const {
    require(is_float() && size() == count, "a float operand has the wrong size or type");
  }
};

constexpr int64_t kCacheLine = 64;

// Memory that starts on a cache line. It may be given back on any thread, with the same size.
void* borrow_memory(size_t bytes);
void give_back_memory(void* memory, size_t bytes) noexcept;

// Uninitialized values.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(count ? static_cast<T*>(borrow_memory(count * sizeof(T))) : nullptr,
              GiveBack{count * sizeof(T)}) {}
  T* get() const { return data_.get(); }
  T* operator+(int64_t offset) const { return get() + offset; }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  struct GiveBack {
    size_t bytes;
    void operator()(T* data) const { give_back_memory(data, bytes); }
  };
  std::unique_ptr<T, GiveBack> data_;
};

}  // namespace moe
