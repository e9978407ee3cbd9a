// One block product of bfloat16 values into float32, on which products and attention are built. An
// instruction set supplies it as a class like VectorPairTiles. Its sums take their terms in an
// order that depends only on the terms' places, kPairRun at a time.

// sums = rows x panels, or with `adds`, sums += that.
struct PairBlock {
  Strided<const byte> rows;    // `depth` values each
  Strided<const byte> panels;  // [depth / 2][kPanel][2] each
  int64_t row_count, panel_count, depth;
  float* sums;
  int64_t row_stride, panel_stride;  // of the sums
  bool adds;

  MOE_INLINE float* sums_at(int64_t row, int64_t panel) const {
    return sums + row * row_stride + panel * panel_stride;
  }

  // A block that derives from this one may replace the rest, for tiles that are kFlexible.
  static constexpr int64_t kPairBytes = 4;  // from one pair of a row to the next
  MOE_INLINE const byte* row_at(int64_t row) const { return rows[row]; }
  MOE_INLINE Floats start(int64_t row, int64_t panel) const {
    return adds ? load<Floats>(sums_at(row, panel)) : Floats{};
  }
  MOE_INLINE void finish(int64_t row, int64_t panel, Floats sum) const {
    store(sums_at(row, panel), sum);
  }
};

struct VectorPairTiles {
  static_assert(kLanes == kPanel);
  // They take any even depth, and blocks that derive from PairBlock.
  static constexpr bool kFlexible = true;

  // For blocks of `rows` rows, which must have room for padded(rows).
  MOE_INLINE explicit VectorPairTiles(int64_t) {}
  static constexpr int64_t padded(int64_t rows) { return rows; }

  // About how many times `multiply` calls its `step`.
  static int64_t steps(int64_t rows, int64_t panels, int64_t depth) {
    const int64_t tiles = panels / 4 * ceil_div(rows, kTileRows) +
                          panels % 4 / 2 * ceil_div(rows, kTwoPanelRows) +
                          panels % 2 * ceil_div(rows, 2 * kTileRows);
    return tiles * ceil_div(depth, kPairRun);
  }

  template <class Block = PairBlock, class Step>
  MOE_INLINE void multiply(const Block& block, Step step) const {
    int64_t panel = 0;
    for (; panel + 4 <= block.panel_count; panel += 4) sweep<kTileRows, 4>(block, panel, step);
    for (; panel + 2 <= block.panel_count; panel += 2) sweep<kTwoPanelRows, 2>(block, panel, step);
    if (panel < block.panel_count) sweep<2 * kTileRows, 1>(block, panel, step);
  }

 private:
  // Twelve sums only just cover the instruction's latency.
  static constexpr int kTwoPanelRows = 8;

  template <int kMostRows, int kPanels, class Block, class Step>
  __attribute__((noinline)) static void sweep(const Block block, int64_t panel, Step step) {
    for_tiles<kMostRows>(
        block.row_count, [&](int64_t first, auto height) __attribute__((always_inline)) {
          constexpr int kRows = decltype(height)::value;
          Floats sums[kRows][kPanels];
          const byte* rows[kRows];
          MOE_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = block.row_at(first + row);
          MOE_FOR_GRID(kRows, kPanels) sums[row][v] = block.start(first + row, panel + v);
          for (int64_t pair = 0; pair < block.depth / 2;) {
            step();
            const int64_t stop = std::min(pair + kPairRun / 2, block.depth / 2);
            do {
              Words lines[kPanels];
              MOE_UNROLL for (int v = 0; v < kPanels; ++v) {
                lines[v] = load<Words>(block.panels[panel + v] + pair * kLineBytes);
              }
              MOE_FOR_GRID(kRows, kPanels) {
                const Ints x = splat(load<int32_t>(rows[row] + pair * Block::kPairBytes));
                add_bfloat16_products(sums[row][v], Words(x), lines[v]);
              }
            } while (++pair < stop);
          }
          MOE_FOR_GRID(kRows, kPanels) block.finish(first + row, panel + v, sums[row][v]);
        });
  }
};
