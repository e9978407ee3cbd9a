// The register tile that the products share, and how rows and panels are cut into tiles.

// Three quarters of the registers hold sums.
constexpr int kTilePanels = std::max(kRegisters * 3 / 4 / (kTileRows * kPanelVectors), 1);

// Unrolled loops over `row` and `v`, so that the sums which they index stay in registers.
#define MOE_FOR_GRID(rows, vectors) \
  MOE_UNROLL for (int row = 0; row < rows; ++row) MOE_UNROLL for (int v = 0; v < vectors; ++v)

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body(first row, height as a constant) over tiles of nearly equal height.
template <int kMaxRows, class Body>
MOE_INLINE void with_height(int64_t first, int64_t height, Body& body) {
  if (height == kMaxRows) return body(first, Constant<kMaxRows>{});
  if constexpr (kMaxRows > 1) with_height<kMaxRows - 1>(first, height, body);
}

template <int kMaxRows, class Body>
MOE_INLINE void for_tiles(int64_t rows, Body body) {
  for (int64_t first = 0; first < rows;) {
    const int64_t left = rows - first;
    const int64_t height = left <= kMaxRows ? left : left < 2 * kMaxRows ? left / 2 : kMaxRows;
    with_height<kMaxRows>(first, height, body);
    first += height;
  }
}

// Which panels a tile has. Those past the last repeat it, so tiles need no edge case.
template <int kPanels>
struct PanelChoice {
  MOE_INLINE PanelChoice(int64_t first, int64_t step, int64_t count) {
    MOE_UNROLL for (int i = 0; i < kPanels; ++i) panels[i] = std::min(first + i * step, count - 1);
  }
  MOE_INLINE int64_t operator[](int index) const { return panels[index]; }
  // Where a tile's vector lies in a row of the result.
  MOE_INLINE int64_t column(int vector) const {
    return panels[vector / kPanelVectors] * kPanel + vector % kPanelVectors * kLanes;
  }

  int64_t panels[kPanels];
};

// One vector of the scales of a panel's group.
MOE_INLINE Floats read_scales(const byte* group, int64_t group_bytes, int vector) {
  return group_bytes == kPanel * Float32::kBytes
             ? Float32::read(group + vector * kLanes * Float32::kBytes)
             : BFloat16::read(group + vector * kLanes * BFloat16::kBytes);
}

MOE_INLINE void prefetch_bytes(uintptr_t address, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine) prefetch(address + i);
}

// For data that is not needed before much else has passed through the first-level cache.
MOE_INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}
