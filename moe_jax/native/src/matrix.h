// Products of any two float matrices, either of which may be transposed, as training needs them.
#pragma once

#include "kernels.h"

namespace moe {

// A view of floats.
class Matrix {
 public:
  Matrix(const StoredRows& stored) : stored_(stored) {}
  Matrix(Rows rows, int64_t width)
      : stored_{reinterpret_cast<const byte*>(rows.data), DType::kFloat32, rows.count, width,
                rows.stride * int64_t{sizeof(float)}} {}
  // Of a row-major array, from the element `first` on.
  Matrix(const Array& array, int64_t rows, int64_t columns, int64_t first = 0)
      : stored_{array.at(first), array.dtype, rows, columns, columns * array.item_bytes} {}

  int64_t rows() const { return is_transposed_ ? stored_.width : stored_.count; }
  int64_t columns() const { return is_transposed_ ? stored_.count : stored_.width; }
  Matrix transposed() const;
  // At most `count` rows or columns.
  Matrix rows(int64_t first, int64_t count) const;
  Matrix columns(int64_t first, int64_t count) const {
    return transposed().rows(first, count).transposed();
  }
  // The matrix must be as it is stored.
  Matrix picked(const int64_t* rows, int64_t count) const;
  void pack(const PackedMatrix& to) const;

 private:
  friend class LeftOperand;
  StoredRows stored_;
  bool is_transposed_ = false;
};

// Float32 scratch rows, an odd number of cache lines apart so that they share no cache set.
class Sums {
 public:
  Sums(int64_t count, int64_t width)
      : width_(width), memory_(count * stride()), rows_{memory_.get(), count, stride()} {}

  float* operator[](int64_t row) const { return rows_[row]; }
  Rows rows() const { return rows_; }
  Rows rows(int64_t first, int64_t count, int64_t column = 0) const {
    return {rows_[first] + column, count, rows_.stride};
  }
  Matrix matrix() const { return {rows_, width_}; }
  void clear() const { std::fill(rows_[0], rows_[rows_.count], 0.0f); }
  // Row i goes to the elements of `out` from first + i * stride on.
  void write(const Array& out, int64_t first, int64_t stride) const;

 private:
  int64_t stride() const { return (ceil_div(width_, kPanel) | 1) * kPanel; }

  int64_t width_;
  Scratch<float> memory_;
  Rows rows_;
};

// What operands are rounded to for a result of this type: bfloat16 if that is the result's type
// and the processor has such products, or else float32.
DType operand_type(DType result);

// It may refer to the matrix's memory.
class LeftOperand {
 public:
  LeftOperand(const Matrix& matrix, DType type);
  const byte* const* rows(int64_t first = 0) const { return rows_ + first; }

 private:
  Scratch<const byte*> rows_;
  Scratch<byte> copy_{0};
};

class RightOperand {
 public:
  RightOperand(const Matrix& matrix, DType type);
  // out = left x this, or with `adds`, out += that.
  void multiply(const byte* const* left, Rows out, bool adds) const {
    multiply(left, 0, rows_, out, adds);
  }
  // The same with only some rows of this.
  void multiply(const byte* const* left, int64_t first, int64_t count, Rows out, bool adds) const;

 private:
  int64_t rows_, columns_;
  Scratch<byte> memory_;
  PackedMatrix packed_;
};

// The most terms of a sum, rows and columns that make a product stay in cache.
constexpr int64_t kCachedDepth = 256, kCachedRows = 192, kCachedColumns = 256;

// out = left x right, or with `adds`, out += that. The sums may have any number of terms.
void multiply(const Matrix& left, const Matrix& right, DType type, Rows out, bool adds = false);

}  // namespace moe
