// One call from XLA, as the ops see it. Only bindings.cc knows XLA's own types.
#pragma once

#include <string_view>

#include "array.h"
#include "pool.h"

namespace moe {

class Call {
 public:
  // Operands and results are each taken in order.
  virtual Array operand() = 0;
  virtual Array result() = 0;
  virtual int64_t integer(std::string_view name) const = 0;
  virtual const int64_t* integers(std::string_view name, size_t count) const = 0;
  virtual float real(std::string_view name) const = 0;
  virtual const Pool& pool() const = 0;

 protected:
  ~Call() = default;
};

// The only list of the handlers. In moe_jax/native, calls.py and probes.py pass their operands.
// clang-format off
#define MOE_FOR_EACH_HANDLER(DO)                                  \
  DO(route) DO(dispatch) DO(combine)                              \
  DO(grouped_matmul) DO(head_matmul) DO(moe_ffn)                  \
  DO(transposed_matmul) DO(weight_gradient) DO(moe_ffn_backward)  \
  DO(sequence_attention) DO(sequence_attention_backward)          \
  DO(rms_norm) DO(rotate) DO(draw)                                \
  DO(write_cache) DO(compress)                                    \
  DO(attention) DO(compressed_attention) DO(selected_attention)   \
  DO(choose_tokens)                                               \
  DO(probe_read) DO(probe_arithmetic)
// clang-format on

#define MOE_DECLARE(handler) void handler(Call& call);
MOE_FOR_EACH_HANDLER(MOE_DECLARE)

}  // namespace moe
