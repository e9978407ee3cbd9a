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
};

struct VectorPairTiles {
  static_assert(kLanes == kPanel);

  // For blocks of `rows` rows, which must have room for padded(rows).
  MOE_INLINE explicit VectorPairTiles(int64_t) {}
  static constexpr int64_t padded(int64_t rows) { return rows; }

  // How many times `multiply` calls its `step`, at least.
  static int64_t steps(int64_t rows, int64_t panels, int64_t depth) {
    return ceil_div(rows * panels, 4 * kTileRows) * (depth / kPairRun);
  }

  template <class Step>
  MOE_INLINE void multiply(const PairBlock& block, Step step) const {
    int64_t panel = 0;
    for (; panel + 4 <= block.panel_count; panel += 4) sweep<kTileRows, 4>(block, panel, step);
    for (; panel + 2 <= block.panel_count; panel += 2) sweep<kTileRows, 2>(block, panel, step);
    if (panel < block.panel_count) sweep<2 * kTileRows, 1>(block, panel, step);
  }

 private:
  template <int kMostRows, int kPanels, class Step>
  __attribute__((noinline)) static void sweep(const PairBlock block, int64_t panel, Step step) {
    for_tiles<kMostRows>(block.row_count, [&](int64_t first, auto height) {
      constexpr int kRows = decltype(height)::value;
      Floats sums[kRows][kPanels];
      MOE_FOR_GRID(kRows, kPanels) {
        sums[row][v] = block.adds ? load<Floats>(block.sums_at(first + row, panel + v)) : Floats{};
      }
      for (int64_t pair = 0; pair < block.depth / 2; ++pair) {
        if (pair % (kPairRun / 2) == 0) step();
        Words lines[kPanels];
        MOE_UNROLL for (int v = 0; v < kPanels; ++v) {
          lines[v] = load<Words>(block.panels[panel + v] + pair * kLineBytes);
        }
        MOE_FOR_GRID(kRows, kPanels) {
          const Ints x = splat(load<int32_t>(block.rows[first + row] + 4 * pair));
          add_bfloat16_products(sums[row][v], Words(x), lines[v]);
        }
      }
      MOE_FOR_GRID(kRows, kPanels) store(block.sums_at(first + row, panel + v), sums[row][v]);
    });
  }
};
