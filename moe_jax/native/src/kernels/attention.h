// The inner loops of attention. Each takes one block of keys and the query rows of one key head.
#pragma once

#include "rows.h"

namespace moe {

// Scratch rows are padded to whole multiples of these, which suit every instruction set.
constexpr int64_t kKeyPadding = 2 * kPanel;
constexpr int64_t kValuePadding = 4 * kPanel;
// A block has room for a multiple of this many keys, which is whole tiles in every instruction set.
constexpr int64_t kKeyTile = 3 * kPanel, kMostBlockKeys = 2 * kKeyTile;

constexpr int64_t padded_rows(int64_t rows, int64_t many_rows) {
  return rows < many_rows ? rows : round_up(rows, kPanel);
}

// Vectors of `width` values, of which number i starts at data + slots[i] * stride. The slots go on
// to the end of a block, or for queries of a panel, so tiles need no edge case.
struct CacheRows {
  const byte* data;
  DType dtype;
  int64_t width, stride;
  const int64_t* slots;
  const byte* operator[](int64_t index) const { return data + slots[index] * stride; }
};

// Memory to prefetch, as equal parts side by side, which keeps more reads in flight. A piece is one
// cache line of each part.
struct Span {
  static constexpr int64_t kParts = 4;
  static Span of(uintptr_t begin, int64_t bytes) {
    const int64_t part = ceil_div(bytes, kParts);
    return {begin, begin + round_up(part, kCacheLine), part};
  }
  int64_t pieces() const { return (end - begin) / kCacheLine; }

  uintptr_t begin, end;  // of the first part
  int64_t part_bytes;
};
struct Upcoming {
  Span rest;
  const Span* later;  // ends with an empty one
  int64_t pieces;     // how many the next kernel is to prefetch while it works
};

// A block's logits, and later its probabilities, in an order that only the kernels know.
struct Scores {
  float* data;  // padded_rows(rows) * capacity
  int64_t rows, keys;
  int64_t capacity;  // the block's, in keys
  // Each padded row sees keys [begin, end). Neither bound falls from one row to the next.
  const int32_t *begins, *ends;
};

// An online softmax, with one of each for every padded row. `decay` is the factor by which the
// latest block shrank all earlier probabilities.
struct RunningSoftmax {
  float *max, *sum, *decay;
};

// The rows' softmax and sums over some of the keys.
struct Partial {
  RunningSoftmax softmax;
  Rows sums;
};

struct Softmax {
  float max = -kInfinity;
  float sum = 0;
};

struct AttentionKernels {
  // From this many query rows on, they lie across the vector lanes.
  int64_t many_rows;
  int64_t padded_rows(int64_t rows) const { return moe::padded_rows(rows, many_rows); }

  // Scales queries into the form that score_keys takes with keys of that dtype: padded_rows(rows)
  // times their width, padded.
  void (*pack_queries)(const CacheRows& queries, int64_t rows, float scale, DType keys,
                       float* packed);
  // scores = queries x keys^T, or with `adds`, scores += that.
  void (*score_keys)(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                     const Scores& scores);
  // Multiplies each key's scores by its factor. The factors are padded to whole panels.
  void (*scale_scores)(const float* factors, const Scores& scores);
  // Writes the scores as plain rows, of whole panels.
  void (*copy_scores)(const Scores& scores, Rows out);
  // Folds logits into the softmax, and leaves unnormalized probabilities in their place.
  void (*fold_scores)(const Scores& scores, RunningSoftmax softmax);
  // sums = sums * decay + probabilities x values. A row never touches a value that it does not see,
  // because a NaN would spread through its zero weight. `sums` has padded rows and columns, and an
  // order of columns that depends on the values' dtype. `panel` has room for kValuePadding columns
  // of the values.
  void (*sum_values)(const Scores& probabilities, const float* decay, const CacheRows& values,
                     Upcoming& upcoming, float* panel, Rows sums);
  // Adds the keys of `part` to those of `total`. Only `width` columns of the sums count.
  void (*merge_partials)(const Partial& part, int64_t width, const Partial& total);
  // Writes one row of sums times `factor`, in the natural order.
  void (*write_sums)(const float* sums, float factor, DType values, int64_t width, DType dtype,
                     byte* out);
  // weights += each row's probabilities under its finished softmax, in whole panels. Prefetches the
  // logits that lie `ahead` values further on.
  void (*sum_probabilities)(Rows logits, int64_t ahead, const Softmax* totals, int64_t count,
                            float* weights);
  // Gives each key the sum over the rows of weight * relu(score), as an integer above the lowest
  // that orders as the sums do, with NaN as infinity. Weights and ranks come in whole panels.
  void (*rank_keys)(const Scores& scores, const float* weights, int32_t* ranks);
  // How many of `count` ranks, which are whole panels, exceed `bar`.
  int64_t (*count_above)(const int32_t* ranks, int64_t count, int32_t bar);
};

}  // namespace moe
