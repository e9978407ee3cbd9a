// Attention over a paged cache with an online softmax, for every op that attends. An op says which
// queries see which keys. A key may come in several parts, whose scores add up: MLA is one
// key/value head with keys (latent, rope) and the latent as its value.
//
// A query's result has the same bits however the work is cut up, because its keys are grouped by
// their positions alone: into blocks, which one online softmax takes in turn, and the blocks into
// stretches, which each start afresh and are merged in order. Threads share out whole stretches.
#pragma once

#include <functional>
#include <vector>

#include "call.h"
#include "kernels.h"

namespace moe {

// Consecutive queries of one sequence, with some of the key/value heads.
struct QueryTile {
  const int32_t* pages;
  int64_t first_token, tokens;
  int64_t first_head, heads;
  int64_t length, first_position;  // of the sequence, and of the first query in it
};

// Query `token` of a tile sees keys [begin, end), which may be empty.
struct Mask {
  bool is_causal = true;
  int64_t window = 0;  // 0 for none
  // Key i stands for the `block` tokens from i * stride on, and is seen after the last of them.
  int64_t block = 1, stride = 1;

  int64_t end(const QueryTile& tile, int64_t token) const {
    const int64_t tokens = is_causal ? tile.first_position + token + 1 : tile.length;
    return std::max<int64_t>(stride == 1 ? tokens - block + 1 : (tokens - block + stride) / stride,
                             0);
  }
  int64_t begin(const QueryTile& tile, int64_t token) const {
    return window > 0 ? std::max<int64_t>(end(tile, token) - window, 0) : 0;
  }
};

// What one query gave each key that it sees: the probabilities, summed over the query heads of one
// key/value head.
struct KeyWeights {
  int64_t token, head, position;
  const float* weights;
  int64_t count;
};

class Attention {
 public:
  using Observer = std::function<void(const KeyWeights&)>;

  // Takes the results out and lse, and the operands values, then queries and keys for each part.
  // Int8 values are also the first part's keys, and are followed by a scale for each vector.
  Attention(Call& call, Mask mask);

  int64_t tokens() const { return tokens_; }
  int64_t kv_heads() const { return kv_heads_; }
  int64_t page_size() const { return page_size_; }

  // Takes the operands block_table, kv_lens and q_lens, and cuts the sequences into tiles.
  std::vector<QueryTile> tile_sequences(Call& call) const;

  // The tiles cover the first tokens; the rest are padding. `observe` is called from any thread,
  // and needs a mask without a window.
  void run(const std::vector<QueryTile>& tiles, const Observer& observe = nullptr) const;

 private:
  struct Cache {
    Array array;
    int64_t width;
  };
  struct Part {
    Array queries;
    Cache keys;
  };
  struct Task {
    const QueryTile* tile;
    int64_t key_begin, key_end;  // `key_begin` starts a block
    int64_t first_partial;       // 0 for a tile's first task, which merges its stretches as it goes
  };
  struct Progress;
  struct Workspace;

  int64_t end_of_stretch(int64_t key) const;
  Task whole(const QueryTile& tile) const;
  int64_t split(const QueryTile& tile, int64_t wanted, std::vector<Task>& tasks) const;
  void reserve(const QueryTile& tile, int64_t partials, bool keeps_logits,
               Progress& progress) const;
  int64_t global_row(const QueryTile& tile, int64_t head, int64_t token) const;
  void find_slots(const QueryTile& tile, int64_t first, int64_t count, int64_t* slots) const;
  CacheRows cache_rows(const Cache& cache, int64_t head, const int64_t* slots) const;
  Upcoming find_spans(const QueryTile& tile, const int64_t* slots, int64_t count,
                      Workspace& space) const;
  void load_queries(const QueryTile& tile, Workspace& space) const;
  Scores mask_block(const QueryTile& tile, int64_t first, int64_t count, Workspace& space) const;
  void attend_block(const Task& task, int64_t first, const Partial& partial, float* logits,
                    Workspace& space) const;
  void attend(const Task& task, const Progress& progress, Workspace& space) const;
  void finish(const QueryTile& tile, const Progress& progress, const Observer& observe,
              Workspace& space) const;
  const float* key_weights(const QueryTile& tile, int64_t head, int64_t token, float* logits,
                           Workspace& space) const;

  AttentionKernels simd_;
  const Pool& pool_;
  const Mask mask_;
  const Array out_, values_;
  const int64_t tokens_, query_heads_, value_width_, pages_, page_size_, kv_heads_;
  const int64_t tile_rows_, block_keys_;
  const float scale_;
  int64_t sharing_;        // query heads per key/value head
  int64_t key_width_ = 0;  // of all parts, each rounded up to kKeyPadding
  float* lse_;
  const float* scales_ = nullptr;  // of int8 values
  std::vector<Part> parts_;
  std::vector<Cache> caches_;  // each once, with the values last
};

}  // namespace moe
