// Integer products on AMX, for many rows. A panel's lines are a tile's rows as they lie. The sums
// are exact and are scaled by add_segment in the usual order, so the results have the same bits as
// those of the ByteDot whose prepared rows they read.

// A step multiplies 64 codes of up to two tiles of rows by two panels.
constexpr int kAmxPanels = 2, kAmxBlockRows = 2 * kAmxRows;

// Every segment's sums must leave the tiles to be scaled, which is too slow for less than a step.
template <class Dot>
bool suits_amx(const IntegerPanels& weights, int64_t rows) {
  if (rows < kAmxRows) return false;
  for (int64_t i = 0; i < weights.segment_count; ++i) {
    if (weights.segments[i].lines * Dot::kEncodedLineBytes % kAmxRowBytes != 0) return false;
  }
  return true;
}

// Copies `steps` steps of codes into tiles, [row / kAmxRows][step]. The last row fills the last
// tile.
void gather_codes(const byte* const* rows, int64_t count, int64_t offset, int64_t steps,
                  byte* tiles) {
  for (int64_t first = 0; first < count; first += kAmxRows) {
    const byte* from[kAmxRows];
    for (int i = 0; i < kAmxRows; ++i) from[i] = rows[std::min(first + i, count - 1)] + offset;
    for (int64_t step = 0; step < steps; ++step) {
      MOE_UNROLL for (int i = 0; i < kAmxRows; ++i, tiles += kAmxRowBytes) {
        store(tiles, load<Words>(from[i] + step * kAmxRowBytes));
      }
    }
  }
}

// Turns each line of int4 codes into two of int8.
void widen_nibbles(const byte* panel, int64_t lines, byte* widened) {
  using Bytes = uint8_t __attribute__((vector_size(kLineBytes)));
  for (int64_t line = 0; line < lines; ++line, widened += 2 * kLineBytes) {
    const Bytes pairs = load<Bytes>(panel + line * kLineBytes);
    store<Bytes>(widened, (pairs & 15) - 8);
    store<Bytes>(widened + kLineBytes, (pairs >> 4) - 8);
  }
}

// Two panels, as each block of rows meets them.
struct AmxPanels {
  PanelChoice<kAmxPanels> panels;
  const byte* codes[kAmxPanels];  // as int8
  int64_t line_bytes;             // of those, for each line as stored
  int64_t steps;
  // The blocks share out the prefetching of the next two panels.
  uintptr_t ahead;
  int64_t ahead_bytes;  // per step
};

// The sums of one segment after they have left the tiles, and the totals of those before it.
struct AmxSums {
  Ints unscaled[kAmxBlockRows][kAmxPanels];
  Floats totals[kAmxBlockRows][kAmxPanels];

  MOE_INLINE void scale(const IntegerPanels& weights, const PanelChoice<kAmxPanels>& panels,
                        int64_t segment, const byte* const* rows, int64_t count) {
    const int64_t group = weights.segments[segment].weight_group * weights.group_bytes;
    Floats scales[kAmxPanels];
    MOE_UNROLL for (int i = 0; i < kAmxPanels; ++i) {
      scales[i] = read_scales(weights.panel_scales(panels[i]) + group, weights.group_bytes, 0);
      prefetch_far(uintptr_t(weights.scales) + group +
                   (panels[i] + kAmxPanels) * weights.groups * weights.group_bytes);
    }
    MOE_UNROLL_TWICE for (int64_t row = 0; row < count; ++row) {
      const float row_scale = reinterpret_cast<const SegmentHeader*>(rows[row])[segment].scale;
      MOE_UNROLL for (int i = 0; i < kAmxPanels; ++i) {
        totals[row][i] = add_segment(totals[row][i], unscaled[row][i], row_scale, scales[i]);
      }
    }
  }
};

// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
template <bool kHasTwoTiles>
void sum_amx_block(const IntegerPanels& weights, AmxPanels& pair, const byte* gathered,
                   const byte* const* rows, Rows out) {
  AmxSums sums;
  std::memset(sums.totals, 0, out.count * sizeof sums.totals[0]);
  int64_t waiting = -1;  // the segment whose sums are yet to be scaled
  for (int64_t index = 0; index < weights.segment_count; ++index) {
    const Segment& segment = weights.segments[index];
    if (!segment.resumes) zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    const int64_t end = segment.end_line() * pair.line_bytes;
    for (int64_t at = segment.first_line * pair.line_bytes; at < end; at += kAmxTileBytes) {
      load_tile<4>(gathered, kAmxRowBytes);
      load_tile<6>(pair.codes[0] + at, kLineBytes);
      add_int8_tile_product<0, 4, 6>();
      load_tile<7>(pair.codes[1] + at, kLineBytes);
      add_int8_tile_product<1, 4, 7>();
      if (kHasTwoTiles) {
        load_tile<5>(gathered + pair.steps * kAmxTileBytes, kAmxRowBytes);
        add_int8_tile_product<2, 5, 6>();
        add_int8_tile_product<3, 5, 7>();
      }
      gathered += kAmxTileBytes;
      for (int64_t i = 0; i < pair.ahead_bytes; i += kCacheLine) prefetch_far(pair.ahead + i);
      pair.ahead += pair.ahead_bytes;
    }
    if (segment.suspends) continue;
    // The vector units scale the last segment while the tiles are still multiplying this one.
    if (waiting >= 0) sums.scale(weights, pair.panels, waiting, rows, out.count);
    waiting = index;
    constexpr int64_t kStride = sizeof sums.unscaled[0];
    store_tile<0>(&sums.unscaled[0][0], kStride);
    store_tile<1>(&sums.unscaled[0][1], kStride);
    if (kHasTwoTiles) {
      store_tile<2>(&sums.unscaled[kAmxRows][0], kStride);
      store_tile<3>(&sums.unscaled[kAmxRows][1], kStride);
    }
  }
  sums.scale(weights, pair.panels, waiting, rows, out.count);
  for (int64_t row = 0; row < out.count; ++row) {
    MOE_UNROLL for (int i = 0; i < kAmxPanels; ++i) {
      store(out[row] + pair.panels.column(i), sums.totals[row][i]);
    }
  }
}

template <class Dot>
void multiply_on_amx(const IntegerPanels& weights, const byte* const* rows, Rows out) {
  constexpr bool kWidens = Dot::kSteps == 2;
  constexpr int64_t kWideLineBytes = Dot::kSteps * kLineBytes;
  const Segment &first = weights.segments[0], &last = weights.segments[weights.segment_count - 1];
  const int64_t steps =
      (last.offset + last.lines * Dot::kEncodedLineBytes - first.offset) / kAmxRowBytes;
  const Scratch<byte> gathered(ceil_div(out.count, kAmxRows) * steps * kAmxTileBytes);
  gather_codes(rows, out.count, first.offset, steps, gathered.get());

  const int64_t panel_bytes = weights.lines * kLineBytes;
  const int64_t lines_ahead =
      ceil_div(kAmxPanels * weights.lines, ceil_div(out.count, kAmxBlockRows) * steps);
  const Scratch<byte> widened(kWidens ? kAmxPanels * weights.lines * kWideLineBytes : 0);
  const AmxScope tiles;
  for (int64_t panel = 0; panel < weights.count; panel += kAmxPanels) {
    const uintptr_t next = uintptr_t(weights.panel_codes(panel)) + kAmxPanels * panel_bytes;
    AmxPanels pair{{panel, 1, weights.count}, {}, kWideLineBytes, steps, next,
                   lines_ahead * kLineBytes};
    for (int i = 0; i < kAmxPanels; ++i) {
      pair.codes[i] = weights.panel_codes(pair.panels[i]);
      if (!kWidens) continue;
      byte* to = widened + i * weights.lines * kWideLineBytes;
      widen_nibbles(pair.codes[i], weights.lines, to);
      pair.codes[i] = to;
    }
    for (int64_t row = 0; row < out.count; row += kAmxBlockRows) {
      const Rows block{out[row], std::min<int64_t>(kAmxBlockRows, out.count - row), out.stride};
      (block.count > kAmxRows ? sum_amx_block<true>
                              : sum_amx_block<false>)(weights, pair,
                                                      gathered + row * steps * kAmxRowBytes,
                                                      rows + row, block);
    }
  }
}

// Stands in front of the base set's kernel for `Dot`, which keeps the problems that do not suit
// AMX.
template <class Dot>
struct AmxProduct {
  static inline decltype(IntegerKernels::multiply) on_vectors = nullptr;

  static void multiply(const IntegerPanels& weights, const byte* const* rows, Rows out) {
    (suits_amx<Dot>(weights, out.count) ? multiply_on_amx<Dot> : on_vectors)(weights, rows, out);
  }
  static void replace(IntegerKernels& kernels) {
    on_vectors = kernels.multiply;
    kernels.multiply = multiply;
  }
};
