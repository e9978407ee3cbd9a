// What layers do to each token between their products.
#include "../call.h"
#include "../kernels.h"

namespace moe {
namespace {

// Calls change(index, values) on a float32 copy of each row of `x`, and writes that to `out`.
template <class Change>
void change_rows(Call& call, const Array& x, const Array& out, int64_t width, Change change) {
  const Kernels& simd = kernels();
  x.require_floats(x.dim(0) * width);
  out.require_floats(x.size());
  call.pool().for_rows(x.dim(0), width, [&](int64_t begin, int64_t end) {
    const Scratch<float> values(width);
    for (int64_t row = begin; row < end; ++row) {
      simd.to_float(x.at(row * width), x.dtype, width, values.get());
      change(row, values.get());
      simd.from_float(values.get(), width, out.dtype, out.at(row * width));
    }
  });
}

}  // namespace

void rms_norm(Call& call) {
  const Kernels& simd = kernels();
  const Array x = call.operand(), stored_scale = call.operand();
  const int64_t width = x.dim(1);
  stored_scale.require_floats(width);
  const Scratch<float> scale(width);
  simd.to_float(stored_scale.data, stored_scale.dtype, width, scale.get());
  const float eps = call.real("eps");
  change_rows(call, x, call.result(), width,
              [&](int64_t, float* values) { simd.normalize(values, width, scale.get(), eps); });
}

void rotate(Call& call) {
  const Kernels& simd = kernels();
  const Array x = call.operand(), all_turns = call.operand();
  const int64_t heads = x.dim(1), width = x.dim(2), pairs = all_turns.dim(2);
  const float* turns = all_turns.as<float>(x.dim(0) * 2 * pairs);
  require(2 * pairs <= width, "there are more pairs than a head has");
  const bool interleaved = call.integer("interleaved");
  change_rows(call, x, call.result(), heads * width, [&](int64_t row, float* values) {
    simd.rotate_heads({values, heads, width}, turns + row * 2 * pairs, pairs, interleaved);
  });
}

}  // namespace moe
