// Loops that do nothing but arithmetic, to find the most that a kernel could reach.
#pragma once

#include "rows.h"

namespace moe {

// Each runs its loop `steps` times, and returns how many multiplications and additions that was.
struct ProbeKernels {
  int64_t (*spin_floats)(int64_t steps);  // in bfloat16, if the set has instructions for it
  int64_t (*spin_int8)(int64_t steps);
};

}  // namespace moe
