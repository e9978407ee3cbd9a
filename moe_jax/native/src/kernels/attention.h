// The inner loops of attention.
#pragma once

#include "rows.h"

namespace moe {

// One head's vectors in a cache of [slots][heads][width] values.
struct CacheRows {
  const byte* data;
  DType dtype;
  int64_t width, heads, head;
  const int64_t* slots;
  const int64_t* upcoming;  // for each of `slots`, a slot * heads + head to prefetch
  int64_t count;
};

struct Softmax {
  float max = -kInfinity;
  float sum = 0;
};

struct AttentionKernels {
  // Scales queries into the form that score_keys takes: packed_rows(count) times their width,
  // rounded up to kPanel.
  void (*pack_queries)(const CacheRows& queries, float scale, float* packed);
  // scores += queries x keys^T, and out += probabilities x values. Each element of `out` adds its
  // terms in the order of the keys. attention_scratch gives the size of `panels`.
  void (*score_keys)(const float* packed, const CacheRows& keys, float* panels, Rows scores);
  void (*sum_values)(Rows probabilities, const CacheRows& values, float* panels, Rows out);
  // Folds a block of scores, padded with -inf to whole panels, into an online softmax. Leaves
  // unnormalized probabilities in their place and rescales `out` to match.
  void (*update_softmax)(float* scores, int64_t count, Softmax& state, float* out, int64_t width);
  // weights += each row's probabilities under its finished softmax, in whole panels. Prefetches the
  // logits that lie `ahead` values further on.
  void (*sum_probabilities)(Rows logits, int64_t ahead, const Softmax* totals, int64_t count,
                            float* weights);
};

constexpr int64_t packed_rows(int64_t rows) {
  return rows < kManyRows ? rows : round_up(rows, kPanel);
}
// Room for a few keys and a block's transposed scores, or for two panels of values. `keys` and
// `key_width` are whole panels.
constexpr int64_t attention_scratch(int64_t rows, int64_t keys, int64_t key_width) {
  return rows < kManyRows ? 0 : kPanel * key_width + keys * std::max(packed_rows(rows), 2 * kPanel);
}

}  // namespace moe
