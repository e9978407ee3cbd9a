// Drawing one token.
#pragma once

#include "rows.h"

namespace moe {

constexpr int32_t kNoToken = -1;

struct Draw {
  const float* logits;
  int64_t count;
  float temperature, top_p;
  int64_t top_k;
  uint32_t key[2], position;
};

}  // namespace moe
