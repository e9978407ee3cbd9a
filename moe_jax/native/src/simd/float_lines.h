// How float products cut weights into blocks, and read them.

// Some inputs of some panels. A block of fp8 lies in one group, whose scales apply to its sums.
struct FloatBlock {
  static constexpr int64_t kMostInputs = 256;
  // fp8 is widened to 2^-8 times its value.
  static constexpr float kFloat8Factor = 256;

  MOE_INLINE const byte* scales(int64_t index) const {
    return weights.scales + ((panel + index) * weights.groups + group) * weights.group_bytes;
  }
  MOE_INLINE Floats scale(int64_t index, int vector) const {
    return kFloat8Factor * read_scales(scales(index), weights.group_bytes, vector);
  }

  const FloatPanels& weights;
  int64_t panel, panels, begin, end, group;
};

// The most that a block has of each.
struct BlockShape {
  int64_t panels, inputs;
};

template <class Body>
MOE_INLINE void for_blocks(const FloatPanels& weights, const BlockShape shape, Body body) {
  const int64_t panels = ceil_div(weights.columns, kPanel);
  for (int64_t panel = 0; panel < panels; panel += shape.panels) {
    for (int64_t begin = 0, end; begin < weights.inputs; begin = end) {
      const int64_t group = begin / weights.group;
      end = std::min({begin + shape.inputs, (group + 1) * weights.group, weights.inputs});
      body(FloatBlock{weights, panel, std::min(shape.panels, panels - panel), begin, end, group});
    }
  }
}

// A block's weights.
struct FloatLines {
  const byte* data;
  int64_t input_bytes, panel_bytes;
};

// An e4m3 code with a zero put before its exponent is a float16 of 2^-8 times its value, even if it
// is subnormal, and no flushing mode touches those. To keep NaN, every code is raised by one before
// and lowered after: only NaN's magnitude wraps to zero, and then borrows a float16 NaN's exponent.
MOE_INLINE void widen_float8(const byte* line, byte* halves) {
  using Codes = uint8_t __attribute__((vector_size(4 * kLanes)));
  constexpr int kRowBytes = kPanel * Float16::kBytes, kPart = std::min(4 * kLanes, kRowBytes);
  MOE_UNROLL for (int at = 0; at < kLineBytes; at += 4 * kLanes) {
    const auto raised = UnsignedShorts(load<Codes>(line + at) + 1);
    MOE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const auto x = (UnsignedShorts(Shorts(odd ? raised : raised << 8) >> 1) & 0xbf80) - 0x80;
      MOE_UNROLL for (int part = 0; part < 4 * kLanes; part += kPart) {
        const int row = (at + part) / kRowBytes * 2 + odd;
        std::memcpy(halves + row * kRowBytes + at % kRowBytes,
                    reinterpret_cast<const byte*>(&x) + part, kPart);
      }
    }
  }
}

// Gives blocks as they are stored, or expanded so that they take no work to read.
class LineSource {
 public:
  MOE_INLINE LineSource(const FloatPanels& weights, BlockShape shape, int64_t expanded_inputs)
      : panel_bytes_((expanded_inputs | 1) * kLineBytes),
        halves_(weights.scales ? shape.panels * kHalvesBytes : 0),
        expanded_(expanded_inputs ? shape.panels * panel_bytes_ : 0) {}

  // fp8 becomes float16 in a loop of its own: that converts to float32 twice as fast from memory.
  FloatLines stored(const FloatBlock& block) const {
    const FloatPanels& w = block.weights;
    const byte* corner = w.data + block.begin * w.input_bytes + block.panel * w.panel_bytes;
    if (!w.scales) return {corner, w.input_bytes, w.panel_bytes};
    const int64_t skipped = block.begin % 4, inputs = skipped + block.end - block.begin;
    // The panels are streams side by side. After their last inputs come the next panels.
    const int64_t ahead = block.end < w.inputs
                              ? inputs * kPanel
                              : block.panels * w.panel_bytes - block.begin * kPanel;
    for (int64_t k = 0; k < inputs; k += 4) {
      for (int64_t i = 0; i < block.panels; ++i) {
        const byte* codes = corner + i * w.panel_bytes + (k - skipped) * kPanel;
        prefetch_far(uintptr_t(codes) + ahead);
        widen_float8(codes, halves_ + i * kHalvesBytes + k * kHalfRow);
      }
    }
    return {halves_ + skipped * kHalfRow, kHalfRow, kHalvesBytes};
  }

  // Panels in which a line has one input in float32, or two in bfloat16. The latter are filled up
  // with zeros to a multiple of kPairRun.
  template <class Format, int kLineInputs>
  FloatLines expanded(const FloatBlock& block) const {
    constexpr int64_t kRowsAhead = 8;
    const FloatLines from = stored(block);
    const int64_t inputs = block.end - block.begin, panels = block.panels, step = panel_bytes_;
    const int64_t columns = std::min(panels * kPanel, block.weights.columns - block.panel * kPanel);
    const int64_t padded = kLineInputs == 1 ? inputs : round_up(inputs, kPairRun);
    const bool is_row_major = !block.weights.scales;
    byte* to = expanded_.get();
    for (int64_t k = 0; k < padded; k += kLineInputs, to += kLineBytes) {
      const byte* line = from.data + std::min(k, inputs - 1) * from.input_bytes;
      const int64_t rows = std::min<int64_t>(kLineInputs, inputs - k);
      const int64_t whole = rows == kLineInputs ? columns / kPanel : 0;
      for (int64_t i = 0; i < whole; ++i) {
        const byte* corner = line + i * from.panel_bytes;
        const bool starts_line = is_row_major && i * kPanel * Format::kBytes % kCacheLine == 0;
        for (int row = 0; starts_line && row < kLineInputs; ++row) {
          prefetch(uintptr_t(corner) + (kRowsAhead + row) * from.input_bytes);
        }
        expand<Format, kLineInputs>(corner, from.input_bytes, to + i * step);
      }
      for (int64_t i = whole; i < panels; ++i) {
        byte edge[kLineInputs][kLineBytes] = {};
        for (int64_t row = 0; row < rows; ++row) {
          std::memcpy(edge[row], line + i * from.panel_bytes + row * from.input_bytes,
                      std::min(kPanel, columns - i * kPanel) * Format::kBytes);
        }
        expand<Format, kLineInputs>(edge[0], kLineBytes, to + i * step);
      }
    }
    return {expanded_.get(), kLineBytes / kLineInputs, step};
  }

 private:
  // There is room for a block that starts inside a line. Odd numbers of cache lines keep the panels
  // in different cache sets.
  static constexpr int64_t kHalfRow = kPanel * Float16::kBytes;
  static constexpr int64_t kHalvesBytes = (FloatBlock::kMostInputs + 4) * kHalfRow + kCacheLine;

  template <class Format, int kLineInputs>
  MOE_INLINE static void expand(const byte* from, int64_t input_bytes, byte* to) {
    MOE_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes, from += kLanes * Format::kBytes) {
      Words line = Words(Format::read(from));
      if (kLineInputs == 2) line = line >> 16 | Words(Format::read(from + input_bytes)) >> 16 << 16;
      store(to + 4 * lane, line);
    }
  }

  int64_t panel_bytes_;
  Scratch<byte> halves_, expanded_;
};
