// Group-limited top-k routing.
#include <numeric>
#include <vector>

#include "../call.h"
#include "../kernels.h"

namespace moe {
namespace {

enum class Scoring { kReadyMade, kSigmoid, kSoftmax };

constexpr int32_t kExcluded = std::numeric_limits<int32_t>::min();

// `scores` has room for whole panels.
void softmax(const Kernels& simd, float* scores, int64_t count) {
  const int64_t padded = round_up(count, kPanel);
  std::fill(scores + count, scores + padded, -kInfinity);
  Softmax state;
  simd.update_softmax(scores, padded, state, nullptr, 0);
  for (int64_t i = 0; i < count; ++i) scores[i] /= state.sum;
}

}  // namespace

void route(Call& call) {
  const Array logits = call.operand(), ids = call.result();
  const int64_t tokens = logits.dim(0), experts = logits.dim(1), top_k = ids.dim(1);
  logits.require_floats(tokens * experts);
  const float* bias = call.operand().as<float>(experts);
  int32_t* chosen = ids.as<int32_t>(tokens * top_k);
  float* weights = call.result().as<float>(tokens * top_k);
  const int64_t groups = call.integer("num_groups"), top_groups = call.integer("top_groups");
  const int64_t group_terms = call.integer("group_terms");
  const auto scoring = Scoring(call.integer("scoring"));
  const bool normalize = call.integer("normalize");
  const float scale = call.real("scale");
  require(0 < top_groups && top_groups <= groups && experts % groups == 0 &&
              top_k <= experts / groups * top_groups,
          "the routing setup is impossible");
  const int32_t group_size = experts / groups;
  const int64_t candidates = top_groups * group_size, searched = round_up(candidates, kPanel);

  const Kernels& simd = kernels();
  call.pool().for_rows(tokens, 4 * experts, [&](int64_t begin, int64_t end) {
    const Scratch<float> scores(round_up(experts, kPanel));
    std::vector<int32_t> keys(round_up(experts, kPanel), kExcluded);
    std::vector<int32_t> group_keys(round_up(groups, kPanel), kExcluded);
    std::vector<float> group_scores(groups), no_bias(groups);
    std::vector<int32_t> kept(top_groups);
    std::iota(kept.begin(), kept.end(), 0);
    for (int64_t token = begin; token < end; ++token) {
      simd.to_float(logits.at(token * experts), logits.dtype, experts, scores.get());
      if (scoring == Scoring::kSigmoid) simd.sigmoid(scores.get(), experts);
      if (scoring == Scoring::kSoftmax) softmax(simd, scores.get(), experts);
      simd.rank_keys(scores.get(), bias, experts, keys.data());

      // The kept groups move to the front, in order, so that only they are searched.
      if (top_groups < groups) {
        for (int64_t g = 0; g < groups; ++g) {
          group_scores[g] = simd.sum_largest(&keys[g * group_size], group_size, group_terms);
        }
        simd.rank_keys(group_scores.data(), no_bias.data(), groups, group_keys.data());
        for (int32_t& g : kept) g = simd.take_largest(group_keys.data(), group_keys.size());
        std::sort(kept.begin(), kept.end());
        for (int64_t i = 0; i < top_groups; ++i) {
          std::memmove(&keys[i * group_size], &keys[kept[i] * group_size],
                       group_size * sizeof(int32_t));
        }
        std::fill(keys.begin() + candidates, keys.begin() + searched, kExcluded);
      }

      float sum = 0;
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const int32_t index = simd.take_largest(keys.data(), searched);
        chosen[slot] = kept[index / group_size] * group_size + index % group_size;
        sum += weights[slot] = scores[chosen[slot]];
      }
      const float divisor = normalize ? sum + 1e-20f : 1;
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        weights[slot] = weights[slot] / divisor * scale;
      }
    }
  });
}

}  // namespace moe
