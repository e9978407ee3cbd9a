// Rows of bfloat16 times bfloat16 or fp8 weights.

// Adds the sums of a block of fp8 to those of earlier blocks.
MOE_INLINE void add_scaled_block(const FloatBlock& block, Rows sums, Rows out) {
  for (int64_t i = 0; i < block.panels; ++i) {
    const Floats scale = block.scale(i, 0);
    const int64_t column = (block.panel + i) * kPanel;
    for (int64_t row = 0; row < out.count; ++row) {
      const Floats total = block.begin > 0 ? load<Floats>(out[row] + column) : Floats{};
      store(out[row] + column, multiply_add(load<Floats>(sums[row] + column), scale, total));
    }
  }
}

// It has all the inputs, so it reads the rows where they lie and writes the result itself.
struct WholeBlock : PairBlock {
  const byte* const* pointers;

  MOE_INLINE const byte* row_at(int64_t row) const { return pointers[row]; }
  MOE_INLINE Floats start(int64_t, int64_t) const { return Floats{}; }
  MOE_INLINE void finish(int64_t row, int64_t panel, Floats sum) const {
    store(sums_at(row, panel), adds ? sum + PairBlock::start(row, panel) : sum);
  }
};

// With as few inputs as attention has, copies of the rows and sums would take a tenth of the time.
template <class Tiles>
void multiply_short_bfloats(const FloatPanels& weights, const byte* const* rows, Rows out) {
  const BlockShape shape = shape_for_many_rows(weights);
  const LineSource source(weights, shape, shape.inputs / 2);
  for_blocks(weights, shape, [&](const FloatBlock& block) {
    const FloatLines lines = source.expanded<BFloat16, 2>(block);
    const PairBlock plain{{},
                          {lines.data, lines.panel_bytes},
                          out.count,
                          block.panels,
                          round_up(block.end, kPairRun),
                          out.data + block.panel * kPanel,
                          out.stride,
                          kPanel,
                          weights.adds};
    Tiles(out.count).multiply(WholeBlock{plain, rows}, /*step=*/[] {});
  });
}

template <class Tiles>
void multiply_bfloats(const FloatPanels& weights, const byte* const* rows, Rows out) {
  if constexpr (Tiles::kFlexible) {
    if (!weights.scales && out.count >= kManyRows && weights.inputs > 0 &&
        weights.inputs <= std::min<int64_t>(weights.group, FloatBlock::kMostInputs)) {
      return multiply_short_bfloats<Tiles>(weights, rows, out);
    }
  }
  const int64_t count = Tiles::padded(out.count), panels = ceil_div(weights.columns, kPanel);
  const int64_t bytes = round_up(weights.inputs, kPairRun) * BFloat16::kBytes;
  const Scratch<byte> row_memory(count * (bytes | kCacheLine));
  const Strided<byte> gathered{row_memory.get(), bytes | kCacheLine};
  for (int64_t row = 0; row < count; ++row) {
    std::memcpy(gathered[row], rows[std::min(row, out.count - 1)], bytes);
  }
  const Scratch<float> sum_memory(count * (panels | 1) * kPanel);
  const Rows sums{sum_memory.get(), count, (panels | 1) * kPanel};

  const bool is_sweep = !weights.scales && out.count < kManyRows;
  const BlockShape shape = is_sweep ? BlockShape{panels, kPairRun} : shape_for_many_rows(weights);
  const LineSource source(weights, shape, shape.inputs / 2);
  const Tiles tiles(out.count);
  for_blocks(weights, shape, [&](const FloatBlock& block) {
    const FloatLines lines =
        weights.scales ? source.expanded<Float16, 2>(block) : source.expanded<BFloat16, 2>(block);
    const int64_t depth = round_up(block.end - block.begin, kPairRun);
    tiles.multiply({{gathered[0] + block.begin * BFloat16::kBytes, gathered.stride},
                    {lines.data, lines.panel_bytes},
                    out.count,
                    block.panels,
                    depth,
                    sums.data + block.panel * kPanel,
                    sums.stride,
                    kPanel,
                    /*adds=*/!weights.scales && block.begin > 0},
                   /*step=*/[] {});
    if (weights.scales) add_scaled_block(block, sums, out);
  });
  for (int64_t row = 0; !weights.scales && row < out.count; ++row) {
    if (!weights.adds) std::fill_n(out[row], panels * kPanel, -0.0f);
    add_scaled(sums[row], 1, panels * kPanel, out[row]);
  }
}
