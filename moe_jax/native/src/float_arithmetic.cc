// Products with float and fp8 weights, which multiply activations as they are.
#include "arithmetic.h"

namespace moe {
namespace {

class FloatArithmetic final : public Arithmetic {
 public:
  FloatArithmetic(const Weights& weights, const Kernels& simd) : Arithmetic(weights, simd) {
    row_bytes_ = round_up(w_.inputs, kPairRun) * input_bytes_;
  }

  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of) const override {
    require(!in_bfloat16_ || x.dtype != DType::kFloat16, "activations are not as described");
    const int64_t used = w_.inputs * input_bytes_;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = row_of ? row_of(index) : index;
      const byte* from = x.data + row * w_.inputs * float_bytes(x.dtype);
      byte* to = prepared + index * prepared_bytes();
      if (in_bfloat16_ && x.dtype == DType::kFloat32) {
        simd_.from_float(reinterpret_cast<const float*>(from), w_.inputs, DType::kBFloat16, to);
      } else if (in_bfloat16_) {
        std::memcpy(to, from, used);
      } else {
        simd_.to_float(from, x.dtype, w_.inputs, reinterpret_cast<float*>(to));
      }
      std::fill(to + used, to + row_bytes_, byte{0});
    }
  }

  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const override {
    const MultiplyFloats kernel = in_bfloat16_ ? simd_.multiply_bfloats : simd_.multiply_floats;
    const DType dtype = w_.values.dtype;
    const int64_t panel_row = kPanel * w_.values.item_bytes;
    if (dtype == DType::kFloat8) {
      const Strip strip(w_, simd_, expert, column, width);
      kernel({strip.codes, dtype, w_.inputs, width, panel_row, w_.lines() * kLineBytes, w_.group,
              strip.scales, w_.groups(), strip.group_bytes},
             rows, out);
    } else {
      kernel(row_major(w_.values, expert, w_.inputs, w_.outputs, column, width), rows, out);
    }
  }

 private:
  // The two kernels round differently, so the choice must not depend on the number of rows.
  const bool in_bfloat16_ =
      simd_.multiply_bfloats && w_.meets_bfloat16 &&
      (w_.values.dtype == DType::kBFloat16 ||
       (w_.values.dtype == DType::kFloat8 && (w_.groups() == 1 || w_.group % kPairRun == 0)));
  const int64_t input_bytes_ = in_bfloat16_ ? 2 : 4;
};

}  // namespace

std::unique_ptr<const Arithmetic> float_arithmetic(const Weights& weights, const Kernels& simd) {
  return std::make_unique<FloatArithmetic>(weights, simd);
}

}  // namespace moe
