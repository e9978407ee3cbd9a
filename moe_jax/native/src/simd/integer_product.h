// Exact integer products. A "Dot" says how one line of weights meets the activations: in kSteps
// steps, each multiplying a vector of weights by four broadcast bytes of encoded activations.

// Where a tile of rows has got to along the input axis.
template <int kRows>
struct Cursor {
  const byte* rows[kRows];
  int64_t offset;  // into each row
  const byte* weights;
  uintptr_t upcoming;  // weights to prefetch, moving by `pace` bytes per line
  int64_t pace;

  MOE_INLINE Shorts activations(int row, int step) const {
    return Shorts(splat(load<int32_t>(rows[row] + offset + 4 * step)));
  }

  template <class Dot, bool kExpanded>
  MOE_INLINE void advance() {
    offset += Dot::kEncodedLineBytes;
    weights += kExpanded ? Dot::kExpandedLineBytes : kLineBytes;
    prefetch(upcoming);
    upcoming += kExpanded ? pace : kLineBytes;
  }
};

template <class Dot, bool kExpanded>
MOE_INLINE void load_weights(const byte* line, int step, Shorts (&weights)[kPanelVectors]) {
  MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    weights[v] = kExpanded ? load<Shorts>(line + (step * kPanelVectors + v) * sizeof(Shorts))
                           : Dot::expand(line, step, v);
  }
}

// Widens both sides to int16. A step takes codes 0 and 2, or 1 and 3, of a column's four.
template <int kBits>
struct WideningDot {
  static constexpr int kSteps = 16 / kBits;
  static constexpr int kEncodedLineBytes = 4 * kSteps;
  static constexpr int kExpandedLineBytes = kSteps * kLineBytes;
  static constexpr int kWeightOffset = 0;
  static constexpr int kDirectRows = kTileRows < 4 ? kTileRows : 4;
  static constexpr int kExpandedRows = kTileRows;

  static int32_t encode(const int8_t* __restrict codes, int64_t lines, byte* __restrict encoded) {
    int16_t* wide = reinterpret_cast<int16_t*>(encoded);
    for (int64_t i = 0; i < lines * 2 * kSteps; i += 4) {
      wide[i] = codes[i];
      wide[i + 1] = codes[i + 2];
      wide[i + 2] = codes[i + 1];
      wide[i + 3] = codes[i + 3];
    }
    return 0;
  }

  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    const auto bytes = load<UnsignedShorts>(line + vector * sizeof(Shorts));
    if (kBits == 8) return Shorts(step ? bytes : bytes << 8) >> 8;
    return Shorts(bytes >> (step % 2 * 8 + step / 2 * 4) & 15) - 8;
  }

  template <int kRows, bool kExpanded>
  MOE_INLINE static void accumulate(Cursor<kRows>& at, int64_t lines,
                                    Ints (&sums)[kRows][kPanelVectors]) {
    const int64_t end = at.offset + lines * kEncodedLineBytes;
    do {
      MOE_UNROLL for (int step = 0; step < kSteps; ++step) {
        Shorts weights[kPanelVectors];
        load_weights<WideningDot, kExpanded>(at.weights, step, weights);
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Shorts codes = at.activations(row, step);
          MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            sums[row][v] = add_pair_products(sums[row][v], weights[v], codes);
          }
        }
      }
      at.template advance<WideningDot, kExpanded>();
    } while (at.offset != end);
  }
};

template <class Dot, int kRows, bool kExpanded>
__attribute__((noinline)) void integer_tile(const IntegerPanel& panel, const byte* weights,
                                            const byte* const* rows, uintptr_t upcoming,
                                            int64_t pace, float* out, int64_t out_stride) {
  Cursor<kRows> at;
  MOE_UNROLL for (int row = 0; row < kRows; ++row) at.rows[row] = rows[row];
  at.offset = panel.segment_count * sizeof(SegmentHeader);
  at.upcoming = upcoming;
  at.pace = pace;
  Floats totals[kRows][kPanelVectors] = {};
  for (int64_t index = 0; index < panel.segment_count; ++index) {
    const Segment& segment = panel.segments[index];
    at.weights = weights + segment.first_line * (kExpanded ? Dot::kExpandedLineBytes : kLineBytes);
    Ints sums[kRows][kPanelVectors] = {};
    Dot::template accumulate<kRows, kExpanded>(at, segment.lines, sums);
    const float* scales = panel.scales + segment.weight_group * kPanel;
    prefetch(uintptr_t(scales + 8 * kPanel));
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      const auto* header = reinterpret_cast<const SegmentHeader*>(at.rows[row]) + index;
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Ints exact = sums[row][v] - splat(header->code_sum) * Dot::kWeightOffset;
        totals[row][v] = multiply_add(__builtin_convertvector(exact, Floats) * header->scale,
                                      load<Floats>(scales + v * kLanes), totals[row][v]);
      }
    }
  }
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      store(out + row * out_stride + v * kLanes, totals[row][v]);
    }
  }
}

template <class Dot>
void multiply_integers(const IntegerPanel& panel, const byte* const* rows, int64_t count,
                       float* out, int64_t out_stride) {
  // With few rows the weights are expanded in registers as they stream past.
  constexpr int64_t kRowsWorthExpanding = 13, kPrefetchBytes = 2048;
  if (count < kRowsWorthExpanding) {
    return for_tiles<Dot::kDirectRows>(count, [&](int64_t first, auto height) {
      integer_tile<Dot, height, false>(panel, panel.codes, rows + first,
                                       uintptr_t(panel.codes) + kPrefetchBytes, kLineBytes,
                                       out + first * out_stride, out_stride);
    });
  }
  const Scratch<byte> expanded(panel.lines * Dot::kExpandedLineBytes);
  byte* next = expanded.get();
  for (const byte *line = panel.codes, *end = line + panel.lines * kLineBytes; line != end;
       line += kLineBytes) {
    MOE_UNROLL for (int step = 0; step < Dot::kSteps; ++step) {
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v, next += sizeof(Shorts)) {
        store(next, Dot::expand(line, step, v));
      }
    }
  }
  // Between them the tiles prefetch the next panel, so arithmetic never waits for memory.
  const int64_t pace = ceil_div(kLineBytes, ceil_div(count, Dot::kExpandedRows));
  uintptr_t upcoming = uintptr_t(panel.codes) + panel.lines * kLineBytes;
  for_tiles<Dot::kExpandedRows>(count, [&](int64_t first, auto height) {
    integer_tile<Dot, height, true>(panel, expanded.get(), rows + first, upcoming, pace,
                                    out + first * out_stride, out_stride);
    upcoming += pace * panel.lines;
  });
}
