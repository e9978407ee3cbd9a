#include "product.h"

namespace moe {
namespace {

constexpr int64_t kWaveRows = 512;
constexpr int64_t kTasksPerThread = 2;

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

}  // namespace

std::vector<Wave> plan_waves(const std::vector<int64_t>& group_sizes, int64_t tile_rows) {
  require(tile_rows > 0, "tile sizes must be positive");
  std::vector<Wave> waves;
  int64_t first = 0;
  for (size_t expert = 0; expert < group_sizes.size(); ++expert) {
    for (int64_t left = group_sizes[expert]; left > 0;) {
      const int64_t count = ceil_div(left, ceil_div(left, tile_rows));
      if (waves.empty() || waves.back().count >= kWaveRows) waves.push_back({{}, first, 0});
      waves.back().blocks.push_back({int64_t(expert), first, count});
      waves.back().count += count;
      first += count;
      left -= count;
    }
  }
  return waves;
}

int64_t strip_width(int64_t wanted, int64_t columns, int64_t blocks, const Pool& pool) {
  require(wanted > 0, "tile sizes must be positive");
  const int64_t strips = ceil_div(kTasksPerThread * pool.threads(), blocks);
  return round_up(std::min(wanted, round_up(ceil_div(columns, strips), 4 * kPanel)), kPanel);
}

Product::Product(Call& call, std::string_view name) : values_(call.operand()) {
  const int64_t* description = call.integers(name, 7);
  bits_ = description[0];
  is_packed_ = description[1];
  experts_ = description[2];
  inputs_ = description[3];
  outputs_ = description[4];
  weight_group_ = description[5];
  activation_group_ = description[6];
  require(*std::min_element(description + 2, description + 7) > 0, "weights have an empty axis");

  if (!is_integer()) {
    values_.require_floats(experts_ * inputs_ * outputs_);
    prepared_bytes_ = inputs_ * sizeof(float);
  } else {
    require(bits_ == 8 || bits_ == 4, "integer weights have 8 or 4 bits");
    lines_ = ceil_div(inputs_, line_codes());
    weight_groups_ = ceil_div(inputs_, weight_group_);
    const int64_t columns = experts_ * (is_packed_ ? round_up(outputs_, kPanel) : outputs_);
    values_.as<int8_t>(columns * (is_packed_ ? 4 * lines_ : ceil_div(inputs_ * bits_, 8)));
    scales_ = call.operand();
    scales_.require_floats(columns * weight_groups_);
    require(scales_.dtype != DType::kFloat16, "scales are float32 or bfloat16");
    plan_segments();
  }
  // An odd number of cache lines keeps the rows of a tile in different cache sets.
  prepared_bytes_ = (ceil_div(prepared_bytes_, kCacheLine) | 1) * kCacheLine;
}

void Product::plan_segments() {
  int64_t encoded_bytes = 0;
  segments_.reserve(weight_groups_ + activation_groups());
  for (int64_t begin = 0, weight_group = 0, activation_group = 0; begin < inputs_;) {
    const int64_t weight_end = (weight_group + 1) * weight_group_;
    const int64_t activation_end = (activation_group + 1) * activation_group_;
    const int64_t scale_end = std::min({weight_end, activation_end, inputs_});
    const int64_t first_line = begin * bits_ / 32;
    const int64_t end = std::min(scale_end, (first_line + kPassLines) * line_codes());
    const int64_t lines = ceil_div(end * bits_, 32) - first_line;
    const bool resumes = begin > 0 && segments_.back().suspends;
    segments_.push_back({begin, end, first_line, lines, weight_group, activation_group,
                         encoded_bytes, resumes, end < scale_end});
    encoded_bytes += lines * integer_kernels().encoded_line_bytes;
    longest_segment_ = std::max(longest_segment_, lines);
    weight_group += end == weight_end;
    activation_group += end == activation_end;
    begin = end;
  }
  const int64_t header_bytes = segments_.size() * sizeof(SegmentHeader);
  for (Segment& segment : segments_) segment.offset += header_bytes;
  remainders_offset_ = header_bytes + encoded_bytes;
  const int64_t most_remainders = integer_kernels().split ? lines_ + segments_.size() : 0;
  prepared_bytes_ = remainders_offset_ + most_remainders * sizeof(Remainder);
  require(prepared_bytes_ <= std::numeric_limits<uint32_t>::max(), "rows are too long");
}

bool Product::prepares_like(const Product& other) const {
  return &simd_ == &other.simd_ && bits_ == other.bits_ && inputs_ == other.inputs_ &&
         weight_group_ == other.weight_group_ && activation_group_ == other.activation_group_;
}

void Product::prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
                      const std::function<int64_t(int64_t)>& row_of) const {
  const int64_t groups = activation_groups();
  const Scratch<float> widened(inputs_), scales(groups);
  const Scratch<int8_t> codes(inputs_);
  for (int64_t index = begin; index < end; ++index) {
    const int64_t row = row_of ? row_of(index) : index;
    byte* to = prepared + index * prepared_bytes_;
    if (x.scales) {
      encode(reinterpret_cast<const int8_t*>(x.data) + row * inputs_, x.scales + row * groups, to);
      continue;
    }
    const byte* from = x.data + row * inputs_ * float_bytes(x.dtype);
    if (!is_integer()) {
      simd_.to_float(from, x.dtype, inputs_, reinterpret_cast<float*>(to));
      continue;
    }
    const float* values = reinterpret_cast<const float*>(from);
    if (x.dtype != DType::kFloat32) {
      simd_.to_float(from, x.dtype, inputs_, widened.get());
      values = widened.get();
    }
    for (int64_t group = 0, k = 0; group < groups; ++group, k += activation_group_) {
      scales[group] =
          simd_.quantize(values + k, std::min(activation_group_, inputs_ - k), codes + k);
    }
    encode(codes.get(), scales.get(), to);
  }
}

void Product::encode(const int8_t* codes, const float* scales, byte* prepared) const {
  const IntegerKernels& integer = integer_kernels();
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
    offset += integer.encode(lines, segment.lines, prepared + segment.offset);
    const uint32_t begin = place();
    if (integer.split) {
      remainders = integer.split(prepared + segment.offset, segment.lines, remainders);
    }
    *header++ = {scales[segment.activation_group], offset, begin, place()};
    if (!segment.suspends) offset = 0;
  }
}

// Packs columns of row-major weights into panels, reading whole runs of each row.
void Product::pack_panels(int64_t expert, int64_t column, int64_t width, byte* codes,
                          float* scales) const {
  constexpr int64_t kRowsAhead = 16;
  const int64_t rows = ceil_div(inputs_ * bits_, 8), padded = round_up(width, kPanel);
  const byte* source = values_.at(expert * rows * outputs_ + column);
  std::vector<uint8_t> staged(4 * padded);
  for (int64_t line = 0; line < lines_; ++line) {
    for (int64_t i = 0, row = 4 * line; i < 4; ++i, ++row) {
      for (int64_t c = 0; c < width && row + kRowsAhead < rows; c += kCacheLine) {
        __builtin_prefetch(source + (row + kRowsAhead) * outputs_ + c);
      }
      // Past the last row, any codes will do: they meet activations of zero.
      if (row < rows) std::memcpy(&staged[i * padded], source + row * outputs_, width);
    }
    for (int64_t c = 0; c < padded; c += kPanel) {
      pack_line(&staged[c], padded, bits_, codes + (c / kPanel * lines_ + line) * kLineBytes);
    }
  }
  std::fill_n(scales, weight_groups_ * padded, 0.0f);
  for (int64_t group = 0; group < weight_groups_; ++group) {
    const int64_t row = (expert * weight_groups_ + group) * outputs_ + column;
    for (int64_t c = 0; c < width; c += kPanel) {
      simd_.to_float(scales_.at(row + c), scales_.dtype, std::min(kPanel, width - c),
                     scales + c * weight_groups_ + group * kPanel);
    }
  }
}

void Product::multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                       Rows out) const {
  if (!is_integer()) {
    const byte* corner = values_.at(expert * inputs_ * outputs_ + column);
    return simd_.multiply_floats(rows, {corner, values_.dtype, inputs_, width, outputs_}, out);
  }
  const int64_t panel_bytes = lines_ * kLineBytes, panel_scales = weight_groups_ * kPanel;
  const int64_t count = ceil_div(width, kPanel);
  const auto run = [&](const byte* codes, const byte* scales, int64_t scale_bytes) {
    integer_kernels().multiply({codes, scales, kPanel * scale_bytes, count, lines_, weight_groups_,
                                segments_.data(), int64_t(segments_.size()), longest_segment_},
                               rows, out);
  };
  if (is_packed_) {
    const int64_t first = expert * ceil_div(outputs_, kPanel) + column / kPanel;
    return run(values_.at(first * panel_bytes), scales_.at(first * panel_scales),
               scales_.item_bytes);
  }
  const Scratch<byte> codes(count * panel_bytes);
  const Scratch<float> scales(count * panel_scales);
  pack_panels(expert, column, width, codes.get(), scales.get());
  run(codes.get(), reinterpret_cast<const byte*>(scales.get()), sizeof(float));
}

}  // namespace moe
