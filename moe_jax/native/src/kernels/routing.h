// The inner loops of routing.
#pragma once

#include "rows.h"

namespace moe {

enum class Scoring { kReadyMade, kSigmoid, kSoftmax };

// An expert's id shares 64 bits with its score.
constexpr int kExpertIdBits = 29;

// Group-limited top-k routing of one batch.
struct Router {
  Array logits;       // [tokens][experts]
  const float* bias;  // [experts]
  int32_t* chosen;    // [tokens][top_k]
  float* weights;     // [tokens][top_k]
  int64_t experts, top_k, groups, top_groups;
  int64_t group_terms;  // how many of a group's best experts count towards it: 1 or 2
  Scoring scoring;
  bool normalize;
  float scale;
};

struct RoutingKernels {
  // Routes tokens `begin` to `end`, most efficiently a whole number of panels' worth.
  void (*route_tokens)(const Router& router, int64_t begin, int64_t end);
  // The first largest key's index; that key becomes INT32_MIN. `count` is whole panels.
  int64_t (*take_largest)(int32_t* keys, int64_t count);
};

}  // namespace moe
