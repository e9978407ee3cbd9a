#include "attention_core.h"

#include <atomic>

#include "attention_state.h"

namespace moe {
namespace {

constexpr int64_t kTasksPerThread = 4;
// A split packs the queries again and starts with nothing prefetched. Short ones are worth that
// to occupy every thread, but only long ones to even out the threads' loads.
constexpr int64_t kFewestKeysPerSplit = 64;
constexpr int64_t kKeysPerSpareSplit = 256;
// More tasks than this are handed out in runs, each of which allocates once.
constexpr int64_t kRunsPerThread = 64;
}  // namespace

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
    parts_.push_back({queries, {cache, width}});
    key_width_ += round_up(width, kKeyPadding);
    if (cache.data != values_.data) caches_.push_back({cache, width});
  }
  caches_.push_back({values_, value_width_});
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

  // Any tile that is too large a share of the work is split along the keys. Whichever thread ends
  // the last of its splits merges them.
  struct Job {
    Task task;
    int64_t splits, first_partial, partial;
  };
  std::vector<Job> jobs;
  int64_t split_count = 0;
  jobs.reserve(tiles.size());
  for (const QueryTile& tile : tiles) {
    const auto [_, begin, end] = whole(tile);
    const int64_t shares = std::ceil(work(tile) * kTasksPerThread * threads / std::max(total, 1.0));
    const int64_t each = std::max<int64_t>((end - begin) / kKeysPerSpareSplit / threads, 1);
    const int64_t splits = std::min({shares, each * threads, (end - begin) / kFewestKeysPerSplit});
    if (splits <= 1) {
      jobs.push_back({{&tile, begin, end}, 1, 0, 0});
      continue;
    }
    const int64_t panels = ceil_div(end - begin, kPanel), first_partial = split_count;
    for (int64_t split = 0; split < splits; ++split) {
      const Task task{&tile, begin + panels * split / splits * kPanel,
                      std::min(end, begin + panels * (split + 1) / splits * kPanel)};
      jobs.push_back({task, splits, first_partial, split_count++});
    }
  }

  std::vector<Partial> partials(split_count);
  std::vector<std::atomic<int64_t>> ended(split_count);
  const int64_t count = jobs.size(), runs = std::min(count, kRunsPerThread * threads);
  pool_.for_each(runs, [&](int64_t run) {
    Workspace space;
    Partial unsplit;
    for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) {
      const Job& job = jobs[index];
      const bool is_split = job.splits > 1;
      attend(job.task, bool(observe), space, is_split ? partials[job.partial] : unsplit);
      if (is_split && ++ended[job.first_partial] < job.splits) continue;
      for (int64_t head = 0; head < job.task.tile->heads; ++head) {
        finish(head, is_split ? &partials[job.first_partial] : &unsplit, job.splits, observe,
               space);
      }
    }
  });
  const int64_t used = used_tokens * query_heads_;
  std::fill(out_.at(used * value_width_), out_.at(out_.size()), byte{0});
  std::fill(lse_ + used, lse_ + tokens_ * query_heads_, -kInfinity);
}

// Where the first query head of one of a tile's heads and tokens is in the queries and the results.
int64_t Attention::global_row(const QueryTile& tile, int64_t head, int64_t token) const {
  return (tile.first_token + token) * query_heads_ + (tile.first_head + head) * sharing_;
}

// Merges one row of a tile's splits by log-sum-exp, into the sums of the first.
Softmax Attention::merge(const Partial* partials, int64_t splits, int64_t row) const {
  if (splits == 1) return {partials->softmax.max[row], partials->softmax.sum[row]};
  Softmax total;
  for (int64_t s = 0; s < splits; ++s)
    total.max = std::max(total.max, partials[s].softmax.max[row]);
  const int64_t width = round_up(value_width_, kValuePadding);
  float* merged = partials->sums[row];
  for (int64_t s = 0; s < splits; ++s) {
    const float own = partials[s].softmax.max[row];
    const float share = own == total.max ? 1 : std::exp(own - total.max);
    total.sum += share * partials[s].softmax.sum[row];
    if (s > 0) {
      simd_.add_scaled(partials[s].sums[row], share, width, merged);
    } else if (share != 1) {
      for (int64_t i = 0; i < width; ++i) merged[i] *= share;
    }
  }
  return total;
}

// Writes the results of one head of a tile.
void Attention::finish(int64_t head, const Partial* partials, int64_t splits,
                       const Observer& observe, Workspace& space) const {
  const QueryTile& tile = *partials->task.tile;
  space.totals.resize(sharing_);
  int64_t row = head * padded_rows(tile.tokens * sharing_);
  for (int64_t token = 0; token < tile.tokens; ++token) {
    int64_t target = global_row(tile, head, token);
    const bool has_keys = mask_.end(tile, token) > mask_.begin(tile, token);
    for (Softmax& total : space.totals) {
      total = merge(partials, splits, row);
      // A sum of zero is right only without keys. Otherwise every logit was -inf.
      if (has_keys && total.sum == 0) total.sum = std::numeric_limits<float>::quiet_NaN();
      byte* out = out_.at(target * value_width_);
      if (total.sum == 0) {
        std::fill_n(out, value_width_ * out_.item_bytes, byte{0});
      } else {
        simd_.write_sums(partials->sums[row], 1 / total.sum, values_.dtype, value_width_,
                         out_.dtype, out);
      }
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
  const int64_t step = task.tile->heads * task.tile->tokens * sharing_ * block;
  int64_t offset = (head * task.tile->tokens + token) * sharing_ * block;
  for (int64_t first = task.key_begin; first < task.key_end; first += block, offset += step) {
    simd_.sum_probabilities({partial.logits.get() + offset, sharing_, block}, step,
                            space.totals.data(), std::min(block, task.key_end - first),
                            space.weights.get() + first);
  }
}

}  // namespace moe
