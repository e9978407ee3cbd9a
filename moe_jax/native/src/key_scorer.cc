#include "key_scorer.h"

#include <numeric>

namespace moe {
namespace {

// The kernels would fetch a first block out of order, a little of each row at a time.
void prefetch_all(const Upcoming& upcoming) {
  for (const Span* span = upcoming.later - 1; span->begin != span->end; ++span) {
    for (uintptr_t line = span->begin; line != span->end; line += kCacheLine) {
      for (int64_t part = 0; part < Span::kParts; ++part) {
        __builtin_prefetch(reinterpret_cast<const void*>(line + part * span->part_bytes),
                           /*write=*/0, /*locality=*/2);
      }
      asm volatile("");  // GCC drops a call that does nothing but prefetch.
    }
  }
}

}  // namespace

KeyScorer::KeyScorer(Call& call, Mask mask, const Array& rows, const Array& cache)
    : pool_(call.pool()),
      mask_(mask),
      tokens_(rows.dim(0)),
      query_heads_(rows.dim(1)),
      page_size_(call.integer("page_size")),
      pages_(cache.dim(0) * cache.dim(1) / std::max<int64_t>(page_size_, 1)),
      kv_heads_(call.integer("kv_heads")),
      tile_rows_(call.integer("rows")),
      // In decode a block of every head, and the next, must fit in L2.
      block_keys_(kv_heads_ > 1 ? kKeyTile : kMostBlockKeys) {
  require(pages_ > 0 && page_size_ > 0 && kv_heads_ > 0 && query_heads_ > 0 &&
              query_heads_ % kv_heads_ == 0,
          "the cache or the heads have impossible sizes");
  require(tile_rows_ > 0, "tile sizes must be positive");
  require(mask.stride > 0 && mask.block > 0, "the block and the stride must be positive");
  sharing_ = query_heads_ / kv_heads_;
}

// The two kinds round differently, so the choice must not depend on how many tokens there are.
void KeyScorer::choose_kernels() {
  bool is_bfloat16 = sharing_ >= kernels().attention.many_rows;
  for (const Cache& cache : caches_) is_bfloat16 &= cache.array.dtype == DType::kBFloat16;
  for (const auto& [queries, keys] : parts_) {
    is_bfloat16 &= queries.dtype == DType::kBFloat16;
    key_width_ += round_up(keys.width, kKeyPadding);
  }
  simd_ = is_bfloat16 ? kernels().bfloat16_attention : kernels().attention;
}

std::vector<QueryTile> KeyScorer::tile_sequences(Call& call) const {
  const Array block_table = call.operand();
  const int64_t sequences = block_table.dim(0), width = block_table.dim(1);
  const int32_t* table = block_table.as<int32_t>(sequences * width);
  const int32_t* kv_lens = call.operand().as<int32_t>(sequences);
  const int32_t* q_lens = call.operand().as<int32_t>(sequences);
  const int64_t longest = width * page_size_ * mask_.stride + mask_.block - 1;
  const int64_t step = tile_tokens();
  std::vector<QueryTile> tiles;
  for (int64_t sequence = 0, used = 0; sequence < sequences; ++sequence) {
    const int64_t length = std::clamp<int64_t>(kv_lens[sequence], 0, longest);
    const int64_t q_len = std::clamp<int64_t>(q_lens[sequence], 0, tokens_);
    const int64_t present = std::min(q_len, tokens_ - used);
    // In decode one task takes every head, and so reads the pages front to back.
    const int64_t heads = present == 1 || present * sharing_ < simd_.many_rows ? kv_heads_ : 1;
    for (int64_t head = 0; head < kv_heads_; head += heads) {
      for (int64_t first = 0; first < present; first += step) {
        tiles.push_back({table + sequence * width, used + first, std::min(step, present - first),
                         head, heads, length, length - q_len + first, sharing_});
      }
    }
    used += present;
  }
  return tiles;
}

// Where the first query head of one of a tile's heads and tokens is in the queries and the results.
int64_t KeyScorer::global_row(const QueryTile& tile, int64_t head, int64_t token) const {
  return (tile.first_token + token) * query_heads_ + (tile.first_head + head) * sharing_ +
         tile.first_sharer;
}

// The slots of keys [first, first + count). Those past the tile's last key repeat it.
void KeyScorer::find_slots(const QueryTile& tile, int64_t first, int64_t count,
                           int64_t* slots) const {
  const int32_t* page = tile.pages + first / page_size_;
  const int64_t real = std::min(count, mask_.end(tile, tile.tokens - 1) - first);
  for (int64_t i = 0, offset = first % page_size_; i < real; offset = 0, ++page) {
    const int64_t run = std::min(page_size_ - offset, real - i);
    std::iota(slots + i, slots + i + run,
              std::clamp<int64_t>(*page, 0, pages_ - 1) * page_size_ + offset);
    i += run;
  }
  std::fill(slots + real, slots + count, slots[real - 1]);
}

CacheRows KeyScorer::cache_rows(const Cache& cache, int64_t head, const int64_t* slots) const {
  const Array& array = cache.array;
  return {array.at(head * cache.width), array.dtype, cache.width,
          kv_heads_ * cache.width * array.item_bytes, slots};
}

// Everything that a tile is about to read of some slots, in the order that it lies in.
Upcoming KeyScorer::find_spans(const QueryTile& tile, const int64_t* slots, int64_t count,
                               BlockSpace& space) const {
  Span *const spans = space.spans.resize(caches_.size() * count + 1), *span = spans;
  int64_t pieces = 0;
  for (const Cache& cache : caches_) {
    const CacheRows rows = cache_rows(cache, tile.first_head, slots);
    const int64_t bytes = tile.heads * cache.width * cache.array.item_bytes;
    for (int64_t i = 0; i < count && bytes > 0;) {
      const uintptr_t begin = uintptr_t(rows[i++]) / kCacheLine * kCacheLine;
      while (bytes == rows.stride && i < count && slots[i] == slots[i - 1] + 1) ++i;
      *span = Span::of(begin, uintptr_t(rows[i - 1]) + bytes - begin);
      // Scattered rows miss the TLB. Here the misses overlap; among the arithmetic each would
      // stall.
      __builtin_prefetch(reinterpret_cast<const void*>(begin), /*write=*/0, /*locality=*/2);
      pieces += span++->pieces();
    }
  }
  *span = {};
  return {*spans, spans + 1, pieces};
}

// Leaves the slots of the block from key `first` on in `space`, followed by those of the next, up
// to key `end`. Returns the next one's memory.
Upcoming KeyScorer::open_block(const QueryTile& tile, int64_t first, int64_t end, bool is_first,
                               BlockSpace& space) const {
  const int64_t count = std::min(block_keys_, end - first);
  const int64_t next_count = std::min(block_keys_, end - first - count);
  int64_t* slots = space.slots.resize(2 * block_keys_);
  find_slots(tile, first, block_keys_ + next_count, slots);
  if (is_first) prefetch_all(find_spans(tile, slots, count, space));
  return find_spans(tile, slots + count, next_count, space);
}

int64_t KeyScorer::packed_floats(const QueryTile& tile) const {
  return tile.heads * simd_.padded_rows(tile.tokens * tile.sharing) * key_width_;
}

// By head and then part.
void KeyScorer::pack_queries(const QueryTile& tile, float scale, float* packed,
                             BlockSpace& space) const {
  const int64_t rows = tile.tokens * tile.sharing, padded = simd_.padded_rows(rows);
  int64_t* indices = space.slots.resize(rows + kPanel);
  for (int64_t head = 0; head < tile.heads; ++head) {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      std::iota(indices + token * tile.sharing, indices + (token + 1) * tile.sharing,
                global_row(tile, head, token));
    }
    std::fill_n(indices + rows, kPanel, indices[rows - 1]);
    for (const auto& [queries, keys] : parts_) {
      const int64_t stride = keys.width * queries.item_bytes;
      simd_.pack_queries({queries.data, queries.dtype, keys.width, stride, indices}, rows, scale,
                         keys.array.dtype, packed);
      packed += padded * round_up(keys.width, kKeyPadding);
    }
  }
}

// Room for the scores of keys [first, first + count), with the range that each row sees.
Scores KeyScorer::mask_block(const QueryTile& tile, int64_t first, int64_t count,
                             BlockSpace& space) const {
  const int64_t rows = tile.tokens * tile.sharing, padded = simd_.padded_rows(rows);
  int32_t *begins = space.bounds.resize(2 * padded), *ends = begins + padded;
  const bool is_all_seen =
      mask_.begin(tile, tile.tokens - 1) <= first && mask_.end(tile, 0) >= first + count;
  for (int64_t token = 0, row = 0; row < padded; ++token) {
    const int64_t next = is_all_seen || token == tile.tokens - 1 ? padded : row + tile.sharing;
    std::fill(begins + row, begins + next,
              std::clamp<int64_t>(mask_.begin(tile, token) - first, 0, count));
    std::fill(ends + row, ends + next,
              std::clamp<int64_t>(mask_.end(tile, token) - first, 0, count));
    row = next;
  }
  return {space.scores.resize(padded * block_keys_), rows, count, block_keys_, begins, ends};
}

}  // namespace moe
