// The inner loops of routing.
#pragma once

#include "rows.h"

namespace moe {

struct RoutingKernels {
  void (*sigmoid)(float* x, int64_t count);
  // Integers that order as x + bias does, with NaN as -inf. All are above INT32_MIN.
  void (*rank_keys)(const float* x, const float* bias, int64_t count, int32_t* keys);
  // The sum of the one or two largest values that `keys` stand for.
  float (*sum_largest)(const int32_t* keys, int64_t count, int64_t terms);
  // The first largest key's index; that key becomes INT32_MIN. `count` is whole panels.
  int64_t (*take_largest)(int32_t* keys, int64_t count);
};

}  // namespace moe
