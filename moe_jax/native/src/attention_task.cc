// One task of attention: a tile of queries takes a range of keys, a block at a time.
#include "attention_state.h"

namespace moe {
namespace {

void clear(const Partial& partial) {
  std::fill(partial.sums.data, partial.softmax.max, 0.0f);
  std::fill_n(partial.softmax.max, partial.sums.count, -kInfinity);
}

}  // namespace

// Takes the block from key `first` on, and prefetches the next. `logits` may be null.
void Attention::attend_block(const Task& task, int64_t first, const Partial& partial, float* logits,
                             Workspace& space) const {
  const QueryTile& tile = *task.tile;
  const int64_t rows = tile.tokens * tile.sharing, padded = simd_.padded_rows(rows);
  const int64_t count = std::min(block_keys_, task.key_end - first);
  const int64_t next_count = std::min(block_keys_, task.key_end - first - count);
  float* panel = rows < simd_.many_rows ? nullptr : space.panel.resize(block_keys_ * kValuePadding);
  float* scales = scales_ ? space.scales.resize(block_keys_) : nullptr;
  Upcoming upcoming = open_block(tile, first, task.key_end, first == task.key_begin, space);
  const int64_t* slots = space.slots.get();
  for (int64_t i = 0; scales && i < round_up(count, kPanel); ++i) {
    scales[i] = scales_[slots[i]];
    if (i < next_count) __builtin_prefetch(scales_ + slots[count + i]);
  }
  // Each product prefetches a share of the next block that matches its share of the work.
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
  pack_queries(*task.tile, scale_, space.queries.resize(packed_floats(*task.tile)), space);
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
