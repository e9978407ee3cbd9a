// Float products, accumulated in float32.

// out[kRows][panels] += rows[kRows][depth] x panels[depth], where a panel starts `panel_bytes`
// after its neighbour and has a line every `line_bytes`. It may prefetch the next `depth` lines.
template <int kRows, class Format, bool kPrefetches>
MOE_INLINE void product_tile(const byte* const* rows, int64_t first_input, int64_t depth,
                             const byte* weights, int64_t panel_bytes, int64_t line_bytes,
                             const PanelChoice<kTilePanels> panels, float* out, int64_t stride) {
  constexpr int kVectors = kTilePanels * kPanelVectors;
  const float* x[kRows];
  const byte* lines[kTilePanels];
  Floats sums[kRows][kVectors];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    x[row] = reinterpret_cast<const float*>(rows[row]) + first_input;
  }
  MOE_UNROLL for (int i = 0; i < kTilePanels; ++i) lines[i] = weights + panels[i] * panel_bytes;
  MOE_FOR_GRID(kRows, kVectors) sums[row][v] = load<Floats>(out + row * stride + panels.column(v));
  MOE_UNROLL_TWICE for (int64_t k = 0, offset = 0; k < depth; ++k, offset += line_bytes) {
    Floats w[kVectors];
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t within = v % kPanelVectors * kLanes * Format::kBytes;
      const byte* from = lines[v / kPanelVectors] + offset + within;
      if (kPrefetches && v * kLanes * Format::kBytes % kCacheLine == 0) {
        prefetch(uintptr_t(from) + depth * line_bytes);
      }
      w[v] = Format::read(from);
    }
    MOE_FOR_GRID(kRows, kVectors) sums[row][v] = multiply_add(splat(x[row][k]), w[v], sums[row][v]);
  }
  MOE_FOR_GRID(kRows, kVectors) store(out + row * stride + panels.column(v), sums[row][v]);
}

// Writes one row of float32 panels, [columns / kPanel][depth][kPanel].
template <class Format>
MOE_INLINE void spread_row(const byte* row, int64_t columns, int64_t depth, float* panels) {
  int64_t column = 0;
  for (; column + kPanel <= columns; column += kPanel) {
    MOE_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      store(panels + column * depth + lane, Format::read(row + (column + lane) * Format::kBytes));
    }
  }
  if (column < columns) {
    MOE_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      const int64_t i = std::min(column + lane, columns);
      store(panels + column * depth + lane,
            read_some<Format>(row + i * Format::kBytes, columns - i));
    }
  }
}

// Few rows: memory is the limit, so sweep a few rows of weights at a time where they lie.
template <class Format>
void stream_floats(const byte* const* rows, const FloatMatrix& weights, int64_t columns, Rows out) {
  const int64_t stride = weights.stride * Format::kBytes, panels = columns / kPanel;
  // Narrow rows are swept more at a time, or the prefetches would come too late.
  const int64_t sweep = std::clamp<int64_t>(4096 / (columns * Format::kBytes), 8, 64);
  for (int64_t k = 0; k < weights.rows; k += sweep) {
    const int64_t depth = std::min(sweep, weights.rows - k);
    for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) {
      for (int64_t panel = 0; panel < panels; panel += kTilePanels) {
        product_tile<height, Format, true>(rows + first, k, depth, weights.data + k * stride,
                                           kPanel * Format::kBytes, stride, {panel, 1, panels},
                                           out[first], out.stride);
      }
    });
  }
}

// Many rows: convert a block of weights once, into panels that stay in cache.
template <class Format>
void block_floats(const byte* const* rows, const FloatMatrix& weights, int64_t begin, Rows out) {
  constexpr int64_t kDepth = 256, kWidth = 128, kRowsAhead = 8;
  const int64_t stride = weights.stride * Format::kBytes;
  const Scratch<float> panels(kDepth * kWidth);
  for (int64_t column = begin; column < weights.columns; column += kWidth) {
    const int64_t width = std::min(kWidth, weights.columns - column);
    for (int64_t k = 0; k < weights.rows; k += kDepth) {
      const int64_t depth = std::min(kDepth, weights.rows - k);
      for (int64_t i = 0; i < depth; ++i) {
        const byte* row = weights.data + (k + i) * stride + column * Format::kBytes;
        prefetch_bytes(uintptr_t(row) + kRowsAhead * stride, width * Format::kBytes);
        spread_row<Format>(row, width, depth, panels + i * kPanel);
      }
      const int64_t count = ceil_div(width, kPanel), line_bytes = kPanel * sizeof(float);
      for (int64_t panel = 0; panel < count; panel += kTilePanels) {
        for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) {
          product_tile<height, Float32, false>(
              rows + first, k, depth, reinterpret_cast<const byte*>(panels.get()),
              depth * line_bytes, line_bytes, {panel, 1, count}, out[first] + column, out.stride);
        });
      }
    }
  }
}

void multiply_floats(const byte* const* rows, const FloatMatrix& weights, Rows out) {
  for (int64_t row = 0; row < out.count; ++row) {
    std::memset(out[row], 0, round_up(weights.columns, kPanel) * sizeof(float));
  }
  const int64_t streamed = out.count < kManyRows ? weights.columns / kPanel * kPanel : 0;
  with_format(weights.dtype, [&](auto format) {
    if (streamed > 0) stream_floats<decltype(format)>(rows, weights, streamed, out);
    if (streamed < weights.columns) block_floats<decltype(format)>(rows, weights, streamed, out);
  });
}
