// Exact integer products. A "Dot" says how one line of weights meets the activations: in kSteps
// steps, each multiplying a vector of weights by four broadcast bytes of encoded activations.

// A tile of kRows rows and kPanels panels, and where it has got to along the input axis. Its
// weights are either as stored, or a single panel that Dot::expand has been applied to already.
template <class Dot, int kRowCount, int kPanelCount, bool kExpanded, bool kShort>
struct Tile {
  static constexpr bool kHasShortSegments = kShort;  // none longer than Dot::kShortSegment lines
  static constexpr int kRows = kRowCount, kPanels = kPanelCount;
  static constexpr int kWeightLineBytes = kExpanded ? Dot::kSteps * kLineBytes : kLineBytes;
  template <class Vector>
  using Grid = Vector[kRows][kPanels * kPanelVectors];

  const byte* rows[kRows];
  int64_t offset;  // into each row
  const byte* line;
  int64_t panel_bytes;
  uintptr_t upcoming;  // weights to prefetch, moving by `pace` bytes per line
  int64_t pace;

  // Calls add(sum, weights, activations) for each sum and every step of one line.
  template <class Vector, class AddProducts>
  MOE_INLINE void add_line(Grid<Vector>& sums, AddProducts add) {
    MOE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      MOE_UNROLL for (int step = 0; step < Dot::kSteps; ++step) {
        Shorts weights[kPanelVectors];
        MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          weights[v] = kExpanded ? load<Shorts>(line + step * kLineBytes + v * sizeof(Shorts))
                                 : Dot::expand(line + panel * panel_bytes, step, v);
          keep_in_register(weights[v]);
        }
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Shorts codes = Shorts(splat(load<int32_t>(rows[row] + offset + 4 * step)));
          MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            add(sums[row][panel * kPanelVectors + v], weights[v], codes);
          }
        }
      }
    }
    offset += Dot::kEncodedLineBytes;
    line += kWeightLineBytes;
    if (kPanels == 1) prefetch(upcoming += pace);
  }
};

// Widens both sides to int16. A step takes codes 0 and 2, or 1 and 3, of a column's four.
template <int kBits>
struct WideningDot {
  static constexpr int kSteps = 16 / kBits;
  static constexpr int kEncodedLineBytes = 4 * kSteps;
  static constexpr bool kNeedsOffset = false;
  static constexpr int kDirectRows = kTileRows < 4 ? kTileRows : 4;
  static constexpr int kExpandedRows = kTileRows;
  static constexpr int kShortSegment = 0;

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

  struct AddProducts {
    MOE_INLINE void operator()(Ints& sum, Shorts a, Shorts b) const {
      add_pair_products(sum, a, b);
    }
  };

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    const int64_t end = tile.offset + lines * kEncodedLineBytes;
    do {
      tile.template add_line<Ints>(sums, AddProducts{});
    } while (tile.offset != end);
  }
};

// The weights of one tile, and what it should prefetch meanwhile.
struct TileWeights {
  const byte* codes;
  const float* scales;
  uintptr_t upcoming;
  int64_t pace;
  int64_t panel_step = 0;  // from one of the tile's panels to the next
};

template <class Dot, int kRows, int kPanels, bool kExpanded, bool kShort>
__attribute__((noinline)) void sum_segments(const IntegerPanels& shape, const TileWeights& weights,
                                            const byte* const* rows, float* out,
                                            int64_t out_stride) {
  constexpr int kVectors = kPanels * kPanelVectors;
  Tile<Dot, kRows, kPanels, kExpanded, kShort> tile;
  MOE_UNROLL for (int row = 0; row < kRows; ++row) tile.rows[row] = rows[row];
  tile.offset = shape.segment_count * sizeof(SegmentHeader);
  tile.panel_bytes = weights.panel_step * shape.lines * kLineBytes;
  tile.upcoming = weights.upcoming;
  tile.pace = weights.pace;
  Floats totals[kRows][kVectors];
  MOE_UNROLL for (auto& row : totals) {
    MOE_UNROLL for (Floats& total : row) total = Floats{};  // `= {}` would become a slow memset
  }
  for (int64_t index = 0; index < shape.segment_count; ++index) {
    const Segment& segment = shape.segments[index];
    tile.line = weights.codes + segment.first_line * tile.kWeightLineBytes;
    Ints sums[kRows][kVectors] = {};
    Dot::accumulate(tile, segment.lines, sums);
    asm("" : "+m"(totals));  // keeps them in memory: the loop above needs every register
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      const auto* header = reinterpret_cast<const SegmentHeader*>(tile.rows[row]) + index;
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t panel = v / kPanelVectors * weights.panel_step;
        const int64_t group = panel * shape.groups + segment.weight_group;
        const auto scales =
            load<Floats>(weights.scales + group * kPanel + v % kPanelVectors * kLanes);
        const Ints exact = sums[row][v] - (Dot::kNeedsOffset ? header->offset : 0);
        totals[row][v] = multiply_add(__builtin_convertvector(exact, Floats) * header->scale,
                                      scales, totals[row][v]);
      }
    }
  }
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t panel = v / kPanelVectors * weights.panel_step;
      store(out + row * out_stride + panel * kPanel + v % kPanelVectors * kLanes, totals[row][v]);
    }
  }
}

template <class Dot, int kRows, int kPanels, bool kExpanded>
MOE_INLINE void integer_tile(const IntegerPanels& shape, const TileWeights& weights,
                             const byte* const* rows, float* out, int64_t out_stride) {
  constexpr bool kMayBeShort = Dot::kShortSegment > 0;
  (shape.longest_segment <= Dot::kShortSegment
       ? sum_segments<Dot, kRows, kPanels, kExpanded, kMayBeShort>
       : sum_segments<Dot, kRows, kPanels, kExpanded, false>)(shape, weights, rows, out,
                                                              out_stride);
}

// Memory is the limit. A few long streams side by side keep more of it in flight than one does,
// with or without prefetch instructions. Returns how many panels it did.
template <class Dot, int kRows>
int64_t stream_panels(const IntegerPanels& panels, const byte* const* rows, Rows out) {
  constexpr int kStreams = std::max(8 / kPanelVectors / kRows, 1);
  const int64_t length = panels.count / kStreams;
  for (int64_t panel = 0; panel < length; ++panel) {
    const byte* codes = panels.codes + panel * panels.lines * kLineBytes;
    const float* scales = panels.scales + panel * panels.groups * kPanel;
    integer_tile<Dot, kRows, kStreams, false>(panels, {codes, scales, uintptr_t(codes), 0, length},
                                              rows, out.data + panel * kPanel, out.stride);
  }
  return length * kStreams;
}

template <class Dot>
void expand_panel(const byte* codes, int64_t lines, byte* expanded) {
  for (const byte* line = codes; line != codes + lines * kLineBytes; line += kLineBytes) {
    MOE_UNROLL for (int step = 0; step < Dot::kSteps; ++step) {
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v, expanded += sizeof(Shorts)) {
        store(expanded, Dot::expand(line, step, v));
      }
    }
  }
}

// Arithmetic is the limit. Between them a panel's tiles prefetch the next panel.
template <class Dot, int kMaxRows, bool kExpanded>
void tile_panels(const IntegerPanels& panels, int64_t first_panel, const byte* const* rows,
                 Rows out) {
  const int64_t panel_bytes = panels.lines * kLineBytes, panel_scales = panels.groups * kPanel;
  const Scratch<byte> expanded(kExpanded ? Dot::kSteps * panel_bytes : 0);
  for (int64_t panel = first_panel; panel < panels.count; ++panel) {
    const byte* codes = panels.codes + panel * panel_bytes;
    TileWeights weights{codes, panels.scales + panel * panel_scales, uintptr_t(codes) + panel_bytes,
                        ceil_div(kLineBytes, ceil_div(out.count, kMaxRows))};
    prefetch_bytes(uintptr_t(weights.scales + panel_scales), panel_scales * sizeof(float));
    if (kExpanded) {
      expand_panel<Dot>(codes, panels.lines, expanded.get());
      weights.codes = expanded.get();
    }
    for_tiles<kMaxRows>(out.count, [&](int64_t first, auto height) {
      integer_tile<Dot, height, 1, kExpanded>(panels, weights, rows + first,
                                              out[first] + panel * kPanel, out.stride);
      weights.upcoming += weights.pace * panels.lines;
    });
  }
}

template <class Dot>
void multiply_integers(const IntegerPanels& panels, const byte* const* rows, Rows out) {
  constexpr int64_t kRowsWorthExpanding = 17;
  if (out.count >= kRowsWorthExpanding) {
    return tile_panels<Dot, Dot::kExpandedRows, true>(panels, 0, rows, out);
  }
  const int64_t done = out.count == 1   ? stream_panels<Dot, 1>(panels, rows, out)
                       : out.count == 2 ? stream_panels<Dot, 2>(panels, rows, out)
                                        : 0;
  if (done < panels.count) tile_panels<Dot, Dot::kDirectRows, false>(panels, done, rows, out);
}

template <class Int8Dot, class Int4Dot>
constexpr ProductKernels product_kernels() {
  return {{Int8Dot::kEncodedLineBytes, Int8Dot::encode, multiply_integers<Int8Dot>},
          {Int4Dot::kEncodedLineBytes, Int4Dot::encode, multiply_integers<Int4Dot>},
          multiply_floats};
}
