// Exact integer products, written once over the Dots of integer_dots.h.

// How a tile comes by its weights.
enum class Source {
  kStreamed,  // as stored, and read this once: memory is the limit
  kPaired,    // the same, in only two streams
  kStored,    // as stored, and shared by a few tiles
  kExpanded,  // after Dot::expand, and shared by many: [line][step][panel]
};

// How far ahead of its use a streamed line is asked for.
constexpr int64_t kStreamLead = 8 * kCacheLine, kPairedLead = 32 * kCacheLine;

// The weights that a tile prefetches for the pass after its own.
struct Prefetch {
  uintptr_t codes;  // of the first panel; moves by `pace` bytes per line
  int64_t pace, panel_bytes;
};

// A tile of kRows rows and kPanels panels, and where it has got to along the input axis.
template <class Dot, int kRowCount, int kPanelCount, Source kSource, bool kRegular>
struct Tile {
  static constexpr bool kIsRegular = kRegular;
  static constexpr int kRegularLines = kRegularSegment * Dot::kBits / 32;
  static constexpr int kRows = kRowCount, kPanels = kPanelCount;
  static constexpr bool kIsExpanded = kSource == Source::kExpanded;
  // Regular segments are expanded with their scales: see expand_panels.
  static constexpr bool kHasScales = kIsExpanded && kRegular;
  static constexpr int kWeightLineBytes = (kIsExpanded ? Dot::kSteps * kPanels : 1) * kLineBytes;
  template <class Vector>
  using Grid = Vector[kRows][kPanels * kPanelVectors];

  const byte* rows[kRows];
  int64_t offset;  // into each row
  const byte* panels[kPanels];
  int64_t line;  // in bytes, into each panel
  Prefetch ahead;

  MOE_INLINE Shorts weights(int panel, int step, int vector) const {
    if (!kIsExpanded) return Dot::expand(panels[panel] + line, step, vector);
    return load<Shorts>(panels[0] + line + (step * kPanels + panel) * kLineBytes +
                        vector * sizeof(Shorts));
  }

  // Calls add(sum, weights, activations) for each sum and every step of one line. If there is a
  // `start`, it takes the first step.
  template <class Vector, class AddProducts>
  MOE_INLINE void add_line(Grid<Vector>& sums, AddProducts add) {
    add_line<Vector>(sums, add, add);
  }
  template <class Vector, class AddProducts, class Start>
  MOE_INLINE void add_line(Grid<Vector>& sums, AddProducts add, Start start) {
    // A streaming tile may have more panels than there are registers for their weights.
    constexpr int kVectors = std::min(kPanels, kTilePanels) * kPanelVectors;
    MOE_UNROLL for (int first = 0; first < kPanels * kPanelVectors; first += kVectors) {
      MOE_UNROLL for (int step = 0; step < Dot::kSteps; ++step) {
        Shorts w[kVectors];
        MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          w[v] = weights((first + v) / kPanelVectors, step, v % kPanelVectors);
          keep_in_register(w[v]);
        }
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Shorts codes = Shorts(splat(load<int32_t>(rows[row] + offset + 4 * step)));
          MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            Vector& sum = sums[row][first + v];
            step == 0 ? start(sum, w[v], codes) : add(sum, w[v], codes);
          }
        }
      }
    }
    // Expanded weights have enough tiles to share out the panels.
    MOE_UNROLL for (int i = 0; i < (kHasScales ? 0 : kIsExpanded ? 1 : kPanels); ++i) {
      if (kSource == Source::kStreamed || kSource == Source::kPaired) {
        prefetch(uintptr_t(panels[i]) + line +
                 (kSource == Source::kPaired ? kPairedLead : kStreamLead));
      } else {
        prefetch_far(ahead.codes + i * ahead.panel_bytes);
      }
    }
    if (!kHasScales) ahead.codes += ahead.pace;
    offset += Dot::kEncodedLineBytes;
    line += kWeightLineBytes;
  }

  template <class AddProducts>
  MOE_INLINE void add_lines(int64_t lines, Grid<Ints>& sums, AddProducts add) {
    if constexpr (kIsRegular && (kRegisters > 16 || !kIsExpanded)) {
      MOE_UNROLL for (int i = 0; i < kRegularLines; ++i) add_line<Ints>(sums, add);
    } else {
      const int64_t end = offset + (kIsRegular ? kRegularLines : lines) * Dot::kEncodedLineBytes;
      do add_line<Ints>(sums, add);
      while (offset != end);
    }
  }

  MOE_INLINE const SegmentHeader& header(int row, int64_t segment) const {
    return reinterpret_cast<const SegmentHeader*>(rows[row])[segment];
  }

  MOE_INLINE void add_starts(Grid<Ints>& sums, int64_t segment) const {
    MOE_FOR_GRID(kRows, kPanels * kPanelVectors) sums[row][v] += header(row, segment).start;
  }

  // `first_line` is what `line` was at the start of the segment.
  MOE_INLINE void add_remainders(Grid<Ints>& sums, int64_t segment, int64_t first_line) {
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      const byte* end = rows[row] + header(row, segment).remainders_end;
      const byte* next = rows[row] + header(row, segment).remainders_begin;
      for (; next != end; next += sizeof(Remainder)) {
        const auto* remainder = reinterpret_cast<const Remainder*>(next);
        const Shorts codes = Shorts(Words{} + remainder->codes);
        line = first_line + remainder->line * kWeightLineBytes;
        MOE_UNROLL for (int v = 0; v < kPanels * kPanelVectors; ++v) {
          typename Dot::AddProducts{}(sums[row][v],
                                      weights(v / kPanelVectors, 0, v % kPanelVectors), codes);
        }
      }
    }
  }
};

// Some panels over segments [begin, end): few enough weights to stay in cache, even expanded.
template <int kPanels>
struct Pass {
  PanelChoice<kPanels> panels;
  int64_t begin, end;
  int64_t scales_ahead;  // in bytes, from a scale to the one to prefetch
  Prefetch ahead{};
  const byte* expanded = nullptr;  // starts at the first line of segment `begin`
};

MOE_INLINE Floats add_segment(Floats total, Ints sum, float row_scale, Floats scales) {
  return multiply_add(__builtin_convertvector(sum, Floats) * scales, splat(row_scale), total);
}

// A regular segment's sum starts from the bits of kRounder, and so is a float as it stands: that
// plus the sum. A bfloat16 scale times kRounder is exact, so one fused multiply-add takes it off
// again and gives what add_segment's conversion and first product do.
constexpr int32_t kRounderBits = 0x4b400000;
constexpr int64_t kExpandedScaleBytes = 2 * kTilePanels * kLineBytes;

// Adds one row's sums over a part of a long segment to those of its earlier parts, which `unscaled`
// holds. The last part adds them all to the totals.
template <int kPanels>
__attribute__((noinline)) void add_part(const IntegerPanels& weights, const Segment& part,
                                        const PanelChoice<kPanels>& panels,
                                        const SegmentHeader& header, Ints* sums, int32_t* unscaled,
                                        Floats* totals) {
  constexpr int kVectors = kPanels * kPanelVectors;
  for (int v = 0; v < kVectors && part.resumes; ++v) {
    sums[v] = Ints(Words(sums[v]) + load<Words>(unscaled + panels.column(v)));
  }
  for (int v = 0; v < kVectors; ++v) store(unscaled + panels.column(v), sums[v]);
  for (int v = 0; v < kVectors && !part.suspends; ++v) {
    const byte* group =
        weights.panel_scales(panels[v / kPanelVectors]) + part.weight_group * weights.group_bytes;
    const Floats scales = read_scales(group, weights.group_bytes, v % kPanelVectors);
    totals[v] = add_segment(totals[v], sums[v], header.scale, scales);
  }
}

// `unscaled` is laid out like `out`.
template <class Dot, int kRows, int kPanels, Source kSource, bool kRegular>
__attribute__((noinline)) void sum_segments(const IntegerPanels& weights, const Pass<kPanels>& pass,
                                            const byte* const* rows, float* out, int32_t* unscaled,
                                            int64_t stride) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const Segment* segment = weights.segments + pass.begin;
  Tile<Dot, kRows, kPanels, kSource, kRegular> tile;
  const byte* scales[kPanels];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) tile.rows[row] = rows[row];
  MOE_UNROLL for (int i = 0; i < kPanels; ++i) {
    tile.panels[i] = tile.kIsExpanded ? pass.expanded : weights.panel_codes(pass.panels[i]);
    scales[i] = weights.panel_scales(pass.panels[i]);
  }
  tile.offset = segment->offset;
  tile.ahead = pass.ahead;
  const int64_t origin = tile.kIsExpanded ? segment->first_line : 0;

  Floats totals[kRows][kVectors];
  MOE_FOR_GRID(kRows, kVectors) totals[row][v] = Floats{};  // `= {}` would become a slow memset
  // The products need every register, unless there are 32. Then totals change too often to store.
  const auto keep_totals_in_memory = [&]() __attribute__((always_inline)) {
    if (!kRegular || kRegisters <= 16) asm("" : "+m"(totals));
  };
  keep_totals_in_memory();
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    if (pass.begin == 0) break;
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      totals[row][v] = load<Floats>(out + row * stride + pass.panels.column(v));
    }
  }
  constexpr int64_t kHalves = kPanel * BFloat16::kBytes;
  const int64_t group_bytes = weights.group_bytes, scales_ahead = pass.scales_ahead;
  const int64_t lines_ahead = ceil_div(tile.kRegularLines * pass.ahead.pace, kLineBytes);
  tile.line = 0;
  for (int64_t index = pass.begin, end = pass.end; index < end; ++index, ++segment) {
    if (!tile.kHasScales) tile.line = (segment->first_line - origin) * tile.kWeightLineBytes;
    const int64_t first_line = tile.line;
    Ints sums[kRows][kVectors] = {};
    // Sums that are narrow at first leave no registers for the wide ones until they end.
    constexpr bool kStartsLate = kRegular && Dot::kSumsNarrow;
    if (!kStartsLate) tile.add_starts(sums, index);
    Dot::accumulate(tile, segment->lines, sums);
    if (kStartsLate) tile.add_starts(sums, index);
    // Without this GCC keeps a second copy of each sum inside the loop, for the uses below.
    if (!kStartsLate) MOE_FOR_GRID(kRows, kVectors) keep_in_register(sums[row][v]);
    if constexpr (kHasRemainders<Dot>) tile.add_remainders(sums, index, first_line);
    keep_totals_in_memory();
    if (!kRegular && __builtin_expect(segment->resumes || segment->suspends, 0)) {
      Ints stored[kRows][kVectors];
      MOE_FOR_GRID(kRows, kVectors) stored[row][v] = sums[row][v];
      for (int row = 0; row < kRows; ++row) {
        const auto* headers = reinterpret_cast<const SegmentHeader*>(rows[row]);
        add_part(weights, *segment, pass.panels, headers[index], stored[row],
                 unscaled + row * stride, totals[row]);
      }
      continue;
    }
    const int64_t group = segment->weight_group * group_bytes;
    const byte* own_scales =
        tile.panels[0] + first_line + tile.kRegularLines * tile.kWeightLineBytes;
    if (tile.kHasScales) {
      tile.line = own_scales + kExpandedScaleBytes - tile.panels[0];
      for (int64_t i = 0; i < lines_ahead; ++i, tile.ahead.codes += kLineBytes) {
        prefetch_far(tile.ahead.codes);
      }
    } else {
      MOE_UNROLL for (const byte* panel : scales) prefetch(uintptr_t(panel + group) + scales_ahead);
    }
    const auto add_sums = [&](auto is_fused) __attribute__((always_inline)) {
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats scale, unrounder;
        if (tile.kHasScales) {
          scale = load<Floats>(own_scales + 2 * v * sizeof(Floats));
          unrounder = load<Floats>(own_scales + (2 * v + 1) * sizeof(Floats));
        } else {
          scale = read_scales(scales[v / kPanelVectors] + group, is_fused ? kHalves : group_bytes,
                              v % kPanelVectors);
          unrounder = scale * -kRounder;
        }
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints sum = sums[row][v];
          const Floats scaled = is_fused   ? multiply_add(Floats(sum), scale, unrounder)
                                : kRegular ? (Floats(sum) - kRounder) * scale
                                           : __builtin_convertvector(sum, Floats) * scale;
          const Floats row_scale = splat(tile.header(row, index).scale);
          totals[row][v] = multiply_add(scaled, row_scale, totals[row][v]);
        }
      }
    };
    if (kRegular && kFusesMultiplyAdd && group_bytes == kHalves) {
      add_sums(std::true_type{});
    } else {
      add_sums(std::false_type{});
    }
  }
  keep_totals_in_memory();
  MOE_FOR_GRID(kRows, kVectors) store(out + row * stride + pass.panels.column(v), totals[row][v]);
}

// Memory is the limit. A few long streams side by side keep more of it in flight than one does.
template <class Dot, int kRows, Source kSource, bool kRegular>
void stream_panels(const IntegerPanels& weights, const byte* const* rows, Rows out,
                   int32_t* unscaled) {
  constexpr int kFitting = kRegisters / 2 / kPanelVectors / kRows;
  constexpr int kMany = kFitting >= 16 ? 8 : std::clamp(kFitting, kTilePanels, 4);
  constexpr int kStreams = kSource == Source::kPaired ? 2 : kMany;
  const int64_t length = ceil_div(weights.count, kStreams);
  for (int64_t panel = 0; panel < length; ++panel) {
    Pass<kStreams> pass{{panel, length, weights.count}, 0, 0, /*scales_ahead=*/4 * kCacheLine};
    for (; pass.begin < weights.segment_count; pass.begin = pass.end) {
      pass.end = weights.end_of_pass(pass.begin, kPassLines);
      sum_segments<Dot, kRows, kStreams, kSource, kRegular>(weights, pass, rows, out[0], unscaled,
                                                            out.stride);
    }
  }
}

// Each regular segment is followed by its scales, and each vector of those by its product with
// -kRounder.
template <class Dot, bool kRegular>
void expand_panels(const IntegerPanels& weights, const Pass<kTilePanels>& pass, byte* expanded) {
  constexpr int kVectors = kTilePanels * kPanelVectors;
  const byte *panels[kTilePanels], *scales[kTilePanels];
  for (int i = 0; i < kTilePanels; ++i) {
    panels[i] = weights.panel_codes(pass.panels[i]),
    scales[i] = weights.panel_scales(pass.panels[i]);
  }
  const int64_t group_bytes = weights.group_bytes;
  int64_t line = weights.segments[pass.begin].first_line * kLineBytes;
  for (int64_t index = pass.begin; index < pass.end; ++index) {
    const Segment segment = weights.segments[index];
    for (; line < segment.end_line() * kLineBytes; line += kLineBytes) {
      MOE_UNROLL for (int step = 0; step < Dot::kSteps; ++step) {
        MOE_UNROLL for (int v = 0; v < kVectors; ++v, expanded += sizeof(Shorts)) {
          store(expanded, Dot::expand(panels[v / kPanelVectors] + line, step, v % kPanelVectors));
        }
      }
    }
    MOE_UNROLL for (int v = 0; v < (kRegular ? kVectors : 0); ++v, expanded += 2 * sizeof(Floats)) {
      const byte* group = scales[v / kPanelVectors] + segment.weight_group * group_bytes;
      prefetch_far(uintptr_t(group) + pass.scales_ahead);
      const Floats scale = read_scales(group, group_bytes, v % kPanelVectors);
      store(expanded, scale), store(expanded + sizeof(Floats), scale * -kRounder);
    }
  }
}

// Arithmetic is the limit. Between them the tiles of a pass prefetch the weights of the next.
template <class Dot, Source kSource, int kMaxRows, bool kRegular>
void tile_panels(const IntegerPanels& weights, const byte* const* rows, Rows out,
                 int32_t* unscaled) {
  constexpr bool kExpands = kSource == Source::kExpanded;
  constexpr int64_t kExpandedLineBytes = Dot::kSteps * kTilePanels * kLineBytes;
  const int64_t pass_lines =
      std::clamp(32768 / kExpandedLineBytes, weights.longest_segment, kPassLines);
  const int64_t scale_bytes = kRegular ? pass_lines / Dot::kBits * kExpandedScaleBytes : 0;
  const Scratch<byte> expanded(kExpands ? pass_lines * kExpandedLineBytes + scale_bytes : 0);
  // Each of `shares` tiles, or groups of tiles, prefetches a run of lines of every panel.
  constexpr int64_t kGroup = kExpands ? kTilePanels : 1;
  const int64_t shares = ceil_div(out.count, kMaxRows) / kGroup,
                pace = ceil_div(kLineBytes, shares);
  for (int64_t begin = 0, end; begin < weights.segment_count; begin = end) {
    end = weights.end_of_pass(begin, pass_lines);
    const Segment& own = weights.segments[begin];
    const int64_t lines = weights.segments[end - 1].end_line() - own.first_line;
    for (int64_t panel = 0; panel < weights.count; panel += kTilePanels) {
      // After the last pass come the panels that the caller is likely to ask for next.
      const bool is_last = panel + kTilePanels >= weights.count;
      const bool wraps = is_last && end < weights.segment_count;
      const int64_t next_panel = wraps ? 0 : panel + kTilePanels;
      const Segment& next = weights.segments[wraps ? end : is_last ? 0 : begin];
      const int64_t groups_ahead =
          (next_panel - panel) * weights.groups + next.weight_group - own.weight_group;
      const uintptr_t codes =
          uintptr_t(weights.codes) + (next_panel * weights.lines + next.first_line) * kLineBytes;
      Pass<kTilePanels> pass{{panel, 1, weights.count},
                             begin,
                             end,
                             groups_ahead * weights.group_bytes,
                             {codes, pace, weights.lines * kLineBytes},
                             expanded.get()};
      if (kExpands) expand_panels<Dot, kRegular>(weights, pass, expanded.get());
      int64_t tile = 0;
      for_tiles<kMaxRows>(out.count, [&](int64_t first, auto height) {
        const int64_t share = std::min(tile / kGroup, shares - 1);
        pass.ahead.codes = codes + tile++ % kGroup * pass.ahead.panel_bytes + share * pace * lines;
        sum_segments<Dot, height, kTilePanels, kSource, kRegular>(
            weights, pass, rows + first, out[first],
            unscaled ? unscaled + first * out.stride : nullptr, out.stride);
      });
    }
  }
}

template <class Dot, Source kStreaming, bool kRegular>
void multiply_segments(const IntegerPanels& weights, const byte* const* rows, Rows out) {
  constexpr int64_t kRowsWorthExpanding = std::max(17, (kTilePanels - 1) * kTileRows + 1);
  // With 32 registers, four rows leave room for most totals. With 16, expanding needs some.
  constexpr int kStoredRows = std::min(kTileRows, 4);
  constexpr int kExpandedRows = kRegular && kRegisters > 16 ? kStoredRows : kTileRows;
  constexpr int kStreamedRows = kTilePanels > 1 ? kStoredRows : 2;
  const bool suspends = weights.longest_segment == kPassLines;
  const Scratch<int32_t> unscaled(suspends ? out.count * out.stride : 0);
  if (out.count <= kStreamedRows) {
    for_tiles<kStreamedRows>(out.count, [&](int64_t, auto height) {
      stream_panels<Dot, height, kStreaming, kRegular>(weights, rows, out, unscaled.get());
    });
  } else if (out.count < kRowsWorthExpanding) {
    tile_panels<Dot, Source::kStored, kStoredRows, kRegular>(weights, rows, out, unscaled.get());
  } else {
    tile_panels<Dot, Source::kExpanded, kExpandedRows, kRegular>(weights, rows, out,
                                                                 unscaled.get());
  }
}

template <class Dot, Source kStreaming = Source::kStreamed>
void multiply_integers(const IntegerPanels& weights, const byte* const* rows, Rows out) {
  (weights.is_regular ? multiply_segments<Dot, kStreaming, true>
                      : multiply_segments<Dot, Source::kStreamed, false>)(weights, rows, out);
}

// Returns the end of the remainders.
template <class Dot>
MOE_INLINE byte* encode_segment(const int8_t* codes, int64_t lines, float scale, int32_t start,
                                byte* row, byte* encoded, byte* remainders, SegmentHeader& header) {
  header = {scale, start - Dot::encode(codes, lines, encoded), uint32_t(remainders - row), 0};
  if constexpr (kHasRemainders<Dot>) remainders = Dot::split(encoded, lines, remainders);
  header.remainders_end = remainders - row;
  return remainders;
}

template <class Dot>
void encode_row(const Segments& plan, const int8_t* codes, const float* scales, byte* row) {
  constexpr int64_t kLineCodes = 32 / Dot::kBits;
  auto* header = reinterpret_cast<SegmentHeader*>(row);
  const Segment *segment = plan.segments, *end = segment + plan.segment_count;
  byte* remainders = row + end[-1].offset + end[-1].lines * Dot::kEncodedLineBytes;
  for (; plan.is_regular && segment != end; ++segment) {
    remainders = encode_segment<Dot>(codes + segment->begin, kRegularSegment / kLineCodes,
                                     scales[segment->activation_group], kRounderBits, row,
                                     row + segment->offset, remainders, *header++);
  }
  for (; segment != end; ++segment) {
    const int8_t* lines = codes + segment->begin;
    int8_t padded[kPassLines * kLineCodes];
    if (segment->end - segment->begin != segment->lines * kLineCodes) {
      std::memset(padded, 0, segment->lines * kLineCodes);
      std::memcpy(padded + segment->begin % kLineCodes, lines, segment->end - segment->begin);
      lines = padded;
    }
    remainders = encode_segment<Dot>(lines, segment->lines, scales[segment->activation_group], 0,
                                     row, row + segment->offset, remainders, *header++);
  }
}

template <class Dot>
constexpr IntegerKernels integer_kernels() {
  return {Dot::kEncodedLineBytes, kHasRemainders<Dot>, encode_row<Dot>, multiply_integers<Dot>};
}

template <class Int8Dot, class Int4Dot>
constexpr ProductKernels product_kernels() {
  return {integer_kernels<Int8Dot>(), integer_kernels<Int4Dot>(), multiply_floats,
          /*multiply_bfloats=*/nullptr};
}
