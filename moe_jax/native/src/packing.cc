// Quantizes and packs weights while a checkpoint is read. moe_jax/native/packing.py calls these
// directly, from its own threads, and has checked the sizes.
#include "kernels.h"

namespace moe {
namespace {

// 128 bits, which every processor has. These loops wait for memory more than for arithmetic.
using Words = uint32_t __attribute__((vector_size(16)));

template <class Vector>
Vector load_bytes(const void* from, int64_t count) {
  Vector x{};
  count >= 16 ? std::memcpy(&x, from, 16) : std::memcpy(&x, from, count);
  return x;
}

// Turns eight two's complement nibbles in order into a column's part of an int4 line.
Words interleave_nibbles(Words x) {
  Words swapped = (x ^ x >> 8) & 0x0000ff00;
  x ^= swapped | swapped << 8;
  swapped = (x ^ x >> 4) & 0x00f000f0;
  return x ^ (swapped | swapped << 4) ^ 0x88888888;
}

// Copies each row's 32-bit words, the last filled up with zeros, to its column of the panels.
template <bool kIsInt4>
void to_panels(const byte* rows, int64_t count, int64_t row_bytes, int64_t first_column,
               uint32_t* panels) {
  const int64_t lines = ceil_div(row_bytes, 4);
  for (int64_t row = 0; row < count;) {
    const int64_t column = first_column + row;
    const int64_t columns = std::min(kPanel - column % kPanel, count - row);
    const byte* from = rows + row * row_bytes;
    uint32_t* to = panels + column / kPanel * lines * kPanel + column % kPanel;
    const auto four_lines = [&](int64_t i, int64_t line, int64_t bytes) {
      const Words x = load_bytes<Words>(from + i * row_bytes + 4 * line, bytes);
      return kIsInt4 ? interleave_nibbles(x) : x;
    };
    int64_t line = 0;
    for (; columns == kPanel && 4 * line + 16 <= row_bytes; line += 4) {
      for (int64_t i = 0; i < kPanel; i += 4) {
        Words x[4];
        for (int k = 0; k < 4; ++k) x[k] = four_lines(i + k, line, 16);
        const Words front[] = {{x[0][0], x[1][0], x[0][1], x[1][1]},
                               {x[0][2], x[1][2], x[0][3], x[1][3]}};
        const Words back[] = {{x[2][0], x[3][0], x[2][1], x[3][1]},
                              {x[2][2], x[3][2], x[2][3], x[3][3]}};
        for (int k = 0; k < 4; ++k) {
          const Words a = front[k / 2], b = back[k / 2];
          const Words y = k % 2 ? Words{a[2], a[3], b[2], b[3]} : Words{a[0], a[1], b[0], b[1]};
          std::memcpy(to + (line + k) * kPanel + i, &y, sizeof y);
        }
      }
    }
    for (; line < lines; line += 4) {
      for (int64_t i = 0; i < columns; ++i) {
        const Words x = four_lines(i, line, row_bytes - 4 * line);
        for (int k = 0; k < 4 && line + k < lines; ++k) to[(line + k) * kPanel + i] = x[k];
      }
    }
    row += columns;
  }
}

// The same for bfloat16 scales.
void halves_to_panels(const uint16_t* rows, int64_t count, int64_t groups, int64_t first_column,
                      uint16_t* panels) {
  for (int64_t column = first_column; column < first_column + count; ++column) {
    uint16_t* to = panels + column / kPanel * groups * kPanel + column % kPanel;
    for (int64_t group = 0; group < groups; ++group) to[group * kPanel] = *rows++;
  }
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

// Rows of one-byte codes to floats. `table` has the value of each code.
extern "C" void moe_jax_dequantize_rows(const uint8_t* codes, int64_t count, int64_t inputs,
                                        int64_t group, const float* table, const float* scales,
                                        float* __restrict values) {
  for (int64_t row = 0; row < count; ++row, codes += inputs, values += inputs) {
    for (int64_t start = 0; start < inputs; start += group, ++scales) {
      const int64_t end = std::min(start + group, inputs);
      for (int64_t i = start; i < end; ++i) values[i] = table[codes[i]] * *scales;
    }
  }
}

// Float rows to codes and bfloat16 scales in the plain layout. `floats` and `bytes` are scratch
// space for a row, and `bytes` has one more entry, which is zero.
extern "C" void moe_jax_quantize_rows(const std::byte* rows, int64_t dtype, int64_t count,
                                      int64_t inputs, int64_t bits, int64_t group, float* floats,
                                      int8_t* bytes, int8_t* __restrict codes, uint16_t* scales) {
  using namespace moe;
  const int64_t width = ceil_div(inputs * bits, 8);
  for (int64_t row = 0; row < count; ++row, codes += width, scales += ceil_div(inputs, group)) {
    kernels().to_float(rows + row * inputs * float_bytes(DType(dtype)), DType(dtype), inputs,
                       floats);
    kernels().quantize_weights(floats, inputs, group, bits, bits == 4 ? bytes : codes, scales);
    if (bits == 8) continue;
    for (int64_t i = 0; i < width; ++i) {
      codes[i] = int8_t((bytes[2 * i] & 15) | uint8_t(bytes[2 * i + 1]) << 4);
    }
  }
}

// Rows of codes in the plain layout, or of scales with `bits` 16 or 32, to columns of the CPU's
// layout.
extern "C" void moe_jax_pack_rows(const std::byte* rows, int64_t count, int64_t row_bytes,
                                  int64_t bits, int64_t first_column, void* panels) {
  using namespace moe;
  if (bits == 16) {
    return halves_to_panels(reinterpret_cast<const uint16_t*>(rows), count, row_bytes / 2,
                            first_column, static_cast<uint16_t*>(panels));
  }
  const auto copy = bits == 4 ? to_panels<true> : to_panels<false>;
  copy(rows, count, row_bytes, first_column, static_cast<uint32_t*>(panels));
}

#pragma GCC visibility pop
