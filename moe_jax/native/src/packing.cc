// Quantizes and packs weights while a checkpoint is read. moe_jax/native/packing.py calls these
// directly, from its own threads, and has checked the sizes.
#include "kernels.h"

namespace moe {
namespace {

// As moe_jax.quantize does for int4 in groups: the value of largest magnitude becomes -8.
float quantize_int4(const float* x, int64_t count, int8_t* codes) {
  int32_t largest = 0, largest_negative = 0;  // as integers, so that NaN cannot get lost
  for (int64_t i = 0; i < count; ++i) {
    int32_t bits;
    std::memcpy(&bits, x + i, sizeof bits);
    largest = std::max(largest, bits & 0x7fffffff);
    largest_negative = std::max(largest_negative, bits & 0x7fffffff & (bits >> 31));
  }
  float amax;
  std::memcpy(&amax, &largest, sizeof amax);
  if (!(amax >= 0x1p-100f && amax < kInfinity)) {
    std::fill_n(codes, count, 0);
    return amax < kInfinity ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, ties to even
  const float factor = -8 / (largest_negative == largest ? -amax : amax);
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = int8_t(std::min(int32_t(x[i] * factor + kRounder - kRounder), 7));
  }
  return 1 / factor;
}

// Turns eight two's complement nibbles in order into a column's part of an int4 line.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t swapped = (word ^ word >> 8) & 0x0000ff00;
  word ^= swapped | swapped << 8;
  swapped = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (swapped | swapped << 4) ^ 0x88888888;
}

// Copies each row's 32-bit words, the last filled up with zeros, to its column of the panels.
template <class Convert>
void to_panels(const byte* rows, int64_t count, int64_t row_bytes, int64_t first_column,
               uint32_t* panels, Convert convert) {
  const int64_t lines = ceil_div(row_bytes, 4), whole_lines = row_bytes / 4;
  for (int64_t row = 0; row < count;) {
    const int64_t column = first_column + row;
    const int64_t columns = std::min(kPanel - column % kPanel, count - row);
    const byte* from = rows + row * row_bytes;
    uint32_t* to = panels + column / kPanel * lines * kPanel + column % kPanel;
    const auto copy_line = [&](int64_t line, int64_t width, int64_t bytes) {
      for (int64_t i = 0; i < width; ++i) {
        uint32_t word = 0;
        std::memcpy(&word, from + i * row_bytes + 4 * line, bytes);
        to[line * kPanel + i] = convert(word);
      }
    };
    for (int64_t line = 0; line < whole_lines; ++line) {
      columns == kPanel ? copy_line(line, kPanel, 4) : copy_line(line, columns, 4);
    }
    if (whole_lines < lines) copy_line(whole_lines, columns, row_bytes % 4);
    row += columns;
  }
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

// Float rows to codes and scales in the plain layout. `floats` and `bytes` are scratch space for a
// row, and `bytes` has one more entry, which is zero.
extern "C" void moe_jax_quantize_rows(const std::byte* rows, int64_t dtype, int64_t count,
                                      int64_t inputs, int64_t bits, int64_t group, float* floats,
                                      int8_t* bytes, int8_t* __restrict codes, float* scales) {
  using namespace moe;
  const auto quantize = bits == 4 ? quantize_int4 : kernels().quantize;
  const int64_t width = ceil_div(inputs * bits, 8);
  for (int64_t row = 0; row < count; ++row, codes += width) {
    kernels().to_float(rows + row * inputs * float_bytes(DType(dtype)), DType(dtype), inputs,
                       floats);
    int8_t* unpacked = bits == 4 ? bytes : codes;
    for (int64_t i = 0; i < inputs; i += group) {
      *scales++ = quantize(floats + i, std::min(group, inputs - i), unpacked + i);
    }
    if (bits == 8) continue;
    for (int64_t i = 0; i < width; ++i) {
      codes[i] = int8_t((bytes[2 * i] & 15) | uint8_t(bytes[2 * i + 1]) << 4);
    }
  }
}

// Rows of codes in the plain layout, or of scales with `bits` 32, to columns of the CPU's layout.
extern "C" void moe_jax_pack_rows(const std::byte* rows, int64_t count, int64_t row_bytes,
                                  int64_t bits, int64_t first_column, uint32_t* panels) {
  if (bits == 4) {
    moe::to_panels(rows, count, row_bytes, first_column, panels,
                   [](uint32_t word) { return moe::interleave_nibbles(word); });
  } else {
    moe::to_panels(rows, count, row_bytes, first_column, panels,
                   [](uint32_t word) { return word; });
  }
}

#pragma GCC visibility pop
