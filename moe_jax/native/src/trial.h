// Runs an op on a small made-up problem, to compare one instruction set's answer with another's.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "call.h"
#include "kernels.h"

namespace moe {

// Says what `kernels` gets wrong, or returns an empty string. The problems are in known_answers.cc.
std::string find_wrong_answer(const Kernels& kernels, const Kernels& trusted);

// While one of these lives, kernels() gives its table on this thread.
struct KernelsOnTrial {
  explicit KernelsOnTrial(const Kernels& kernels);
  ~KernelsOnTrial();
};

// Operands and results are added in the order that the op takes them.
class Trial final : Call {
 public:
  using Shape = std::vector<int64_t>;

  Trial(const Kernels& kernels, const Kernels& trusted) : kernels_(kernels), trusted_(trusted) {}

  // Random bytes, half of which hold the extremes of int8 or of int4.
  void add_codes(const Shape& shape);
  // Random powers of two, by which products are exact.
  void add_scales(const Shape& shape, DType dtype);
  // Random multiples of 1/128 from -1 to 1, which every float type holds.
  void add_floats(const Shape& shape, DType dtype);
  void add_integers(const Shape& shape, const std::vector<int32_t>& values);
  void add_result(const Shape& shape, DType dtype = DType::kFloat32);

  void set_integer(const std::string& name, int64_t value) { integers_[name] = {value}; }
  void set_integers(const std::string& name, const Shape& values) { integers_[name] = values; }
  void set_real(const std::string& name, float value) { reals_[name] = value; }

  // Whether both sets' results differ by no more than `tolerance` anywhere. NaN never agrees.
  bool agrees(void (*op)(Call&), float tolerance = 0);

 private:
  struct Buffer {
    Buffer(const Shape& shape, DType dtype, int64_t item_bytes);
    Shape shape;
    Array array;
    Scratch<byte> memory;
  };

  Array operand() override { return operands_.at(next_operand_++).array; }
  Array result() override { return results_.at(next_result_++).array; }
  int64_t integer(std::string_view name) const override { return *integers(name, 1); }
  const int64_t* integers(std::string_view name, size_t count) const override;
  float real(std::string_view name) const override { return reals_.at(std::string(name)); }
  const Pool& pool() const override { return pool_; }

  uint64_t random_bits();
  template <class Draw>
  void add_drawn(const Shape& shape, DType dtype, Draw draw);
  std::vector<float> answer(void (*op)(Call&), const Kernels& kernels);

  const Kernels &kernels_, &trusted_;
  const Pool pool_{1, nullptr};
  std::deque<Buffer> operands_, results_;
  size_t next_operand_ = 0, next_result_ = 0;
  std::map<std::string, Shape> integers_;
  std::map<std::string, float> reals_;
  uint64_t state_ = 0x9e3779b97f4a7c15;
};

}  // namespace moe
