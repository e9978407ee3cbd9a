// The order in which routed slots reach their experts.
#pragma once

#include <cstdint>
#include <vector>

namespace moe {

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
