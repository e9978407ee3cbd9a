#include "attention_core.h"

#include <deque>

#include "attention_state.h"

namespace moe {
namespace {

// A split packs the queries again and starts with nothing prefetched. Short ones are worth that
// to occupy every thread, but only long ones to even out the threads' loads.
constexpr int64_t kKeysPerSpareSplit = 2048;
// The same where the threads cannot get equally many tiles.
constexpr int64_t kKeysPerOddSplit = 256;
// The longest tiles that are cut by key/value heads, which then read with gaps, or by query heads.
constexpr int64_t kMostKeysByHeads = 1024, kMostKeysBySharers = 4096;
// More tasks than this are handed out in runs, each of which allocates once.
constexpr int64_t kRunsPerThread = 64;
// Stretches double in length with the position, so that a long sequence has few to keep and merge.
// Where many heads share a key, their sums are large and merging them costs more.
constexpr int64_t kFewestBlocksPerStretch = 2, kManyHeads = 32;
constexpr int64_t kStretchesPerDoubling = 4;

}  // namespace

Attention::Attention(Call& call, Mask mask, const Array& out, const Array& values)
    : KeyScorer(call, mask, out, values),
      out_(out),
      values_(values),
      value_width_(out.dim(2)),
      scale_(call.real("scale")) {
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
    if (cache.data != values_.data) caches_.push_back({cache, width});
  }
  caches_.push_back({values_, value_width_});
  choose_kernels();
}

int64_t Attention::end_of_stretch(int64_t key) const {
  int64_t length = kFewestBlocksPerStretch * block_keys_ * (sharing_ >= kManyHeads ? 2 : 1);
  while (key >= 2 * kStretchesPerDoubling * length) length *= 2;
  return round_up(key + 1, length);
}

Attention::Task Attention::whole(const QueryTile& tile) const {
  const int64_t begin = mask_.begin(tile, 0) / block_keys_ * block_keys_;
  return {&tile, begin, mask_.end(tile, tile.tokens - 1), 0};
}

// A few short tiles have too few stretches to share out evenly. They are cut by heads instead,
// which also leaves nothing to merge.
void Attention::halve(std::vector<QueryTile>& tiles, bool keeps_sharing) const {
  const size_t threads = pool_.threads();
  for (size_t before = 0; tiles.size() > before && tiles.size() % threads != 0 &&
                          tiles.size() < kTasksPerThread * threads;) {
    before = tiles.size();
    for (size_t i = 0; i < before; ++i) {
      QueryTile &tile = tiles[i], rest = tile;
      if (whole(tile).keys() > (tile.heads > 1 ? kMostKeysByHeads : kMostKeysBySharers)) continue;
      if (tile.heads > 1) {
        tile.heads /= 2;
        rest.first_head += tile.heads, rest.heads -= tile.heads;
      } else if (!keeps_sharing && tile.sharing >= 2 * kManyHeads) {
        tile.sharing = round_up(tile.sharing / 2, kPanel);
        rest.first_sharer += tile.sharing, rest.sharing -= tile.sharing;
      } else {
        continue;
      }
      tiles.push_back(rest);
    }
  }
}

// Appends about `wanted` tasks of equal length. Returns how many partials they need.
int64_t Attention::split(const QueryTile& tile, int64_t wanted, std::vector<Task>& tasks) const {
  const auto [_, begin, end, none] = tasks.emplace_back(whole(tile));
  int64_t partials = 1, made = 1;
  for (int64_t key = end_of_stretch(begin), next; key < end && wanted > 1; key = next) {
    next = std::min(end_of_stretch(key), end);
    if (((key + next) / 2 - begin) * wanted >= (end - begin) * made) {
      tasks.back().key_end = key;
      tasks.push_back({&tile, key, end, partials});
      ++made;
    }
    partials += made > 1;
  }
  return partials;
}

void Attention::reserve(const QueryTile& tile, int64_t partials, bool keeps_logits,
                        Progress& progress) const {
  const int64_t rows = tile.tokens * tile.sharing;
  progress.rows = tile.heads * simd_.padded_rows(rows);
  // The extra panel keeps the rows of a tile in different sets of the processor's cache.
  progress.stride = round_up(value_width_, kValuePadding) + kPanel;
  progress.partials = partials;
  progress.memory.resize(partials * progress.partial_floats());
  if (keeps_logits) {
    progress.logits.resize(tile.heads * rows * round_up(whole(tile).key_end, block_keys_));
  }
}

void Attention::run(std::vector<QueryTile> tiles, const Observer& observe) const {
  halve(tiles, /*keeps_sharing=*/bool(observe));
  const auto work = [&](const QueryTile& tile) {
    return double(whole(tile).keys()) * tile.tokens * tile.heads * tile.sharing;
  };
  const int64_t threads = pool_.threads();
  double total = 0;
  int64_t used_tokens = 0;
  for (const QueryTile& tile : tiles) {
    total += work(tile);
    used_tokens = std::max(used_tokens, tile.first_token + tile.tokens);
  }

  // Any tile that is too large a share of the work is split along the keys.
  const bool is_odd = int64_t(tiles.size()) > threads && tiles.size() % threads != 0;
  const int64_t spare_keys = is_odd ? kKeysPerOddSplit : kKeysPerSpareSplit;
  std::vector<Task> tasks;
  std::deque<Progress> of_split_tiles;
  std::vector<Progress*> shared;  // for each task; null unless its tile is split
  std::vector<std::pair<int64_t, int64_t>> split_heads;  // a task of the tile, and the head
  for (const QueryTile& tile : tiles) {
    const double load = work(tile) * threads / std::max(total, 1.0);
    const int64_t needed = std::max<int64_t>(std::ceil(load), 1);
    const int64_t each = std::max<int64_t>(whole(tile).keys() / spare_keys / needed, 1);
    const int64_t wanted = std::min<int64_t>(std::ceil(load * kTasksPerThread), each * needed);
    const int64_t partials = split(tile, threads > 1 ? wanted : 1, tasks);
    Progress* progress = partials > 1 ? &of_split_tiles.emplace_back() : nullptr;
    if (progress) {
      reserve(tile, partials, bool(observe), *progress);
      for (int64_t head = 0; head < tile.heads; ++head)
        split_heads.emplace_back(shared.size(), head);
    }
    shared.resize(tasks.size(), progress);
  }

  const int64_t count = tasks.size(), runs = std::min(count, kRunsPerThread * threads);
  pool_.for_each(runs, [&](int64_t run) {
    Workspace space;
    Progress own;
    for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) {
      const Task& task = tasks[index];
      if (!shared[index]) reserve(*task.tile, 1, bool(observe), own);
      attend(task, shared[index] ? *shared[index] : own, space);
      for (int64_t head = 0; !shared[index] && head < task.tile->heads; ++head) {
        finish(*task.tile, head, own, observe, space);
      }
    }
  });
  pool_.for_each(split_heads.size(), [&](int64_t index) {
    const auto [task, head] = split_heads[index];
    Workspace space;
    finish(*tasks[task].tile, head, *shared[task], observe, space);
  });
  const int64_t used = used_tokens * query_heads_;
  std::fill(out_.at(used * value_width_), out_.at(out_.size()), byte{0});
  std::fill(lse_ + used, lse_ + tokens_ * query_heads_, -kInfinity);
}

// Merges the partials of one of a tile's heads, and writes its results.
void Attention::finish(const QueryTile& tile, int64_t head, const Progress& progress,
                       const Observer& observe, Workspace& space) const {
  const int64_t padded = progress.rows / tile.heads;
  const Partial merged = progress.partial(0, head * padded, padded);
  for (int64_t index = 1; index < progress.partials; ++index) {
    simd_.merge_partials(progress.partial(index, head * padded, padded), value_width_, merged);
  }
  space.totals.resize(tile.sharing);
  for (int64_t token = 0, row = 0; token < tile.tokens; ++token) {
    int64_t target = global_row(tile, head, token);
    const bool has_keys = mask_.end(tile, token) > mask_.begin(tile, token);
    for (Softmax& total : space.totals) {
      total = {merged.softmax.max[row], merged.softmax.sum[row]};
      // A sum of zero is right only without keys. Otherwise every logit was -inf.
      if (has_keys && total.sum == 0) total.sum = std::numeric_limits<float>::quiet_NaN();
      simd_.write_sums(merged.sums[row], has_keys ? 1 / total.sum : 0, values_.dtype, value_width_,
                       out_.dtype, out_.at(target * value_width_));
      lse_[target] = total.max + std::log(total.sum);
      ++row, ++target;
    }
    if (!observe) continue;
    observe({tile.first_token + token, tile.first_head + head, tile.first_position + token,
             key_weights(tile, head, token, progress.logits.get(), space), mask_.end(tile, token)});
  }
}

// Turns the logits that were kept for one query into probabilities, summed over its heads.
const float* Attention::key_weights(const QueryTile& tile, int64_t head, int64_t token,
                                    float* logits, Workspace& space) const {
  const int64_t keys = mask_.end(tile, token), padded = round_up(keys, kPanel);
  const int64_t step = tile.heads * tile.tokens * tile.sharing * block_keys_;
  float* weights = space.weights.resize(padded);
  std::fill_n(weights, padded, 0.0f);
  for (int64_t first = 0, offset = (head * tile.tokens + token) * tile.sharing * block_keys_;
       first < keys; first += block_keys_, offset += step) {
    simd_.sum_probabilities({logits + offset, tile.sharing, block_keys_}, step, space.totals.data(),
                            std::min(block_keys_, keys - first), weights + first);
  }
  return weights;
}

}  // namespace moe
