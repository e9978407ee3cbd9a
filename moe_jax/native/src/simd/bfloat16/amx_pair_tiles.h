// The block product of pair_tiles.h on AMX, which rounds in its own way. So even one row runs here.

class AmxPairTiles {
 public:
  static constexpr bool kFlexible = false;

  MOE_INLINE explicit AmxPairTiles(int64_t rows) : scope_(shapes(rows)) {}
  MOE_INLINE ~AmxPairTiles() {}  // GCC would not give an implicit one this file's target.
  static constexpr int64_t padded(int64_t rows) {
    return rows < kAmxRows ? rows : round_up(rows, kAmxRows);
  }

  static int64_t steps(int64_t rows, int64_t panels, int64_t depth) {
    return ceil_div(rows, 2 * kAmxRows) * ceil_div(panels, 2) * (depth / kPairRun);
  }

  template <class Step>
  MOE_INLINE void multiply(const PairBlock& block, Step step) const {
    for (int64_t panel = 0; panel < block.panel_count; panel += 2) {
      for (int64_t row = 0; row < block.row_count; row += 2 * kAmxRows) {
        multiply_square(block, row, panel, step);
      }
    }
  }

 private:
  // Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 panels.
  static AmxShapes shapes(int64_t rows) {
    AmxShapes shapes;
    std::fill_n(shapes.rows, 6, std::min<int64_t>(rows, kAmxRows));
    return shapes;
  }

  template <class Step>
  MOE_INLINE static void multiply_square(const PairBlock& block, int64_t row, int64_t panel,
                                         Step& step) {
    const bool is_high = row + kAmxRows < block.row_count, is_wide = panel + 1 < block.panel_count;
    const auto for_sums = [&](auto body) __attribute__((always_inline)) {
      body(Constant<0>{}, block.sums_at(row, panel));
      if (is_wide) body(Constant<1>{}, block.sums_at(row, panel + 1));
      if (is_high) body(Constant<2>{}, block.sums_at(row + kAmxRows, panel));
      if (is_high && is_wide) body(Constant<3>{}, block.sums_at(row + kAmxRows, panel + 1));
    };
    const int64_t stride = block.row_stride * sizeof(float);
    for_sums([&](auto tile, float* sums) {
      block.adds ? load_tile<tile>(sums, stride) : zero_tile<tile>();
    });
    for (int64_t run = 0; run < block.depth / kPairRun; ++run) {
      load_tile<4>(block.rows[row] + run * kAmxRowBytes, block.rows.stride);
      load_tile<6>(block.panels[panel] + run * kAmxTileBytes, kLineBytes);
      add_bfloat16_tile_product<0, 4, 6>();
      if (is_wide) {
        load_tile<7>(block.panels[panel + 1] + run * kAmxTileBytes, kLineBytes);
        add_bfloat16_tile_product<1, 4, 7>();
      }
      if (is_high) {
        load_tile<5>(block.rows[row + kAmxRows] + run * kAmxRowBytes, block.rows.stride);
        add_bfloat16_tile_product<2, 5, 6>();
        if (is_wide) add_bfloat16_tile_product<3, 5, 7>();
      }
      step();
    }
    for_sums([&](auto tile, float* sums) { store_tile<tile>(sums, stride); });
  }

  AmxScope scope_;
};
