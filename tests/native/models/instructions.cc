#include "instructions.h"

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

// Registers need no checking, and would be slow with it.
#define ARITHMETIC __attribute__((no_sanitize_address, target("avx2,fma")))

namespace moe::model {
namespace {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64, kLanes = kRowBytes / 4;

struct Tile {
  int rows, row_bytes;
  int8_t data[kRows][kRowBytes];
};

thread_local bool is_configured = false;
thread_local Tile tiles[kTiles];
enum Broken { kNothing, kVpdpbusd, kVdpbf16ps, kTdpbssd, kTdpbf16ps } broken = kNothing;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("AMX model: ") + rule);
}

Tile& usable(int tile) {
  require(is_configured, "this thread's tiles are not configured");
  require(tile >= 0 && tile < kTiles && tiles[tile].rows > 0, "the tile has no shape");
  require(tiles[tile].row_bytes % 4 == 0, "a tile's rows are not whole words");
  return tiles[tile];
}

void check_product(int sums, int a, int b) {
  require(sums != a && sums != b && a != b, "a product needs three different tiles");
  require(usable(sums).rows == usable(a).rows && usable(sums).row_bytes == usable(b).row_bytes &&
              usable(a).row_bytes == 4 * usable(b).rows,
          "the shapes of a product's tiles do not fit together");
}

template <class T>
ARITHMETIC inline T read(const void* values, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(values) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
ARITHMETIC inline void write(void* values, int index, T value) {
  std::memcpy(static_cast<char*>(values) + index * sizeof(T), &value, sizeof(T));
}

// The bfloat16 instructions take subnormals for zero, and give none.
ARITHMETIC inline float flushed(float x) {
  const uint32_t bits = read<uint32_t>(&x, 0), kept = bits & 0x7f800000 ? bits : bits & 0x80000000;
  return read<float>(&kept, 0);
}

// `half` is 0 for the low bfloat16 values of the words, and 1 for the high ones.
ARITHMETIC inline float add_product(float sum, uint32_t a, uint32_t b, int half) {
  const uint32_t x = a >> 16 * half << 16, y = b >> 16 * half << 16;
  return flushed(
      __builtin_fmaf(flushed(read<float>(&x, 0)), flushed(read<float>(&y, 0)), flushed(sum)));
}

template <class Byte>
ARITHMETIC inline int32_t dot_bytes(uint32_t a, uint32_t signed_bytes) {
  int32_t sum = 0;
  for (int i = 0; i < 32; i += 8) sum += Byte(a >> i) * int8_t(signed_bytes >> i);
  return sum;
}

}  // namespace

ARITHMETIC void vpdpbusd(void* __restrict sums, const void* a, const void* b, int lanes) {
  for (int n = 0; n < lanes; ++n) {
    const int32_t dot = dot_bytes<uint8_t>(read<uint32_t>(a, n), read<uint32_t>(b, n));
    write<uint32_t>(sums, n, read<uint32_t>(sums, n) + dot + (broken == kVpdpbusd));
  }
}

ARITHMETIC void vdpbf16ps(void* __restrict sums, const void* a, const void* b, int lanes) {
  for (int n = 0; n < lanes; ++n) {
    const uint32_t x = read<uint32_t>(a, n), y = read<uint32_t>(b, n);
    write(sums, n,
          add_product(add_product(read<float>(sums, n), x, y, 1), x, y, broken == kVdpbf16ps));
  }
}

void ldtilecfg(const void* config) {
  require(!is_configured, "the tiles were not released");
  uint8_t bytes[64];
  std::memcpy(bytes, config, sizeof bytes);
  require(bytes[0] == 1, "the palette must be 1");
  for (int i = 1; i < 16; ++i) require(bytes[i] == 0, "a reserved byte is set");
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(rows <= (i < kTiles ? kRows : 0) && row_bytes <= kRowBytes, "a tile is too large");
    require((rows == 0) == (row_bytes == 0), "a tile has half of a shape");
    if (i < kTiles) tiles[i] = {rows, row_bytes, {}};
  }
  is_configured = true;
}

void tilerelease() { is_configured = false; }

void tilezero(int tile) { std::memset(usable(tile).data, 0, sizeof(Tile::data)); }

void tileloadd(int tile, const void* from, int64_t stride) {
  Tile& to = usable(tile);
  for (int row = 0; row < to.rows; ++row) {
    std::memcpy(to.data[row], static_cast<const char*>(from) + row * stride, to.row_bytes);
  }
}

void tilestored(int tile, void* to, int64_t stride) {
  const Tile& from = usable(tile);
  for (int row = 0; row < from.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, from.data[row], from.row_bytes);
  }
}

// Both products work on whole rows. What they leave beyond a narrow tile's edge is never stored.
ARITHMETIC void tdpbssd(int sums, int a, int b) {
  check_product(sums, a, b);
  Tile &to = tiles[sums], &left = tiles[a], &right = tiles[b];
  for (int m = 0; m < to.rows; ++m) {
    uint32_t row[kLanes];
    std::memcpy(row, to.data[m], kRowBytes);
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < kLanes; ++n) {
        row[n] +=
            dot_bytes<int8_t>(read<uint32_t>(left.data[m], k), read<uint32_t>(right.data[k], n));
      }
    }
    row[0] += broken == kTdpbssd;
    std::memcpy(to.data[m], row, kRowBytes);
  }
}

// The even and the odd products are summed apart, from zero, and only then added to the tile.
ARITHMETIC void tdpbf16ps(int sums, int a, int b) {
  check_product(sums, a, b);
  Tile &to = tiles[sums], &left = tiles[a], &right = tiles[b];
  for (int m = 0; m < to.rows; ++m) {
    float even[kLanes] = {}, odd[kLanes] = {};
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < kLanes; ++n) {
        const uint32_t x = read<uint32_t>(left.data[m], k), y = read<uint32_t>(right.data[k], n);
        even[n] = add_product(even[n], x, y, broken == kTdpbf16ps);
        odd[n] = add_product(odd[n], x, y, 1);
      }
    }
    for (int n = 0; n < kLanes; ++n) {
      write(to.data[m], n,
            flushed(flushed(read<float>(to.data[m], n)) + flushed(even[n] + odd[n])));
    }
  }
}

// Makes an instruction give wrong results from now on.
extern "C" __attribute__((visibility("default"))) void moe_jax_break_model(const char* name) {
  const std::string wanted = name;
  broken = wanted == "vpdpbusd"    ? kVpdpbusd
           : wanted == "vdpbf16ps" ? kVdpbf16ps
           : wanted == "tdpbssd"   ? kTdpbssd
           : wanted == "tdpbf16ps" ? kTdpbf16ps
                                   : kNothing;
}

}  // namespace moe::model
