// One task of attention: a tile of queries takes a range of keys, a block at a time.
#include <numeric>

#include "attention_state.h"

namespace moe {
namespace {

void clear(const Partial& partial) {
  std::fill(partial.sums.data, partial.softmax.max, 0.0f);
  std::fill_n(partial.softmax.max, partial.sums.count, -kInfinity);
}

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

// The slots of keys [first, first + count). Those past the tile's last key repeat it.
void Attention::find_slots(const QueryTile& tile, int64_t first, int64_t count,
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

CacheRows Attention::cache_rows(const Cache& cache, int64_t head, const int64_t* slots) const {
  const Array& array = cache.array;
  return {array.at(head * cache.width), array.dtype, cache.width,
          kv_heads_ * cache.width * array.item_bytes, slots};
}

// Everything that a tile reads of some slots, in the order that it lies in.
Upcoming Attention::find_spans(const QueryTile& tile, const int64_t* slots, int64_t count,
                               Workspace& space) const {
  Span *const spans = space.spans.resize(caches_.size() * count + 1), *span = spans;
  int64_t pieces = 0;
  for (const Cache& cache : caches_) {
    const CacheRows rows = cache_rows(cache, tile.first_head, slots);
    const int64_t bytes = tile.heads * cache.width * cache.array.item_bytes;
    for (int64_t i = 0; i < count && bytes > 0;) {
      const uintptr_t begin = uintptr_t(rows[i++]) / kCacheLine * kCacheLine;
      while (bytes == rows.stride && i < count && slots[i] == slots[i - 1] + 1) ++i;
      *span = Span::of(begin, uintptr_t(rows[i - 1]) + bytes - begin);
      pieces += span++->pieces();
    }
  }
  *span = {};
  return {*spans, spans + 1, pieces};
}

// Scaled and packed, by head and then part.
void Attention::load_queries(const QueryTile& tile, Workspace& space) const {
  const int64_t rows = tile.tokens * sharing_, padded = simd_.padded_rows(rows);
  float* packed = space.queries.resize(tile.heads * padded * key_width_);
  int64_t* indices = space.slots.resize(rows + kPanel);
  for (int64_t head = 0; head < tile.heads; ++head) {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      std::iota(indices + token * sharing_, indices + (token + 1) * sharing_,
                global_row(tile, head, token));
    }
    std::fill_n(indices + rows, kPanel, indices[rows - 1]);
    for (const auto& [queries, keys] : parts_) {
      const int64_t stride = keys.width * queries.item_bytes;
      simd_.pack_queries({queries.data, queries.dtype, keys.width, stride, indices}, rows, scale_,
                         keys.array.dtype, packed);
      packed += padded * round_up(keys.width, kKeyPadding);
    }
  }
}

// Room for the scores of keys [first, first + count), with the range that each row sees.
Scores Attention::mask_block(const QueryTile& tile, int64_t first, int64_t count,
                             Workspace& space) const {
  const int64_t rows = tile.tokens * sharing_, padded = simd_.padded_rows(rows);
  int32_t *begins = space.bounds.resize(2 * padded), *ends = begins + padded;
  const bool is_all_seen =
      mask_.begin(tile, tile.tokens - 1) <= first && mask_.end(tile, 0) >= first + count;
  for (int64_t token = 0, row = 0; row < padded; ++token) {
    const int64_t next = is_all_seen || token == tile.tokens - 1 ? padded : row + sharing_;
    std::fill(begins + row, begins + next,
              std::clamp<int64_t>(mask_.begin(tile, token) - first, 0, count));
    std::fill(ends + row, ends + next,
              std::clamp<int64_t>(mask_.end(tile, token) - first, 0, count));
    row = next;
  }
  return {space.scores.resize(padded * block_keys_), rows, count, block_keys_, begins, ends};
}

// Takes the block from key `first` on, and prefetches the next. `logits` may be null.
void Attention::attend_block(const Task& task, int64_t first, const Partial& partial, float* logits,
                             Workspace& space) const {
  const QueryTile& tile = *task.tile;
  const int64_t rows = tile.tokens * sharing_, padded = simd_.padded_rows(rows);
  const int64_t count = std::min(block_keys_, task.key_end - first);
  const int64_t next_count = std::min(block_keys_, task.key_end - first - count);
  float* panel = rows < simd_.many_rows ? nullptr : space.panel.resize(block_keys_ * kValuePadding);
  float* scales = scales_ ? space.scales.resize(block_keys_) : nullptr;
  int64_t* slots = space.slots.resize(2 * block_keys_);
  find_slots(tile, first, block_keys_ + next_count, slots);
  if (first == task.key_begin) prefetch_all(find_spans(tile, slots, count, space));
  for (int64_t i = 0; scales && i < round_up(count, kPanel); ++i) {
    scales[i] = scales_[slots[i]];
    if (i < next_count) __builtin_prefetch(scales_ + slots[count + i]);
  }
  // Each product prefetches a share of the next block that matches its share of the work.
  Upcoming upcoming = find_spans(tile, slots + count, next_count, space);
  int64_t pieces = upcoming.pieces;
  const float rate = float(pieces) / std::max<int64_t>(tile.heads * (key_width_ + value_width_), 1);
  const auto share = [&](int64_t width) -> Upcoming& {
    upcoming.pieces = std::min<int64_t>(width * rate + 0.999f, pieces);
    pieces -= upcoming.pieces;
    return upcoming;
  };
  const Scores scores = mask_block(tile, first, count, space);
  const float* queries = space.queries.get();
  for (int64_t head = 0, top = 0; head < tile.heads; ++head, top += padded) {
    for (const Part& part : parts_) {
      const bool is_first = &part == &parts_.front();
      const int64_t width = round_up(part.keys.width, kKeyPadding);
      simd_.score_keys(queries, cache_rows(part.keys, tile.first_head + head, slots), !is_first,
                       share(width), scores);
      if (scales && is_first) simd_.scale_scores(scales, scores);
      queries += padded * width;
    }
    if (logits) {
      const int64_t offset = (first * tile.heads + head * block_keys_) * rows;
      simd_.copy_scores(scores, {logits + offset, rows, block_keys_});
    }
    const auto [max, sum, decay] = partial.softmax;
    simd_.fold_scores(scores, {max + top, sum + top, decay + top});
    if (scales) simd_.scale_scores(scales, scores);
    simd_.sum_values(scores, decay + top, cache_rows(caches_.back(), tile.first_head + head, slots),
                     share(value_width_), panel, {partial.sums[top], rows, partial.sums.stride});
  }
}

void Attention::attend(const Task& task, const Progress& progress, Workspace& space) const {
  load_queries(*task.tile, space);
  int64_t key = task.key_begin, index = task.first_partial;
  do {
    const bool merges = task.first_partial == 0 && key > task.key_begin;
    const Partial partial =
        merges ? progress.partial_at(space.stretch.resize(progress.partial_floats()))
               : progress.partial(index++);
    clear(partial);
    for (const int64_t end = std::min(end_of_stretch(key), task.key_end); key < end;
         key += block_keys_) {
      attend_block(task, key, partial, progress.logits.get(), space);
    }
    if (merges) simd_.merge_partials(partial, value_width_, progress.partial(0));
  } while (key < task.key_end);
}

}  // namespace moe
