#include "attention_core.h"

#include <numeric>

namespace moe {
namespace {

constexpr int64_t kTasksPerThread = 4;
// A split packs the queries again and starts with nothing prefetched. Short ones are worth that
// to occupy every thread, but only long ones to even out the threads' loads.
constexpr int64_t kFewestKeysPerSplit = 64;
constexpr int64_t kKeysPerSpareSplit = 256;
// More tasks than this are handed out in runs, each of which allocates once.
constexpr int64_t kRunsPerThread = 64;
// Few query rows are limited by memory: short blocks keep every head's share of them in L1.
constexpr int64_t kStreamedKeys = 32;
// One token's many rows also wait for memory: a block of every head, and the next, must fit in L2.
constexpr int64_t kDecodedKeys = 64;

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

void multiply(float* __restrict x, const float* __restrict factors, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) x[i] *= factors[i];
}

}  // namespace

// A task's running state: one row per key/value head, then token, then query head.
struct Attention::Partial {
  Task task;
  std::vector<Softmax> softmax;
  Reused<float> sums;
  // For an observer, [block][row][key], so that the keys are multiplied only once. Probabilities
  // would save an exponential, but each block's have their own scale, which breaks ties.
  Reused<float> logits;
};

struct Attention::Workspace {
  Reused<float> queries, scores, scales, panels, merged, weights;
  Reused<int64_t> query_rows, slots, upcoming;
  std::vector<Softmax> totals;  // of one query's heads, over all splits
};

Attention::Attention(Call& call, Mask mask)
    : pool_(call.pool()),
      mask_(mask),
      out_(call.result()),
      values_(call.operand()),
      tokens_(out_.dim(0)),
      query_heads_(out_.dim(1)),
      value_width_(out_.dim(2)),
      pages_(values_.dim(0)),
      page_size_(values_.dim(1)),
      kv_heads_(call.integer("kv_heads")),
      tile_rows_(call.integer("rows")),
      tile_keys_(round_up(call.integer("keys"), kPanel)),
      scale_(call.real("scale")) {
  require(pages_ > 0 && page_size_ > 0 && kv_heads_ > 0 && query_heads_ > 0 &&
              query_heads_ % kv_heads_ == 0,
          "the cache or the heads have impossible sizes");
  require(tile_rows_ > 0 && tile_keys_ > 0, "tile sizes must be positive");
  require(mask.stride > 0 && mask.block > 0, "the block and the stride must be positive");
  sharing_ = query_heads_ / kv_heads_;
  const int64_t vectors = pages_ * page_size_ * kv_heads_;
  if (values_.dtype == DType::kInt8) {
    require(kv_heads_ == 1 && values_.size() == vectors * value_width_,
            "an int8 cache must have one head");
    scales_ = call.operand().as<float>(vectors);
  } else {
    values_.require_floats(vectors * value_width_);
  }
  out_.require_floats(tokens_ * query_heads_ * value_width_);
  lse_ = call.result().as<float>(tokens_ * query_heads_);
  for (int64_t count = call.integer("key_parts"); count > 0; --count) {
    const Array queries = call.operand(), cache = call.operand();
    const int64_t width = queries.dim(2);
    queries.require_floats(tokens_ * query_heads_ * width);
    if (scales_ && parts_.empty()) {
      require(cache.dtype == DType::kInt8 && cache.size() == vectors * width,
              "the first keys must be the int8 values");
    } else {
      cache.require_floats(vectors * width);
    }
    parts_.push_back({queries, cache, width});
    key_width_ += round_up(width, kPanel);
  }
}

std::vector<QueryTile> Attention::tile_sequences(Call& call) const {
  const Array block_table = call.operand();
  const int64_t sequences = block_table.dim(0), width = block_table.dim(1);
  const int32_t* table = block_table.as<int32_t>(sequences * width);
  const int32_t* kv_lens = call.operand().as<int32_t>(sequences);
  const int32_t* q_lens = call.operand().as<int32_t>(sequences);
  const int64_t longest = width * page_size_ * mask_.stride + mask_.block - 1;
  const int64_t step = std::max<int64_t>(tile_rows_ / sharing_, 1);
  std::vector<QueryTile> tiles;
  for (int64_t sequence = 0, used = 0; sequence < sequences; ++sequence) {
    const int64_t length = std::clamp<int64_t>(kv_lens[sequence], 0, longest);
    const int64_t q_len = std::clamp<int64_t>(q_lens[sequence], 0, tokens_);
    const int64_t present = std::min(q_len, tokens_ - used);
    // In decode one task takes every head, and so reads the pages front to back.
    const int64_t heads = present == 1 || present * sharing_ < kManyRows ? kv_heads_ : 1;
    for (int64_t head = 0; head < kv_heads_; head += heads) {
      for (int64_t first = 0; first < present; first += step) {
        tiles.push_back({table + sequence * width, used + first, std::min(step, present - first),
                         head, heads, length, length - q_len + first});
      }
    }
    used += present;
  }
  return tiles;
}

void Attention::run(const std::vector<QueryTile>& tiles, Splitting splitting,
                    const Observer& observe) const {
  const auto whole = [&](const QueryTile& tile) -> Task {
    return {&tile, mask_.begin(tile, 0), mask_.end(tile, tile.tokens - 1)};
  };
  const auto work = [&](const QueryTile& tile) {
    const Task task = whole(tile);
    const double keys = splitting == Splitting::kEvenly ? 1 : task.key_end - task.key_begin;
    return keys * tile.tokens * tile.heads;
  };
  const int64_t threads = pool_.threads();
  double total = 0;
  int64_t used_tokens = 0;
  for (const QueryTile& tile : tiles) {
    total += work(tile);
    used_tokens = std::max(used_tokens, tile.first_token + tile.tokens);
  }

  // Any tile that is too large a share of the work is split along the keys, and merged afterwards.
  struct Merge {
    int64_t head, first_partial, splits;
  };
  std::vector<Merge> merges;
  std::vector<Partial> partials;
  std::vector<std::pair<Task, int64_t>> tasks;  // each with its index in `partials`, or -1
  tasks.reserve(tiles.size());
  for (const QueryTile& tile : tiles) {
    const auto [_, begin, end] = whole(tile);
    const int64_t shares = std::ceil(work(tile) * kTasksPerThread * threads / std::max(total, 1.0));
    const int64_t each = std::max<int64_t>((end - begin) / kKeysPerSpareSplit / threads, 1);
    const int64_t splits = std::min({shares, each * threads, (end - begin) / kFewestKeysPerSplit});
    if (splits <= 1) {
      tasks.push_back({{&tile, begin, end}, -1});
      continue;
    }
    for (int64_t head = 0; head < tile.heads; ++head) {
      merges.push_back({head, int64_t(partials.size()), splits});
    }
    const int64_t panels = ceil_div(end - begin, kPanel);
    for (int64_t split = 0; split < splits; ++split) {
      const Task task{&tile, begin + panels * split / splits * kPanel,
                      std::min(end, begin + panels * (split + 1) / splits * kPanel)};
      tasks.push_back({task, partials.size()});
      partials.emplace_back();
    }
  }

  const int64_t count = tasks.size(), runs = std::min(count, kRunsPerThread * threads);
  pool_.for_each(runs, [&](int64_t run) {
    Workspace space;
    Partial unsplit;
    for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) {
      const auto& [task, partial] = tasks[index];
      attend(task, bool(observe), space, partial < 0 ? unsplit : partials[partial]);
      for (int64_t head = 0; partial < 0 && head < task.tile->heads; ++head) {
        finish(head, &unsplit, 1, observe, space);
      }
    }
  });
  pool_.for_each(merges.size(), [&](int64_t index) {
    const Merge& merge = merges[index];
    Workspace space;
    finish(merge.head, &partials[merge.first_partial], merge.splits, observe, space);
  });
  const int64_t used = used_tokens * query_heads_;
  std::fill(out_.at(used * value_width_), out_.at(out_.size()), byte{0});
  std::fill(lse_ + used, lse_ + tokens_ * query_heads_, -kInfinity);
}

int64_t Attention::keys_per_block(const QueryTile& tile) const {
  if (tile.tokens * sharing_ < kManyRows) return kStreamedKeys;
  return tile.tokens == 1 && kv_heads_ > 1 ? std::min(tile_keys_, kDecodedKeys) : tile_keys_;
}

// Where the first query head of one of a tile's heads and tokens is in the queries and the results.
int64_t Attention::global_row(const QueryTile& tile, int64_t head, int64_t token) const {
  return (tile.first_token + token) * query_heads_ + (tile.first_head + head) * sharing_;
}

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

// One head's vectors are spread thinly over pages of memory. Asking for the start of each at once
// overlaps the address translations, which would otherwise stall the products one by one.
void Attention::translate(const int64_t* vectors, int64_t count) const {
  for (int64_t i = 0; i < count; ++i) {
    for (const Part& part : parts_) __builtin_prefetch(part.cache.at(vectors[i] * part.width));
    __builtin_prefetch(values_.at(vectors[i] * value_width_));
    asm volatile("");  // GCC drops a call that does nothing but prefetch.
  }
}

// `slots` goes on with those of the next block.
void Attention::load_scales(const int64_t* slots, int64_t count, float* scales) const {
  for (int64_t i = 0; i < count; ++i) {
    scales[i] = scales_[slots[i]];
    __builtin_prefetch(scales_ + slots[count + i]);
  }
}

// Scaled and packed, by head and then part.
void Attention::load_queries(const QueryTile& tile, Workspace& space) const {
  const int64_t rows = tile.tokens * sharing_;
  float* packed = space.queries.resize(tile.heads * packed_rows(rows) * key_width_);
  int64_t* indices = space.query_rows.resize(rows);
  for (int64_t head = 0; head < tile.heads; ++head) {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      std::iota(indices + token * sharing_, indices + (token + 1) * sharing_,
                global_row(tile, head, token));
    }
    for (const Part& part : parts_) {
      const Array& queries = part.queries;
      simd_.pack_queries({queries.data, queries.dtype, part.width, 1, 0, indices, nullptr, rows},
                         scale_, packed);
      packed += packed_rows(rows) * round_up(part.width, kPanel);
    }
  }
}

void Attention::attend(const Task& task, bool keeps_logits, Workspace& space,
                       Partial& partial) const {
  load_queries(*task.tile, space);
  sweep(task, keeps_logits, /*is_apart=*/false, space, partial);
  if (task.tile->tokens > 1 && has_nan(*task.tile, partial)) {
    sweep(task, keeps_logits, /*is_apart=*/true, space, partial);
  }
}

// One pass over a task's keys. With `is_apart` each query reads only the values that it may see.
// The sums keep their order, so a query that sees no NaN gets the same bits either way.
void Attention::sweep(const Task& task, bool keeps_logits, bool is_apart, Workspace& space,
                      Partial& partial) const {
  const QueryTile& tile = *task.tile;
  const int64_t rows = tile.tokens * sharing_, all_rows = tile.heads * rows;
  const int64_t block = keys_per_block(tile);
  const int64_t blocks = ceil_div(task.key_end - task.key_begin, block);
  float* kept = keeps_logits ? partial.logits.resize(blocks * all_rows * block) : nullptr;
  const Rows scores{space.scores.resize(rows * block), rows, block};
  float* panels = space.panels.resize(attention_scratch(rows, block, key_width_));
  float* scales = scales_ ? space.scales.resize(block) : nullptr;
  int64_t* slots = space.slots.resize(2 * block);
  int64_t* upcoming = space.upcoming.resize(block * tile.heads);
  partial.task = task;
  partial.softmax.assign(all_rows, {});
  std::fill_n(partial.sums.resize(all_rows * sum_stride()), all_rows * sum_stride(), 0.0f);

  for (int64_t first = task.key_begin; first < task.key_end; first += block) {
    const int64_t count = std::min(block, task.key_end - first), padded = round_up(count, kPanel);
    find_slots(tile, first, 2 * count, slots);
    // Heads are read one after another, but the next block is prefetched in the order it lies in.
    for (int64_t key = 0, *next = upcoming; key < count; ++key, next += tile.heads) {
      std::iota(next, next + tile.heads, slots[count + key] * kv_heads_ + tile.first_head);
    }
    if (tile.heads < kv_heads_) translate(upcoming, count);
    if (scales) load_scales(slots, count, scales);
    const float* queries = space.queries.get();
    for (int64_t head = 0; head < tile.heads; ++head) {
      const auto cached = [&](const Array& cache, int64_t width, int64_t begin, int64_t end) {
        return CacheRows{cache.data,
                         cache.dtype,
                         width,
                         kv_heads_,
                         tile.first_head + head,
                         slots + begin,
                         upcoming + head * count + begin,
                         end - begin};
      };
      std::fill(scores[0], scores[rows], 0.0f);
      for (const Part& part : parts_) {
        simd_.score_keys(queries, cached(part.cache, part.width, 0, count), panels, scores);
        queries += packed_rows(rows) * round_up(part.width, kPanel);
        if (part.cache.dtype != DType::kInt8) continue;
        for (int64_t row = 0; row < rows; ++row) multiply(scores[row], scales, 0, count);
      }
      if (kept) kept = std::copy(scores[0], scores[rows], kept);
      const Rows sums{partial.sums.get() + head * rows * sum_stride(), rows, sum_stride()};
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t begin = std::clamp<int64_t>(mask_.begin(tile, token) - first, 0, count);
        const int64_t end = std::clamp<int64_t>(mask_.end(tile, token) - first, 0, count);
        const int64_t top = token * sharing_;
        for (int64_t row = top; row < top + sharing_; ++row) {
          std::fill(scores[row], scores[row] + begin, -kInfinity);
          std::fill(scores[row] + end, scores[row] + padded, -kInfinity);
          simd_.update_softmax(scores[row], padded, partial.softmax[head * rows + row], sums[row],
                               value_width_);
          if (scales) multiply(scores[row], scales, begin, end);
        }
        if (is_apart && begin < end) {
          simd_.sum_values({scores[top] + begin, sharing_, block},
                           cached(values_, value_width_, begin, end), panels,
                           {sums[top], sharing_, sums.stride});
        }
      }
      if (is_apart) continue;
      simd_.sum_values(scores, cached(values_, value_width_, 0, count), panels, sums);
    }
  }
}

// A NaN or Inf among the values reaches every row of a head, even through a masked key's zero
// probability, so the first row tells.
bool Attention::has_nan(const QueryTile& tile, const Partial& partial) const {
  for (int64_t head = 0; head < tile.heads; ++head) {
    const float* row = partial.sums.get() + head * tile.tokens * sharing_ * sum_stride();
    if (std::any_of(row, row + value_width_, [](float x) { return !std::isfinite(x); }))
      return true;
  }
  return false;
}

// Merges one head of a tile's splits by log-sum-exp, and writes its results.
void Attention::finish(int64_t head, const Partial* partials, int64_t splits,
                       const Observer& observe, Workspace& space) const {
  const QueryTile& tile = *partials->task.tile;
  float* merged = space.merged.resize(value_width_);
  space.totals.resize(sharing_);
  for (int64_t token = 0, row = head * tile.tokens * sharing_; token < tile.tokens; ++token) {
    int64_t target = global_row(tile, head, token);
    for (Softmax& total : space.totals) {
      total = {};
      for (int64_t s = 0; s < splits; ++s) {
        total.max = std::max(total.max, partials[s].softmax[row].max);
      }
      const auto share = [&](int64_t s) {
        const float own = partials[s].softmax[row].max;
        return own == total.max ? 1 : std::exp(own - total.max);
      };
      for (int64_t s = 0; s < splits; ++s) total.sum += share(s) * partials[s].softmax[row].sum;
      std::fill_n(merged, value_width_, 0.0f);
      for (int64_t s = 0; s < splits && total.sum != 0; ++s) {
        simd_.add_scaled(partials[s].sums.get() + row * sum_stride(), share(s) / total.sum,
                         value_width_, merged);
      }
      simd_.from_float(merged, value_width_, out_.dtype, out_.at(target * value_width_));
      lse_[target] = total.max + std::log(total.sum);
      ++row, ++target;
    }
    if (!observe) continue;
    const int64_t keys = round_up(partials[splits - 1].task.key_end, kPanel);
    std::fill_n(space.weights.resize(keys), keys, 0.0f);
    for (int64_t s = 0; s < splits; ++s) add_weights(partials[s], head, token, space);
    observe({tile.first_token + token, tile.first_head + head, tile.first_position + token,
             space.weights.get(), mask_.end(tile, token)});
  }
}

// Turns the logits that a task kept for one query into probabilities, summed over its heads.
void Attention::add_weights(const Partial& partial, int64_t head, int64_t token,
                            Workspace& space) const {
  const Task& task = partial.task;
  const int64_t block = keys_per_block(*task.tile);
  const int64_t step = partial.softmax.size() * block;
  int64_t offset = (head * task.tile->tokens + token) * sharing_ * block;
  for (int64_t first = task.key_begin; first < task.key_end; first += block, offset += step) {
    simd_.sum_probabilities({partial.logits.get() + offset, sharing_, block}, step,
                            space.totals.data(), std::min(block, task.key_end - first),
                            space.weights.get() + first);
  }
}

}  // namespace moe
