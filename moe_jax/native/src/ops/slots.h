// The order in which routed slots reach their experts.
#pragma once

#include <vector>

#include "../array.h"

namespace moe {

// Each expert's number of rows, cut so that there are `rows` at most.
inline std::vector<int64_t> fitted_sizes(const Array& sizes, int64_t experts, int64_t rows) {
  const int32_t* requested = sizes.as<int32_t>(experts);
  std::vector<int64_t> fitted(requested, requested + experts);
  for (int64_t& size : fitted) rows -= size = std::clamp<int64_t>(size, 0, rows);
  return fitted;
}

struct SortedSlots {
  std::vector<int64_t> group_sizes;
  std::vector<int64_t> slots;  // by expert, then by slot; ids out of range are left out
};

inline SortedSlots sort_slots(const int32_t* operand, int64_t count, int64_t experts) {
  // Both passes must see the same ids, and an operand may be a NumPy array that is being reused.
  const std::vector<int32_t> ids(operand, operand + count);
  const auto is_routed = [&](int64_t slot) { return ids[slot] >= 0 && ids[slot] < experts; };
  SortedSlots sorted{std::vector<int64_t>(experts), {}};
  for (int64_t slot = 0; slot < count; ++slot) {
    if (is_routed(slot)) ++sorted.group_sizes[ids[slot]];
  }
  std::vector<int64_t> next(experts + 1);
  for (int64_t e = 0; e < experts; ++e) next[e + 1] = next[e] + sorted.group_sizes[e];
  sorted.slots.resize(next[experts]);
  for (int64_t slot = 0; slot < count; ++slot) {
    if (is_routed(slot)) sorted.slots[next[ids[slot]]++] = slot;
  }
  return sorted;
}

}  // namespace moe
