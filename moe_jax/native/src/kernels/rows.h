// What all the inner loops share.
#pragma once

#include <limits>

#include "../array.h"

namespace moe {

// Products work on panels of this many output columns.
constexpr int64_t kPanel = 16;
// Packed weights lie in lines, each of which holds four bytes of every column of a panel.
constexpr int64_t kLineBytes = 4 * kPanel;
// From this many rows on, arithmetic is the limit rather than memory.
constexpr int64_t kManyRows = 8;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Float32 rows a fixed distance apart, each with room for a whole number of panels.
struct Rows {
  float* data;
  int64_t count, stride;
  float* operator[](int64_t row) const { return data + row * stride; }
};

}  // namespace moe
