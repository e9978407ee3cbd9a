// Products with weights that have an adapter: x @ w + scale * (x @ a) @ b.
#include "arithmetic.h"

namespace moe {
namespace {

// A prepared row is the base's, and then the row in float32.
class AdaptedArithmetic final : public Arithmetic {
 public:
  AdaptedArithmetic(const Weights& weights, const Kernels& simd,
                    std::unique_ptr<const Arithmetic> base)
      : Arithmetic(weights, simd), base_(std::move(base)) {
    row_bytes_ = base_->prepared_bytes() + w_.inputs * sizeof(float);
  }

  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of) const override {
    require(!x.scales, "an adapter needs float activations");
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = row_of ? row_of(index) : index;
      byte* to = prepared + index * prepared_bytes();
      base_->prepare(x, 0, 1, to, [=](int64_t) { return row; });
      simd_.to_float(x.data + row * w_.inputs * float_bytes(x.dtype), x.dtype, w_.inputs,
                     reinterpret_cast<float*>(to + base_->prepared_bytes()));
    }
  }

  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const override {
    base_->multiply(expert, rows, column, width, out);
    const auto& [a, b, rank, scale] = w_.adapter;
    const Scratch<float> memory(out.count * round_up(rank, kPanel));
    const Rows narrow{memory.get(), out.count, round_up(rank, kPanel)};
    const Scratch<const byte*> floats(out.count);
    FloatPanels wide = row_major(b, expert, rank, w_.outputs, column, width);
    wide.adds = true;
    for (int64_t r = 0; r < rank; ++r) {
      for (int64_t at = 0; at < width * b.item_bytes; at += kCacheLine) {
        __builtin_prefetch(wide.data + r * wide.input_bytes + at);
      }
    }
    const StoredRows first{a.at(expert * w_.inputs * rank), a.dtype, w_.inputs, rank,
                           rank * a.item_bytes};
    for (int64_t i = 0; i < out.count; ++i) {
      const auto x = reinterpret_cast<const float*>(rows[i] + base_->prepared_bytes());
      simd_.multiply_narrow(x, first, scale, narrow[i]);
      floats[i] = reinterpret_cast<const byte*>(narrow[i]);
    }
    simd_.multiply_floats(wide, floats.get(), out);
  }

 private:
  const std::unique_ptr<const Arithmetic> base_;
};

}  // namespace

std::unique_ptr<const Arithmetic> with_adapter(const Weights& weights, const Kernels& simd,
                                               std::unique_ptr<const Arithmetic> base) {
  if (weights.adapter.rank == 0) return base;
  return std::make_unique<AdaptedArithmetic>(weights, simd, std::move(base));
}

}  // namespace moe
