// Products with int8 and int4 weights, for which activations are quantized to int8.
#include <vector>

#include "arithmetic.h"

namespace moe {
namespace {

// Interleaves four rows of row-major bytes. In those, int4 codes 2k and 2k + 1 share a byte.
void pack_line(const uint8_t* rows, int64_t stride, int64_t bits, byte* __restrict line) {
  using Row = uint8_t __attribute__((vector_size(kPanel)));
  Row in[4];
  for (int i = 0; i < 4; ++i) std::memcpy(&in[i], rows + i * stride, kPanel);
  if (bits == 4) {
    const Row k01 = in[0] ^ 0x88, k23 = in[1] ^ 0x88, k45 = in[2] ^ 0x88, k67 = in[3] ^ 0x88;
    in[0] = (k01 & 15) | k45 << 4;
    in[1] = k01 >> 4 | (k45 & 0xf0);
    in[2] = (k23 & 15) | k67 << 4;
    in[3] = k23 >> 4 | (k67 & 0xf0);
  }
  uint8_t bytes[4][kPanel];
  std::memcpy(bytes, in, sizeof bytes);
  // Left rolled, this loop is vectorized into a few shuffles.
#pragma GCC unroll 1
  for (int c = 0; c < kPanel; ++c) {
    for (int i = 0; i < 4; ++i) line[4 * c + i] = byte{bytes[i][c]};
  }
}

class IntegerArithmetic final : public Arithmetic {
 public:
  IntegerArithmetic(const Weights& weights, const Kernels& simd);
  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of) const override;
  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const override;

 private:
  int64_t line_codes() const { return 32 / w_.bits; }
  void plan_segments();
  void encode(const int8_t* codes, const float* scales, byte* prepared) const;
  void pack_panels(int64_t expert, int64_t column, int64_t width, byte* codes, float* scales) const;

  const IntegerKernels& integer_ = w_.bits == 8 ? simd_.int8 : simd_.int4;
  const int64_t lines_ = w_.lines(), groups_ = w_.groups();
  int64_t longest_segment_ = 0, remainders_offset_ = 0;
  std::vector<Segment> segments_;
};

IntegerArithmetic::IntegerArithmetic(const Weights& weights, const Kernels& simd)
    : Arithmetic(weights, simd) {
  plan_segments();
}

void IntegerArithmetic::plan_segments() {
  int64_t encoded_bytes = 0;
  segments_.reserve(groups_ + w_.activation_groups());
  for (int64_t begin = 0, weight_group = 0, activation_group = 0; begin < w_.inputs;) {
    const int64_t weight_end = (weight_group + 1) * w_.group;
    const int64_t activation_end = (activation_group + 1) * w_.activation_group;
    const int64_t scale_end = std::min({weight_end, activation_end, w_.inputs});
    const int64_t first_line = begin * w_.bits / 32;
    const int64_t end = std::min(scale_end, (first_line + kPassLines) * line_codes());
    const int64_t lines = ceil_div(end * w_.bits, 32) - first_line;
    const bool resumes = begin > 0 && segments_.back().suspends;
    segments_.push_back({begin, end, first_line, lines, weight_group, activation_group,
                         encoded_bytes, resumes, end < scale_end});
    encoded_bytes += lines * integer_.encoded_line_bytes;
    longest_segment_ = std::max(longest_segment_, lines);
    weight_group += end == weight_end;
    activation_group += end == activation_end;
    begin = end;
  }
  const int64_t header_bytes = segments_.size() * sizeof(SegmentHeader);
  for (Segment& segment : segments_) segment.offset += header_bytes;
  remainders_offset_ = header_bytes + encoded_bytes;
  const int64_t most_remainders = integer_.split ? lines_ + segments_.size() : 0;
  row_bytes_ = remainders_offset_ + most_remainders * sizeof(Remainder);
  require(row_bytes_ <= std::numeric_limits<uint32_t>::max(), "rows are too long");
}

void IntegerArithmetic::prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
                                const RowOf& row_of) const {
  const int64_t groups = w_.activation_groups();
  const Scratch<float> widened(w_.inputs), scales(groups);
  const Scratch<int8_t> codes(w_.inputs);
  for (int64_t index = begin; index < end; ++index) {
    const int64_t row = row_of ? row_of(index) : index;
    byte* to = prepared + index * prepared_bytes();
    if (x.scales) {
      encode(reinterpret_cast<const int8_t*>(x.data) + row * w_.inputs, x.scales + row * groups,
             to);
      continue;
    }
    const byte* from = x.data + row * w_.inputs * float_bytes(x.dtype);
    const float* values = reinterpret_cast<const float*>(from);
    if (x.dtype != DType::kFloat32) {
      simd_.to_float(from, x.dtype, w_.inputs, widened.get());
      values = widened.get();
    }
    for (int64_t group = 0, k = 0; group < groups; ++group, k += w_.activation_group) {
      scales[group] =
          simd_.quantize(values + k, std::min(w_.activation_group, w_.inputs - k), codes + k);
    }
    encode(codes.get(), scales.get(), to);
  }
}

void IntegerArithmetic::encode(const int8_t* codes, const float* scales, byte* prepared) const {
  const int64_t per_line = line_codes();
  auto* header = reinterpret_cast<SegmentHeader*>(prepared);
  int32_t offset = 0;
  auto* remainders = reinterpret_cast<Remainder*>(prepared + remainders_offset_);
  const auto place = [&] { return uint32_t(reinterpret_cast<byte*>(remainders) - prepared); };
  std::vector<int8_t> padded;
  for (const Segment& segment : segments_) {
    const int8_t* lines = codes + segment.begin;
    if (segment.end - segment.begin != segment.lines * per_line) {
      padded.assign(segment.lines * per_line, 0);
      std::copy(lines, codes + segment.end, padded.begin() + segment.begin % per_line);
      lines = padded.data();
    }
    offset += integer_.encode(lines, segment.lines, prepared + segment.offset);
    const uint32_t begin = place();
    if (integer_.split) {
      remainders = integer_.split(prepared + segment.offset, segment.lines, remainders);
    }
    *header++ = {scales[segment.activation_group], offset, begin, place()};
    if (!segment.suspends) offset = 0;
  }
}

// Packs columns of row-major weights into panels, reading whole runs of each row.
void IntegerArithmetic::pack_panels(int64_t expert, int64_t column, int64_t width, byte* codes,
                                    float* scales) const {
  constexpr int64_t kRowsAhead = 16;
  const int64_t rows = ceil_div(w_.inputs * w_.bits, 8), padded = round_up(width, kPanel);
  const byte* source = w_.values.at(expert * rows * w_.outputs + column);
  std::vector<uint8_t> staged(4 * padded);
  for (int64_t line = 0; line < lines_; ++line) {
    for (int64_t i = 0, row = 4 * line; i < 4; ++i, ++row) {
      for (int64_t c = 0; c < width && row + kRowsAhead < rows; c += kCacheLine) {
        __builtin_prefetch(source + (row + kRowsAhead) * w_.outputs + c);
      }
      // Past the last row, any codes will do: they meet activations of zero.
      if (row < rows) std::memcpy(&staged[i * padded], source + row * w_.outputs, width);
    }
    for (int64_t c = 0; c < padded; c += kPanel) {
      pack_line(&staged[c], padded, w_.bits, codes + (c / kPanel * lines_ + line) * kLineBytes);
    }
  }
  std::fill_n(scales, groups_ * padded, 0.0f);
  for (int64_t group = 0; group < groups_; ++group) {
    const int64_t row = (expert * groups_ + group) * w_.outputs + column;
    for (int64_t c = 0; c < width; c += kPanel) {
      simd_.to_float(w_.scales.at(row + c), w_.scales.dtype, std::min(kPanel, width - c),
                     scales + c * groups_ + group * kPanel);
    }
  }
}

void IntegerArithmetic::multiply(int64_t expert, const byte* const* rows, int64_t column,
                                 int64_t width, Rows out) const {
  const int64_t panel_bytes = lines_ * kLineBytes, panel_scales = groups_ * kPanel;
  const int64_t count = ceil_div(width, kPanel);
  const auto run = [&](const byte* codes, const byte* scales, int64_t scale_bytes) {
    integer_.multiply({codes, scales, kPanel * scale_bytes, count, lines_, groups_,
                       segments_.data(), int64_t(segments_.size()), longest_segment_},
                      rows, out);
  };
  if (w_.is_packed) {
    const int64_t first = expert * ceil_div(w_.outputs, kPanel) + column / kPanel;
    return run(w_.values.at(first * panel_bytes), w_.scales.at(first * panel_scales),
               w_.scales.item_bytes);
  }
  const Scratch<byte> codes(count * panel_bytes);
  const Scratch<float> scales(count * panel_scales);
  pack_panels(expert, column, width, codes.get(), scales.get());
  run(codes.get(), reinterpret_cast<const byte*>(scales.get()), sizeof(float));
}

}  // namespace

std::unique_ptr<const Arithmetic> integer_arithmetic(const Weights& weights, const Kernels& simd) {
  return std::make_unique<IntegerArithmetic>(weights, simd);
}

}  // namespace moe
