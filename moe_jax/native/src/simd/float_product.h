// Products in float32. Each sum takes its terms in order, so its bits do not depend on how rows and
// columns are cut up.

// Adds kPanels of a block to kRows of `out`, which the first block overwrites. It may prefetch
// the next inputs.
template <class Format, bool kPrefetches, int kRows, int kPanels>
MOE_INLINE void float_tile(const byte* const* rows, const FloatBlock& block, const FloatLines lines,
                           const PanelChoice<kPanels> panels, float* out, int64_t stride) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const bool is_scaled = block.weights.scales, resumes = block.begin > 0 || block.weights.adds;
  const byte *x[kRows], *weights[kPanels];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) x[row] = rows[row];
  MOE_UNROLL for (int i = 0; i < kPanels; ++i) {
    weights[i] = lines.data + panels[i] * lines.panel_bytes;
    if (is_scaled) prefetch(uintptr_t(block.scales(panels[i])));
  }
  Floats sums[kRows][kVectors] = {};
  if (resumes && !is_scaled) {
    MOE_FOR_GRID(kRows, kVectors) {
      sums[row][v] = load<Floats>(out + row * stride + panels.column(v));
    }
  }

  const int64_t end = block.end * Float32::kBytes;
  const int64_t ahead = is_scaled ? 0 : (block.end - block.begin) * lines.input_bytes;
  int64_t offset = 0;
  MOE_UNROLL_TWICE for (int64_t next = block.begin * Float32::kBytes; next < end;
                        next += Float32::kBytes) {
    int64_t at = next;
    asm("" : "+r"(at));  // or GCC steps a pointer for each row
    Floats w[kVectors];
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int panel = v / kPanelVectors, lane = v % kPanelVectors * kLanes;
      const byte* from = weights[panel] + offset + lane * Format::kBytes;
      if (kPrefetches && v * kLanes * Format::kBytes % kCacheLine == 0) {
        prefetch(uintptr_t(from) + ahead);
      }
      w[v] = Format::read(from);
    }
    MOE_FOR_GRID(kRows, kVectors) {
      sums[row][v] = multiply_add(splat(load<float>(x[row] + at)), w[v], sums[row][v]);
    }
    offset += lines.input_bytes;
  }

  // Without this GCC keeps some sums in memory inside the loop, for the uses below.
  MOE_FOR_GRID(kRows, kVectors) keep_in_register(sums[row][v]);
  if (!is_scaled) {
    MOE_FOR_GRID(kRows, kVectors) store(out + row * stride + panels.column(v), sums[row][v]);
    return;
  }
  Floats unscaled[kRows][kVectors];
  MOE_FOR_GRID(kRows, kVectors) unscaled[row][v] = sums[row][v];
  asm("" : "+m"(unscaled));
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int i = v / kPanelVectors;
    if (i > 0 && panels[i] == panels[i - 1]) return;
    const Floats scale = block.scale(panels[i], v % kPanelVectors);
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      float* total = out + row * stride + panels.column(v);
      store(total, multiply_add(unscaled[row][v], scale, resumes ? load<Floats>(total) : Floats{}));
    }
  }
}

// Lower tiles are wider, to have enough sums under way and enough streams of memory.
constexpr int float_tile_panels(int64_t rows) {
  return std::clamp<int64_t>(kRegisters / 2 / kPanelVectors / rows, kTilePanels, 4);
}

// Multiplies panels [begin, end) of a block.
template <class Format, bool kPrefetches>
__attribute__((noinline)) void float_tiles(const byte* const* rows, const FloatBlock& shared,
                                           const FloatLines lines, int64_t begin, int64_t end,
                                           const Rows out) {
  const FloatBlock block = shared;  // A copy is known not to change as sums are stored.
  for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) __attribute__((always_inline)) {
    constexpr int kPanels = float_tile_panels(height);
    for (int64_t i = begin; i < end; i += kPanels) {
      float_tile<Format, kPrefetches, height, kPanels>(
          rows + first, block, lines, {i, 1, end}, out[first] + block.panel * kPanel, out.stride);
    }
  });
}

// Few rows: multiply the weights where they lie.
template <class Format>
void stream_floats(const FloatPanels& weights, const byte* const* rows, Rows out) {
  const int64_t panels = ceil_div(weights.columns, kPanel);
  // Narrow rows are swept more at a time, or the prefetches would come too late.
  const int64_t sweep = std::clamp<int64_t>(4096 / (panels * weights.panel_bytes), 8, 64);
  const BlockShape shape = weights.scales
                               ? BlockShape{float_tile_panels(out.count), FloatBlock::kMostInputs}
                               : BlockShape{panels, sweep};
  const LineSource source(weights, shape, /*expanded_inputs=*/0);
  for_blocks(weights, shape, [&](const FloatBlock& block) {
    float_tiles<Format, true>(rows, block, source.stored(block), 0, block.panels, out);
  });
}

// Row-major weights have to be read in long runs.
MOE_INLINE BlockShape shape_for_many_rows(const FloatPanels& weights) {
  return {weights.scales ? kTilePanels : 8, FloatBlock::kMostInputs};
}

// Many rows: expand each block once, into panels that stay in cache.
template <class Format>
void expand_floats(const FloatPanels& weights, const byte* const* rows, Rows out) {
  const BlockShape shape = shape_for_many_rows(weights);
  const bool is_expanded = weights.dtype == DType::kFloat32 && weights.input_bytes == kLineBytes &&
                           weights.columns % kPanel == 0;
  const LineSource source(weights, shape, is_expanded ? 0 : shape.inputs);
  for_blocks(weights, shape, [&](const FloatBlock& block) {
    const FloatLines lines = is_expanded ? source.stored(block) : source.expanded<Format, 1>(block);
    for (int64_t i = 0; i < block.panels; i += kTilePanels) {
      float_tiles<Float32, false>(rows, block, lines, i, std::min(i + kTilePanels, block.panels),
                                  out);
    }
  });
}

void multiply_floats(const FloatPanels& weights, const byte* const* rows, Rows out) {
  FloatPanels streamed = weights, rest = weights;
  // Only expanding can stop inside a row-major panel.
  if (!weights.scales) streamed.columns -= weights.columns % kPanel;
  if (out.count >= kManyRows) streamed.columns = 0;
  rest.columns -= streamed.columns;
  with_format(weights.scales ? DType::kFloat16 : weights.dtype, [&](auto format) {
    using Format = decltype(format);
    if (streamed.columns > 0) stream_floats<Format>(streamed, rows, out);
    if (rest.columns == 0) return;
    rest.data += streamed.columns * Format::kBytes;
    expand_floats<Format>(rest, rows, {out.data + streamed.columns, out.count, out.stride});
  });
}
