// Paged attention and MLA: every query sees a range of its sequence's keys.
#include "../attention_core.h"

namespace moe {

void attention(Call& call) {
  const Attention attention(call, {bool(call.integer("causal")), call.integer("window")});
  attention.run(attention.tile_sequences(call));
}

}  // namespace moe
