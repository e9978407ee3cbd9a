// Attention over a paged cache with an online softmax, for every op that attends. An op says which
// queries see which keys. A key may come in several parts, whose scores add up: MLA is one
// key/value head with keys (latent, rope) and the latent as its value.
//
// A query's result has the same bits however the work is cut up, because its keys are grouped by
// their positions alone: into blocks, which one online softmax takes in turn, and the blocks into
// stretches, which each start afresh and are merged in order. Threads share out whole stretches.
#pragma once

#include <functional>

#include "key_scorer.h"

namespace moe {

// What one query gave each key that it sees: the probabilities, summed over the query heads of one
// key/value head.
struct KeyWeights {
  int64_t token, head, position;
  const float* weights;
  int64_t count;
};

class Attention : public KeyScorer {
 public:
  using Observer = std::function<void(const KeyWeights&)>;

  // Takes the results out and lse, and the operands values, then queries and keys for each part.
  // Int8 values are also the first part's keys, and are followed by a scale for each vector.
  Attention(Call& call, Mask mask) : Attention(call, mask, call.result(), call.operand()) {}

  // The tiles cover the first tokens; the rest are padding. `observe` is called from any thread,
  // and needs a mask without a window.
  void run(std::vector<QueryTile> tiles, const Observer& observe = nullptr) const;

 private:
  Attention(Call& call, Mask mask, const Array& out, const Array& values);

  struct Task {
    const QueryTile* tile;
    int64_t key_begin, key_end;  // `key_begin` starts a block
    int64_t first_partial;       // 0 for a tile's first task, which merges its stretches as it goes
    int64_t keys() const { return key_end - key_begin; }
  };
  struct Progress;
  struct Workspace;

  int64_t end_of_stretch(int64_t key) const;
  Task whole(const QueryTile& tile) const;
  void halve(std::vector<QueryTile>& tiles, bool keeps_sharing) const;
  int64_t split(const QueryTile& tile, int64_t wanted, std::vector<Task>& tasks) const;
  void reserve(const QueryTile& tile, int64_t partials, bool keeps_logits,
               Progress& progress) const;
  void attend_block(const Task& task, int64_t first, const Partial& partial, float* logits,
                    Workspace& space) const;
  void attend(const Task& task, const Progress& progress, Workspace& space) const;
  void finish(const QueryTile& tile, int64_t head, const Progress& progress,
              const Observer& observe, Workspace& space) const;
  const float* key_weights(const QueryTile& tile, int64_t head, int64_t token, float* logits,
                           Workspace& space) const;

  const Array out_, values_;
  const int64_t value_width_;
  const float scale_;
  float* lse_;
  const float* scales_ = nullptr;  // of int8 values
};

}  // namespace moe
