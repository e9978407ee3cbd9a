#include <vector>

#include "arithmetic.h"

namespace moe {
namespace {

// Interleaves four rows of row-major bytes, kRun at a time. In those, int4 codes 2k and 2k + 1
// share a byte.
template <int kRun>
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
    for (int i = 0; i < 4; ++i) {
      line[i / kRun * kRun * kPanel + kRun * c + i % kRun] = byte{bytes[i][c]};
    }
  }
}

// Packs columns of row-major weights into panels, reading whole runs of each row.
void pack_panels(const Weights& w, const Kernels& simd, int64_t expert, int64_t column,
                 int64_t width, byte* codes, float* scales) {
  constexpr int64_t kRowsAhead = 16;
  const int64_t lines = w.lines(), groups = w.groups();
  const int64_t rows = ceil_div(w.inputs * w.bits, 8), padded = round_up(width, kPanel);
  const byte* source = w.values.at(expert * rows * w.outputs + column);
  std::vector<uint8_t> staged(4 * padded);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t i = 0, row = 4 * line; i < 4; ++i, ++row) {
      for (int64_t c = 0; c < width && row + kRowsAhead < rows; c += kCacheLine) {
        __builtin_prefetch(source + (row + kRowsAhead) * w.outputs + c);
      }
      // Past the last row, any codes will do: they meet activations of zero.
      if (row < rows) std::memcpy(&staged[i * padded], source + row * w.outputs, width);
    }
    for (int64_t c = 0; c < padded; c += kPanel) {
      byte* to = codes + (c / kPanel * lines + line) * kLineBytes;
      w.is_integer ? pack_line<4>(&staged[c], padded, w.bits, to)
                   : pack_line<2>(&staged[c], padded, w.bits, to);
    }
  }
  std::fill_n(scales, groups * padded, 0.0f);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t row = (expert * groups + group) * w.outputs + column;
    for (int64_t c = 0; c < width; c += kPanel) {
      simd.to_float(w.scales.at(row + c), w.scales.dtype, std::min(kPanel, width - c),
                    scales + c * groups + group * kPanel);
    }
  }
}

}  // namespace

Strip::Strip(const Weights& w, const Kernels& simd, int64_t expert, int64_t column, int64_t width)
    : own_codes_(w.is_packed ? 0 : ceil_div(width, kPanel) * w.lines() * kLineBytes),
      own_scales_(w.is_packed ? 0 : round_up(width, kPanel) * w.groups()) {
  if (w.is_packed) {
    const int64_t first = expert * ceil_div(w.outputs, kPanel) + column / kPanel;
    codes = w.values.data + first * w.lines() * kLineBytes;
    group_bytes = kPanel * w.scales.item_bytes;
    scales = w.scales.data + first * w.groups() * group_bytes;
    return;
  }
  pack_panels(w, simd, expert, column, width, own_codes_.get(), own_scales_.get());
  codes = own_codes_.get();
  group_bytes = kPanel * sizeof(float);
  scales = reinterpret_cast<const byte*>(own_scales_.get());
}

}  // namespace moe
