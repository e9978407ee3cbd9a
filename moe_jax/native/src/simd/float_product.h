// Float products, accumulated in float32.

// Calls body(first row, height as a constant) over tiles of nearly equal height.
template <int kMaxRows, class Body>
MOE_INLINE void with_height(int64_t first, int64_t height, Body& body) {
  if (height == kMaxRows) return body(first, std::integral_constant<int, kMaxRows>{});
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

// out[kRows][kPanel] += rows[kRows][depth] x panel[depth][kPanel]. With kStreams, the panel is
// part of a matrix in memory, and the `depth` rows below it are prefetched.
template <int kRows, class Format, bool kStreams>
MOE_INLINE void float_tile(const float* const (&rows)[kRows], int64_t depth, const byte* panel,
                           int64_t panel_stride, float* out, int64_t out_stride) {
  Floats sums[kRows][kPanelVectors];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = load<Floats>(out + row * out_stride + v * kLanes);
    }
  }
  MOE_UNROLL_TWICE for (int64_t k = 0; k < depth; ++k) {
    const byte* line = panel + k * panel_stride;
    if (kStreams) prefetch(uintptr_t(line) + depth * panel_stride);
    Floats weights[kPanelVectors];
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      weights[v] = Format::read(line + v * kLanes * Format::kBytes);
    }
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats x = splat(rows[row][k]);
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = multiply_add(x, weights[v], sums[row][v]);
      }
    }
  }
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      store(out + row * out_stride + v * kLanes, sums[row][v]);
    }
  }
}

// out += rows x panels, where `panels` is float32 [columns / kPanel][depth][kPanel].
template <class RowAt>
void multiply_panels(RowAt row_at, int64_t depth, const float* panels, int64_t columns, Rows out) {
  for (int64_t column = 0; column < columns; column += kPanel) {
    const byte* panel = reinterpret_cast<const byte*>(panels + column * depth);
    for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) {
      const float* rows[height];
      for (int row = 0; row < height; ++row) rows[row] = row_at(first + row);
      float_tile<height, Float32, false>(rows, depth, panel, kPanel * sizeof(float),
                                         out[first] + column, out.stride);
    });
  }
}

// Writes one row of the panels that multiply_panels reads.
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

MOE_INLINE void prefetch_bytes(uintptr_t address, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine) prefetch(address + i);
}

// Few rows: memory is the limit, so sweep a few rows of weights at a time where they lie.
template <class Format>
void stream_floats(const byte* const* rows, const FloatMatrix& weights, int64_t columns, Rows out) {
  constexpr int64_t kDepth = 8;
  const int64_t stride = weights.stride * Format::kBytes;
  for (int64_t k = 0; k < weights.rows; k += kDepth) {
    const int64_t depth = std::min(kDepth, weights.rows - k);
    for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) {
      const float* tile[height];
      for (int row = 0; row < height; ++row) {
        tile[row] = reinterpret_cast<const float*>(rows[first + row]) + k;
      }
      for (int64_t column = 0; column < columns; column += kPanel) {
        float_tile<height, Format, true>(tile, depth,
                                         weights.data + k * stride + column * Format::kBytes,
                                         stride, out[first] + column, out.stride);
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
      multiply_panels([=](int64_t row) { return reinterpret_cast<const float*>(rows[row]) + k; },
                      depth, panels.get(), width, {out.data + column, out.count, out.stride});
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
