// DeepSeek Sparse Attention's choice of tokens. A query's scores stream past a shortlist, so the
// memory does not grow with the sequence. Each query is scored on its own and the choice is exact,
// so neither depends on how the work is cut up.
#include <atomic>
#include <deque>
#include <numeric>

#include "../key_scorer.h"

namespace moe {
namespace {

constexpr int32_t kNoRank = std::numeric_limits<int32_t>::min();
constexpr int64_t kFewestKeysPerSplit = 512;

// Holds the best `wanted` of the keys that it was offered, and some others, by ascending position.
class Shortlist {
 public:
  // An offer has at most a block of keys, or `wanted`.
  explicit Shortlist(int64_t wanted)
      : wanted_(wanted),
        ranks_(3 * wanted + kMostBlockKeys + kPanel),
        positions_(3 * wanted + kMostBlockKeys) {}

  // Keys come by ascending position, so one that only equals the bar has lost the tie.
  template <class Position>
  void offer(const int32_t* ranks, int64_t count, Position position) {
    int32_t *const kept_ranks = ranks_.get(), *const kept_positions = positions_.get();
    const int32_t bar = bar_;
    int64_t size = size_;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t rank = ranks[i];
      kept_ranks[size] = rank, kept_positions[size] = position(i);
      size += rank > bar;
    }
    size_ = size;
    if (size_ > 2 * wanted_) trim();
  }

  // `later` must be trimmed.
  void merge(const Shortlist& later) {
    offer(later.ranks_.get(), later.size_, [&](int64_t i) { return later.positions_[i]; });
  }

  // Keeps only the best.
  void trim() {
    if (size_ <= wanted_) return;
    const int64_t padded = round_up(size_, kPanel);
    std::fill(ranks_ + size_, ranks_ + padded, kNoRank);
    // Bisects for a bar that at most `wanted` keys exceed, and at least as many reach.
    const auto count_above = kernels().attention.count_above;
    int64_t low = bar_, high = std::numeric_limits<int32_t>::max(), above = 0;
    while (low < high && above < wanted_) {
      const int64_t middle = (low + high) >> 1, count = count_above(ranks_.get(), padded, middle);
      count > wanted_ ? low = middle + 1 : (high = middle, above = count);
    }
    const int32_t bar = bar_ = high;
    int64_t size = 0;
    for (int64_t i = 0, ties = wanted_ - above; i < size_; ++i) {
      const int32_t rank = ranks_[i];
      ranks_[size] = rank, positions_[size] = positions_[i];
      size += rank > bar;
      if (__builtin_expect(rank == bar, 0)) size += ties-- > 0;
    }
    size_ = size;
  }

  int32_t* write(int32_t* out) {
    trim();
    return std::copy_n(positions_.get(), size_, out);
  }

 private:
  int64_t wanted_, size_ = 0;
  int32_t bar_ = kNoRank;
  Scratch<int32_t> ranks_, positions_;
};

class TokenChoice : public KeyScorer {
 public:
  TokenChoice(Call& call, const Array& queries, const Array& cache)
      : KeyScorer(call, {/*is_causal=*/true}, queries, cache) {
    const int64_t width = queries.dim(2);
    require(kv_heads_ == 1, "an index key has one head");
    queries.require_floats(tokens_ * query_heads_ * width);
    cache.require_floats(pages_ * page_size_ * width);
    caches_.push_back({cache, width});
    parts_.push_back({queries, caches_.back()});
    choose_kernels();
    weights_ = call.operand().as<float>(tokens_ * query_heads_);
    const int32_t* starts = call.operand().as<int32_t>(tokens_);
    starts_.assign(starts, starts + tokens_);
    const Array result = call.result();
    top_k_ = result.dim(1);
    chosen_ = result.as<int32_t>(tokens_ * top_k_);
  }

  void run(const std::vector<QueryTile>& tiles) const {
    double total = 0;
    for (const QueryTile& tile : tiles) total += double(scored(tile).size()) * tile.tokens;

    // Any tile that is too large a share of the work is split along the keys. Whichever thread ends
    // the last of its tasks finishes it.
    const int64_t threads = pool_.threads();
    std::vector<Task> tasks;
    std::deque<std::atomic<int64_t>> unfinished;
    for (const QueryTile& tile : tiles) {
      const Range keys = scored(tile);
      const double share = double(keys.size()) * tile.tokens / std::max(total, 1.0);
      const int64_t most = threads > 1 ? keys.size() / kFewestKeysPerSplit : 1;
      const int64_t splits = std::max<int64_t>(
          std::min<int64_t>(std::ceil(share * kTasksPerThread * threads), most), 1);
      unfinished.emplace_back(splits);
      const auto edge = [&](int64_t split) { return keys.begin + keys.size() * split / splits; };
      for (int64_t split = 0; split < splits; ++split) {
        tasks.push_back({&tile, {edge(split), edge(split + 1)}, split, splits, {}});
      }
    }
    pool_.for_each(tasks.size(), [&](int64_t index) {
      Task& task = tasks[index];
      score(task);
      if (--unfinished[task.tile - tiles.data()] == 0) finish(&task - task.split);
    });
    const int64_t used = tiles.empty() ? 0 : tiles.back().first_token + tiles.back().tokens;
    std::fill(chosen_ + used * top_k_, chosen_ + tokens_ * top_k_, -1);
  }

 private:
  struct Range {
    int64_t begin, end;
    int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  };
  struct Task {
    const QueryTile* tile;
    Range keys;
    int64_t split, splits;
    std::vector<Shortlist> best;  // for each token, unless there are no keys
  };

  Range seen(const QueryTile& tile, int64_t token) const {
    return {std::max(starts_[tile.first_token + token], 0), mask_.end(tile, token)};
  }
  bool must_choose(const QueryTile& tile, int64_t token) const {
    return seen(tile, token).size() > top_k_;
  }

  // The keys of those of a tile's queries that must choose.
  Range scored(const QueryTile& tile) const {
    Range all{tile.length, 0};
    for (int64_t token = 0; token < tile.tokens; ++token) {
      const Range keys = seen(tile, token);
      if (must_choose(tile, token)) all = {std::min(all.begin, keys.begin), keys.end};
    }
    return all;
  }

  static QueryTile alone(QueryTile tile, int64_t token) {
    tile.first_token += token, tile.first_position += token, tile.tokens = 1;
    return tile;
  }

  void score(Task& task) const {
    if (task.keys.size() == 0) return;
    const QueryTile& tile = *task.tile;
    BlockSpace space;
    const int64_t floats = packed_floats(alone(tile, 0)), padded = round_up(query_heads_, kPanel);
    float* queries = space.queries.resize(tile.tokens * floats);
    std::vector<float> weights(tile.tokens * padded);
    for (int64_t token = 0; token < tile.tokens; ++token) {
      pack_queries(alone(tile, token), /*scale=*/1, queries + token * floats, space);
      std::copy_n(weights_ + global_row(tile, 0, token), query_heads_, &weights[token * padded]);
      task.best.emplace_back(top_k_);
    }
    const Scratch<int32_t> ranks(block_keys_);
    for (int64_t first = task.keys.begin; first < task.keys.end; first += block_keys_) {
      Upcoming upcoming = open_block(tile, first, task.keys.end, first == task.keys.begin, space);
      const CacheRows keys = cache_rows(caches_.back(), 0, space.slots.get());
      const int64_t count = std::min(block_keys_, task.keys.end - first);
      const Scores scores = mask_block(alone(tile, tile.tokens - 1), first, count, space);
      const int64_t pieces = upcoming.pieces;
      for (int64_t token = 0, prefetched = 0; token < tile.tokens; ++token) {
        const Range visible = seen(tile, token);
        const Range own{std::max(visible.begin, first), std::min(visible.end, first + count)};
        if (!must_choose(tile, token) || own.size() == 0) continue;
        prefetched += upcoming.pieces = pieces * (token + 1) / tile.tokens - prefetched;
        simd_.score_keys(queries + token * floats, keys, /*adds=*/false, upcoming, scores);
        simd_.rank_keys(scores, &weights[token * padded], ranks.get());
        task.best[token].offer(ranks + (own.begin - first), own.size(),
                               [&](int64_t i) { return own.begin + i; });
      }
    }
    for (Shortlist& best : task.best) best.trim();
  }

  // Merges the shortlists of a tile's tasks, and writes its results.
  void finish(Task* tasks) const {
    const QueryTile& tile = *tasks->tile;
    for (int64_t token = 0; token < tile.tokens; ++token) {
      int32_t *const row = chosen_ + (tile.first_token + token) * top_k_, *end;
      if (must_choose(tile, token)) {
        Shortlist& best = tasks->best[token];
        for (int64_t i = 1; i < tasks->splits; ++i) best.merge(tasks[i].best[token]);
        end = best.write(row);
      } else {
        const Range keys = seen(tile, token);
        std::iota(row, end = row + keys.size(), int32_t(keys.begin));
      }
      std::fill(end, row + top_k_, -1);
    }
    for (int64_t i = 0; i < tasks->splits; ++i) tasks[i].best.clear();
  }

  const float* weights_;
  std::vector<int32_t> starts_;  // a copy, since every reading must agree
  int32_t* chosen_;
  int64_t top_k_;
};

}  // namespace

void choose_tokens(Call& call) {
  const Array queries = call.operand(), cache = call.operand();
  const TokenChoice choice(call, queries, cache);
  choice.run(choice.tile_sequences(call));
}

}  // namespace moe
