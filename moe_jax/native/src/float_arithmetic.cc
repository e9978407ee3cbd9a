// Products with float weights, which multiply activations as they are.
#include "arithmetic.h"

namespace moe {
namespace {

class FloatArithmetic final : public Arithmetic {
 public:
  FloatArithmetic(const Weights& weights, const Kernels& simd) : Arithmetic(weights, simd) {
    row_bytes_ = w_.inputs * sizeof(float);
  }

  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of) const override {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = row_of ? row_of(index) : index;
      simd_.to_float(x.data + row * w_.inputs * float_bytes(x.dtype), x.dtype, w_.inputs,
                     reinterpret_cast<float*>(prepared + index * prepared_bytes()));
    }
  }

  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const override {
    const byte* corner = w_.values.at(expert * w_.inputs * w_.outputs + column);
    simd_.multiply_floats(rows, {corner, w_.values.dtype, w_.inputs, width, w_.outputs}, out);
  }
};

}  // namespace

std::unique_ptr<const Arithmetic> float_arithmetic(const Weights& weights, const Kernels& simd) {
  return std::make_unique<FloatArithmetic>(weights, simd);
}

}  // namespace moe
