// The memory that attention's tasks work in.
#pragma once

#include "attention_core.h"

namespace moe {

// Scratch memory that serves one task after another.
template <class T>
class Reused {
 public:
  // Room for `count` elements, with whatever contents.
  T* resize(int64_t count) {
    if (count > capacity_) data_ = std::make_unique<Scratch<T>>(count), capacity_ = count;
    return get();
  }
  T* get() const { return data_ ? data_->get() : nullptr; }

 private:
  std::unique_ptr<Scratch<T>> data_;
  int64_t capacity_ = 0;
};

// A task's running state: for each key/value head, a padded row per token and query head.
struct Attention::Partial {
  Task task;
  Reused<float> memory;
  RunningSoftmax softmax;
  Rows sums;
  // For an observer, [block][row][key], so that the keys are multiplied only once. Probabilities
  // would save an exponential, but each block's have their own scale, which breaks ties.
  Reused<float> logits;
};

struct Attention::Workspace {
  Reused<float> queries, scores, scales, panel, weights;
  Reused<int64_t> slots;
  Reused<int32_t> bounds;
  Reused<Span> spans;
  std::vector<Softmax> totals;  // of one query's heads, over all splits
};

}  // namespace moe
