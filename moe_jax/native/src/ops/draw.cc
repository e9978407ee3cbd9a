// The next token of each sequence.
#include "../call.h"
#include "../kernels.h"

namespace moe {

void draw(Call& call) {
  const Array all_logits = call.operand();
  const int64_t rows = all_logits.dim(0), count = all_logits.dim(1);
  require(count > 0, "there are no logits");
  const float* logits = all_logits.as<float>(rows * count);
  const float* temperatures = call.operand().as<float>(rows);
  const float* top_ps = call.operand().as<float>(rows);
  const int32_t* top_ks = call.operand().as<int32_t>(rows);
  const uint32_t* keys = call.operand().as<uint32_t>(2 * rows);
  const uint32_t* positions = call.operand().as<uint32_t>(rows);
  int32_t* tokens = call.result().as<int32_t>(rows);
  const Kernels& simd = kernels();
  call.pool().for_each(rows, [&](int64_t i) {
    tokens[i] = simd.draw_token({logits + i * count,
                                 count,
                                 temperatures[i],
                                 top_ps[i],
                                 top_ks[i],
                                 {keys[2 * i], keys[2 * i + 1]},
                                 positions[i]});
  });
}

}  // namespace moe
