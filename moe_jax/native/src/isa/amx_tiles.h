// AMX has eight tile registers, each of up to 16 rows of 64 bytes. Instructions name them by
// number.

constexpr int kAmxRows = 16, kAmxRowBytes = 64, kAmxTileBytes = kAmxRows * kAmxRowBytes;

// The shapes of the tiles, as the processor reads them. All are as large as can be at first.
struct alignas(64) AmxShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

#if defined(MOE_MODELS)
#include "models/amx.h"
#else

// These are assembly because GCC 12's intrinsics do not tell the optimizer what memory they touch.
MOE_INLINE void configure_tiles(const AmxShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
MOE_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
MOE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}
// The stride is in bytes.
template <int kTile>
MOE_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
MOE_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[m][n] += a[m][4k + i] * b[k][4n + i] over k and i, from int8 to int32.
template <int kSums, int kA, int kB>
MOE_INLINE void add_int8_tile_product() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}
// sums[m][n] += a[m][2k + i] * b[k][2n + i] over k and i, from bfloat16 to float32. It does not
// round as vdpbf16ps does.
template <int kSums, int kA, int kB>
MOE_INLINE void add_bfloat16_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

#endif

// Holds this thread's tiles for one kernel. Other libraries use XLA's threads between kernels, so
// no configuration can be relied on to last. Released tiles cost the system nothing to save.
struct AmxScope {
  MOE_INLINE explicit AmxScope(const AmxShapes& shapes = {}) { configure_tiles(shapes); }
  MOE_INLINE ~AmxScope() { release_tiles(); }
};
