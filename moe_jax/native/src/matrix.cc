#include "matrix.h"

namespace moe {

Matrix Matrix::transposed() const {
  Matrix result = *this;
  result.is_transposed_ = !is_transposed_;
  return result;
}

Matrix Matrix::rows(int64_t first, int64_t count) const {
  Matrix result = *this;
  StoredRows& stored = result.stored_;
  (is_transposed_ ? stored.width : stored.count) = std::min(count, rows() - first);
  if (is_transposed_) {
    stored.data += first * float_bytes(stored.dtype);
  } else if (stored.picks) {
    stored.picks += first;
  } else {
    stored.data += first * stored.stride;
  }
  return result;
}

Matrix Matrix::picked(const int64_t* rows, int64_t count) const {
  Matrix result = *this;
  result.stored_.picks = rows, result.stored_.count = count;
  return result;
}

void Matrix::pack(const PackedMatrix& to) const {
  (is_transposed_ ? kernels().pack_transposed : kernels().pack)(stored_, to);
}

void Sums::write(const Array& out, int64_t first, int64_t stride) const {
  for (int64_t row = 0; row < rows_.count; ++row) {
    kernels().from_float(rows_[row], width_, out.dtype, out.at(first + row * stride));
  }
}

DType operand_type(DType result) {
  return result == DType::kBFloat16 && kernels().multiply_bfloats ? result : DType::kFloat32;
}

LeftOperand::LeftOperand(const Matrix& matrix, DType type) : rows_(matrix.rows()) {
  const StoredRows& stored = matrix.stored_;
  // Rows that lie a multiple of this apart would evict one another.
  constexpr int64_t kConflictBytes = 1024;
  if (type == DType::kFloat32 && stored.dtype == type && !matrix.is_transposed_ &&
      stored.stride % kConflictBytes != 0) {
    for (int64_t row = 0; row < stored.count; ++row) rows_[row] = stored[row];
    return;
  }
  const int64_t panel_bytes = kPanel * float_bytes(type);
  const int64_t used = ceil_div(matrix.columns(), kPanel) * panel_bytes;
  const int64_t read = round_up(used, kCacheLine), stride = read | kCacheLine;
  static_assert(kPairRun * float_bytes(DType::kBFloat16) == kCacheLine);
  copy_ = Scratch<byte>(matrix.rows() * stride);
  matrix.pack({copy_.get(), type, stride, panel_bytes});
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    rows_[row] = copy_ + row * stride;
    std::fill_n(copy_ + row * stride + used, read - used, byte{0});
  }
}

RightOperand::RightOperand(const Matrix& matrix, DType type)
    : rows_(matrix.rows()),
      columns_(round_up(matrix.columns(), kPanel)),
      memory_((rows_ | 1) * columns_ * float_bytes(type)),
      packed_{memory_.get(), type, kPanel * float_bytes(type),
              (rows_ | 1) * kPanel * float_bytes(type)} {
  matrix.pack(packed_);
}

void RightOperand::multiply(const byte* const* left, int64_t first, int64_t count, Rows out,
                            bool adds) const {
  const auto& [data, type, row_bytes, panel_bytes] = packed_;
  FloatPanels panels{data + first * row_bytes, type, count, columns_, row_bytes, panel_bytes};
  panels.adds = adds;
  const Kernels& simd = kernels();
  (type == DType::kFloat32 ? simd.multiply_floats : simd.multiply_bfloats)(panels, left, out);
}

void multiply(const Matrix& left, const Matrix& right, DType type, Rows out, bool adds) {
  for (int64_t first = 0; first < right.rows(); first += kCachedDepth) {
    const LeftOperand rows(left.columns(first, kCachedDepth), type);
    RightOperand(right.rows(first, kCachedDepth), type).multiply(rows.rows(), out, adds || first);
  }
}

}  // namespace moe
