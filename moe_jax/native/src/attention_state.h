// The memory that attention's tasks work in.
#pragma once

#include "attention_core.h"

namespace moe {

// What a tile's tasks have worked out. A partial has a padded row for each key/value head, token
// and query head. The first holds the first task's stretches, and each other one later stretch.
struct Attention::Progress {
  int64_t rows, stride, partials;
  Reused<float> memory;
  // For an observer, [block][row][key], so that the keys are multiplied only once. Probabilities
  // would save an exponential, but each block's have their own scale, which breaks ties.
  Reused<float> logits;

  int64_t partial_floats() const { return round_up(rows * (stride + 3), kPanel); }
  Partial partial_at(float* sums) const {
    float* softmax = sums + rows * stride;
    return {{/*max=*/softmax + rows, /*sum=*/softmax, /*decay=*/softmax + 2 * rows},
            {sums, rows, stride}};
  }
  Partial partial(int64_t index) const {
    return partial_at(memory.get() + index * partial_floats());
  }
  // Some of its rows.
  Partial partial(int64_t index, int64_t first, int64_t count) const {
    const auto [softmax, sums] = partial(index);
    return {{softmax.max + first, softmax.sum + first, softmax.decay + first},
            {sums[first], count, stride}};
  }
};

struct Attention::Workspace : BlockSpace {
  Reused<float> scales, panel, weights, stretch;
  std::vector<Softmax> totals;  // of one query's heads, over all splits
};

}  // namespace moe
