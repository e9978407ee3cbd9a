// Paged attention with an online softmax. A key may come in several parts, whose scores add up:
// MLA is one key/value head with keys (latent, rope) and the latent as its value.
#include <numeric>
#include <vector>

#include "../call.h"
#include "../kernels.h"

namespace moe {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kFewestKeysPerSplit = 64;
// Few query rows are limited by memory: short blocks keep every head's share of them in L1.
constexpr int64_t kStreamedKeys = 32;
constexpr int64_t kLookahead = 16;

struct Part {
  Array queries, cache;
  int64_t width;
};

// Consecutive queries of one sequence, with some of the key/value heads.
struct Tile {
  int64_t sequence, first_token, tokens;
  int64_t first_head, heads;
  int64_t kv_len, first_position;  // the position in the sequence of the first query
  int64_t first_task = 0, splits = 1;
};

struct Task {
  int64_t tile, key_begin, key_end;
};

// A task's running state: one row per key/value head, then token, then query head.
struct Partial {
  std::vector<Softmax> softmax;
  std::vector<float> sums;
};

class Attention {
 public:
  explicit Attention(Call& call)
      : pool_(call.pool()),
        out_(call.result()),
        values_(call.operand()),
        tokens_(out_.dim(0)),
        query_heads_(out_.dim(1)),
        value_width_(out_.dim(2)),
        pages_(values_.dim(0)),
        page_size_(values_.dim(1)),
        kv_heads_(call.integer("kv_heads")),
        window_(call.integer("window")),
        tile_rows_(call.integer("rows")),
        tile_keys_(round_up(call.integer("keys"), kPanel)),
        is_causal_(call.integer("causal")),
        scale_(call.real("scale")) {
    require(pages_ > 0 && page_size_ > 0 && kv_heads_ > 0 && query_heads_ > 0 &&
                query_heads_ % kv_heads_ == 0,
            "the cache or the heads have impossible sizes");
    require(tile_rows_ > 0 && tile_keys_ > 0, "tile sizes must be positive");
    sharing_ = query_heads_ / kv_heads_;
    const int64_t vectors = pages_ * page_size_ * kv_heads_;
    values_.require_floats(vectors * value_width_);
    out_.require_floats(tokens_ * query_heads_ * value_width_);
    lse_ = call.result().as<float>(tokens_ * query_heads_);
    for (int64_t count = call.integer("key_parts"); count > 0; --count) {
      const Array queries = call.operand(), cache = call.operand();
      const int64_t width = queries.dim(2);
      queries.require_floats(tokens_ * query_heads_ * width);
      cache.require_floats(vectors * width);
      parts_.push_back({queries, cache, width});
      key_width_ += width;
    }
    const Array table = call.operand();
    const int64_t sequences = table.dim(0);
    table_width_ = table.dim(1);
    table_ = table.as<int32_t>(sequences * table_width_);
    const int32_t* kv_lens = call.operand().as<int32_t>(sequences);
    plan_tiles(sequences, kv_lens, call.operand().as<int32_t>(sequences));
    plan_tasks();
  }

  void run() const {
    std::vector<Partial> partials(tasks_.size());
    pool_.for_each(tasks_.size(), [&](int64_t index) {
      const Tile& tile = tiles_[tasks_[index].tile];
      Partial partial = attend(tile, tasks_[index]);
      if (tile.tokens > 1 && has_nan(tile, partial)) attend_apart(tile, tasks_[index], partial);
      if (tile.splits == 1) return finish(tile, &partial);
      partials[index] = std::move(partial);
    });
    pool_.for_each(split_tiles_.size(), [&](int64_t index) {
      const Tile& tile = tiles_[split_tiles_[index]];
      finish(tile, &partials[tile.first_task]);
    });
    const int64_t used = used_tokens_ * query_heads_;
    std::fill(out_.at(used * value_width_), out_.at(out_.size()), byte{0});
    std::fill(lse_ + used, lse_ + tokens_ * query_heads_, -kInfinity);
  }

 private:
  // Query `token` of the tile sees keys [key_begin, key_end), which may be empty.
  int64_t key_end(const Tile& tile, int64_t token) const {
    return is_causal_ ? std::max<int64_t>(tile.first_position + token + 1, 0) : tile.kv_len;
  }
  int64_t key_begin(const Tile& tile, int64_t token) const {
    return window_ > 0 ? std::max<int64_t>(key_end(tile, token) - window_, 0) : 0;
  }
  int64_t sum_stride() const { return round_up(value_width_, kPanel) + kPanel; }

  void plan_tiles(int64_t sequences, const int32_t* kv_lens, const int32_t* q_lens) {
    const int64_t step = std::max<int64_t>(tile_rows_ / sharing_, 1);
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t kv_len = std::clamp<int64_t>(kv_lens[sequence], 0, table_width_ * page_size_);
      const int64_t q_len = std::clamp<int64_t>(q_lens[sequence], 0, tokens_);
      const int64_t present = std::min(q_len, tokens_ - used_tokens_);
      for (int64_t first = 0; first < present; first += step) {
        const int64_t tokens = std::min(step, present - first);
        // With few rows one task takes every head, and so reads the pages front to back.
        const int64_t heads = tokens * sharing_ < kManyRows ? kv_heads_ : 1;
        for (int64_t head = 0; head < kv_heads_; head += heads) {
          tiles_.push_back({sequence, used_tokens_ + first, tokens, head, heads, kv_len,
                            kv_len - q_len + first});
        }
      }
      used_tokens_ += present;
    }
  }

  // Splits along the keys any tile that is too large a share of the work.
  void plan_tasks() {
    const auto keys = [&](const Tile& tile) {
      return key_end(tile, tile.tokens - 1) - key_begin(tile, 0);
    };
    const auto work = [&](const Tile& tile) {
      return double(keys(tile)) * tile.tokens * tile.heads;
    };
    double total = 1;
    for (const Tile& tile : tiles_) total += work(tile);
    for (int64_t index = 0; index < int64_t(tiles_.size()); ++index) {
      Tile& tile = tiles_[index];
      const int64_t shares = std::ceil(work(tile) / total * kTasksPerThread * pool_.threads());
      tile.splits = std::max<int64_t>(std::min(shares, keys(tile) / kFewestKeysPerSplit), 1);
      tile.first_task = tasks_.size();
      if (tile.splits > 1) split_tiles_.push_back(index);
      const int64_t begin = key_begin(tile, 0), end = begin + keys(tile);
      const int64_t panels = ceil_div(end - begin, kPanel);
      for (int64_t split = 0; split < tile.splits; ++split) {
        tasks_.push_back({index, begin + panels * split / tile.splits * kPanel,
                          std::min(end, begin + panels * (split + 1) / tile.splits * kPanel)});
      }
    }
  }

  // Where a tile's row is in the queries and the results.
  int64_t global_row(const Tile& tile, int64_t row) const {
    const int64_t head = tile.first_head + row / sharing_ / tile.tokens;
    const int64_t token = tile.first_token + row / sharing_ % tile.tokens;
    return token * query_heads_ + head * sharing_ + row % sharing_;
  }

  // The slots of keys [first, first + count); keys from `end` on repeat the one before.
  void find_slots(const Tile& tile, int64_t first, int64_t count, int64_t end,
                  int64_t* slots) const {
    const int32_t* page = table_ + tile.sequence * table_width_ + first / page_size_;
    const int64_t real = std::min(count, end - first);
    for (int64_t i = 0, offset = first % page_size_; i < real; ++i) {
      slots[i] = std::clamp<int64_t>(*page, 0, pages_ - 1) * page_size_ + offset;
      if (++offset == page_size_) offset = 0, ++page;
    }
    std::fill(slots + real, slots + count, slots[real - 1]);
  }

  Partial attend(const Tile& tile, const Task& task) const {
    const int64_t rows = tile.tokens * sharing_, all_rows = tile.heads * rows;
    const bool is_streamed = rows < kManyRows;
    const int64_t block = is_streamed ? kStreamedKeys : tile_keys_;
    const int64_t lookahead = is_streamed ? block : kLookahead;
    const int64_t query_stride = round_up(key_width_, kPanel) + kPanel;
    const Scratch<float> queries(all_rows * query_stride), score_data(rows * (block + kPanel));
    const Scratch<float> panels(is_streamed ? 0 : block * std::max(query_stride, sum_stride()));
    const Scratch<int64_t> slots(block + lookahead), upcoming(block * tile.heads);
    const Rows scores{score_data.get(), rows, block + kPanel};
    Partial partial{std::vector<Softmax>(all_rows), std::vector<float>(all_rows * sum_stride())};

    for (int64_t row = 0; row < all_rows; ++row) {
      float* query = queries + row * query_stride;
      float* next = query;
      for (const Part& part : parts_) {
        simd_.to_float(part.queries.at(global_row(tile, row) * part.width), part.queries.dtype,
                       part.width, next);
        next += part.width;
      }
      for (; query != next; ++query) *query *= scale_;
    }

    for (int64_t first = task.key_begin; first < task.key_end; first += block) {
      const int64_t count = std::min(block, task.key_end - first), padded = round_up(count, kPanel);
      find_slots(tile, first, count + lookahead, key_end(tile, tile.tokens - 1), slots.get());
      // Heads are read one after another, but prefetched in the order in which they lie.
      for (int64_t key = 0, *next = upcoming.get(); key < count; ++key) {
        std::iota(next, next + tile.heads, slots[key + lookahead] * kv_heads_ + tile.first_head);
        next += tile.heads;
      }
      for (int64_t head = 0; head < tile.heads; ++head) {
        const int64_t kv_head = tile.first_head + head, *ahead = upcoming + head * count;
        const auto cached = [&](const Array& cache, int64_t width) -> CacheRows {
          return {cache.data, cache.dtype, width, kv_heads_, kv_head, slots.get(), ahead, count};
        };
        std::fill(scores[0], scores[rows], 0.0f);
        float* query = queries + head * rows * query_stride;
        for (const Part& part : parts_) {
          simd_.score_keys({query, rows, query_stride}, cached(part.cache, part.width),
                           panels.get(), scores);
          query += part.width;
        }
        const Rows sums{&partial.sums[head * rows * sum_stride()], rows, sum_stride()};
        for (int64_t token = 0, row = 0; token < tile.tokens; ++token) {
          const int64_t begin = std::clamp<int64_t>(key_begin(tile, token) - first, 0, count);
          const int64_t end = std::clamp<int64_t>(key_end(tile, token) - first, 0, count);
          for (; row < (token + 1) * sharing_; ++row) {
            std::fill(scores[row], scores[row] + begin, -kInfinity);
            std::fill(scores[row] + end, scores[row] + padded, -kInfinity);
            simd_.update_softmax(scores[row], padded, partial.softmax[head * rows + row], sums[row],
                                 value_width_);
          }
        }
        simd_.sum_values(scores, cached(values_, value_width_), panels.get(), sums);
      }
    }
    return partial;
  }

  // A NaN or Inf among the values reaches every row of a head, even through a masked key's zero
  // probability, so the first row tells.
  bool has_nan(const Tile& tile, const Partial& partial) const {
    for (int64_t head = 0; head < tile.heads; ++head) {
      const float* row = &partial.sums[head * tile.tokens * sharing_ * sum_stride()];
      if (std::any_of(row, row + value_width_, [](float x) { return !std::isfinite(x); }))
        return true;
    }
    return false;
  }

  // Does a task again one query at a time, so that each reads only the keys that it may see.
  void attend_apart(const Tile& tile, const Task& task, Partial& partial) const {
    for (int64_t head = 0, row = 0; head < tile.heads; ++head) {
      for (int64_t token = 0; token < tile.tokens; ++token, row += sharing_) {
        const Partial own =
            attend({tile.sequence, tile.first_token + token, 1, tile.first_head + head, 1,
                    tile.kv_len, tile.first_position + token},
                   {task.tile, std::max(task.key_begin, key_begin(tile, token)),
                    std::min(task.key_end, key_end(tile, token))});
        std::copy(own.softmax.begin(), own.softmax.end(), &partial.softmax[row]);
        std::copy(own.sums.begin(), own.sums.end(), &partial.sums[row * sum_stride()]);
      }
    }
  }

  // Merges the tile's splits by log-sum-exp and writes its results.
  void finish(const Tile& tile, const Partial* partials) const {
    const Scratch<float> merged(value_width_);
    for (int64_t row = 0; row < tile.heads * tile.tokens * sharing_; ++row) {
      float max = -kInfinity, total = 0;
      for (int64_t s = 0; s < tile.splits; ++s) max = std::max(max, partials[s].softmax[row].max);
      const auto share = [&](int64_t s) {
        const float own = partials[s].softmax[row].max;
        return own == max ? 1 : std::exp(own - max);
      };
      for (int64_t s = 0; s < tile.splits; ++s) total += share(s) * partials[s].softmax[row].sum;
      std::fill_n(merged.get(), value_width_, 0.0f);
      for (int64_t s = 0; s < tile.splits && total != 0; ++s) {
        simd_.add_scaled(&partials[s].sums[row * sum_stride()], share(s) / total, value_width_,
                         merged.get());
      }
      const int64_t target = global_row(tile, row);
      simd_.from_float(merged.get(), value_width_, out_.dtype, out_.at(target * value_width_));
      lse_[target] = max + std::log(total);
    }
  }

  const Kernels& simd_ = kernels();
  const Pool& pool_;
  const Array out_, values_;
  const int64_t tokens_, query_heads_, value_width_, pages_, page_size_, kv_heads_;
  const int64_t window_;  // 0 for none
  const int64_t tile_rows_, tile_keys_;
  const bool is_causal_;
  const float scale_;
  int64_t sharing_;  // query heads per key/value head
  int64_t key_width_ = 0, table_width_, used_tokens_ = 0;
  float* lse_;
  const int32_t* table_;
  std::vector<Part> parts_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<int64_t> split_tiles_;
};

}  // namespace

void attention(Call& call) { Attention(call).run(); }

}  // namespace moe
