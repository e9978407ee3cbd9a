// What attention and the choice of tokens share: tiles of queries meet the keys of a paged cache, a
// block at a time, while the next block is prefetched.
#pragma once

#include <vector>

#include "call.h"
#include "kernels.h"

namespace moe {

// Consecutive queries of one sequence, with some of the key/value heads.
struct QueryTile {
  const int32_t* pages;
  int64_t first_token, tokens;
  int64_t first_head, heads;
  int64_t length, first_position;     // of the sequence, and of the first query in it
  int64_t sharing, first_sharer = 0;  // its share of each key/value head's query heads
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

class KeyScorer {
 public:
  int64_t tokens() const { return tokens_; }
  int64_t kv_heads() const { return kv_heads_; }
  int64_t sharing() const { return sharing_; }
  int64_t page_size() const { return page_size_; }
  int64_t tile_tokens() const { return std::max<int64_t>(tile_rows_ / sharing_, 1); }

  // Takes the operands block_table, kv_lens and q_lens, and cuts the sequences into tiles.
  std::vector<QueryTile> tile_sequences(Call& call) const;

 protected:
  static constexpr int64_t kTasksPerThread = 4;

  struct Cache {
    Array array;
    int64_t width;
  };
  struct Part {
    Array queries;
    Cache keys;
  };
  struct BlockSpace {
    Reused<float> queries, scores;
    Reused<int64_t> slots;
    Reused<int32_t> bounds;
    Reused<Span> spans;
  };

  // The first two axes of `rows` are tokens and query heads, and those of `cache` pages and slots.
  KeyScorer(Call& call, Mask mask, const Array& rows, const Array& cache);
  // Call it once the parts and the caches are known.
  void choose_kernels();

  int64_t global_row(const QueryTile& tile, int64_t head, int64_t token) const;
  CacheRows cache_rows(const Cache& cache, int64_t head, const int64_t* slots) const;
  int64_t packed_floats(const QueryTile& tile) const;
  void pack_queries(const QueryTile& tile, float scale, float* packed, BlockSpace& space) const;
  Upcoming open_block(const QueryTile& tile, int64_t first, int64_t end, bool is_first,
                      BlockSpace& space) const;
  Scores mask_block(const QueryTile& tile, int64_t first, int64_t count, BlockSpace& space) const;

  AttentionKernels simd_;
  const Pool& pool_;
  const Mask mask_;
  const int64_t tokens_, query_heads_, page_size_, pages_, kv_heads_;
  const int64_t tile_rows_, block_keys_;
  int64_t sharing_;        // query heads per key/value head
  int64_t key_width_ = 0;  // of all parts, each rounded up to kKeyPadding
  std::vector<Part> parts_;
  std::vector<Cache> caches_;  // each once, with any values last

 private:
  void find_slots(const QueryTile& tile, int64_t first, int64_t count, int64_t* slots) const;
  Upcoming find_spans(const QueryTile& tile, const int64_t* slots, int64_t count,
                      BlockSpace& space) const;
};

}  // namespace moe
