// The primitives of AVX-512, for it and the sets that extend it.

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kTileRows = 6;
constexpr bool kFusesMultiplyAdd = true;

#include "../simd/vectors.h"

#if defined(MOE_MODELS)
#include "models/avx512.h"
#else

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MOE_INLINE Words widen_halves(const void* from) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
MOE_INLINE Floats load_codes(const void* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
MOE_INLINE void store_halves(void* to, Words x) { store(to, _mm512_cvtepi32_epi16(__m512i(x))); }
MOE_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

MOE_INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
MOE_INLINE void store_float16(void* to, Floats x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Stops the compiler from loading a vector again for each use.
template <class Vector>
MOE_INLINE void keep_in_register(Vector& x) {
  asm("" : "+v"(x));
}

MOE_INLINE void add_pair_products(Ints& sum, Shorts a, Shorts b) {
  const Ints products = Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
}

MOE_INLINE void transpose(Floats (&x)[kLanes]) {
  Floats y[kLanes];
  MOE_UNROLL for (int i = 0; i < kLanes; i += 2) {
    y[i] = _mm512_unpacklo_ps(x[i], x[i + 1]);
    y[i + 1] = _mm512_unpackhi_ps(x[i], x[i + 1]);
  }
  MOE_UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int source = i / 4 * 4 + i % 4 / 2;
    x[i] = _mm512_shuffle_ps(y[source], y[source + 2], 0x44);
    x[i + 1] = _mm512_shuffle_ps(y[source], y[source + 2], 0xee);
  }
  MOE_UNROLL for (int i = 0; i < 8; ++i) {
    const int first = i / 4 * 8 + i % 4;
    y[first] = _mm512_shuffle_f32x4(x[first], x[first + 4], 0x88);
    y[first + 4] = _mm512_shuffle_f32x4(x[first], x[first + 4], 0xdd);
  }
  MOE_UNROLL for (int i = 0; i < 8; ++i) {
    x[i] = _mm512_shuffle_f32x4(y[i], y[i + 8], 0x88);
    x[i + 8] = _mm512_shuffle_f32x4(y[i], y[i + 8], 0xdd);
  }
}

template <class Vector, class Combine>
MOE_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm512_shuffle_f32x4(__m512(x), __m512(x), 0x4e)));
  x = combine(x, Vector(_mm512_shuffle_f32x4(__m512(x), __m512(x), 0xb1)));
  x = combine(x, Vector(_mm512_permute_ps(__m512(x), 0x4e)));
  return combine(x, Vector(_mm512_permute_ps(__m512(x), 0xb1)))[0];
}

struct ByteMultiply {
  MOE_INLINE static Shorts multiply(Shorts weights, Shorts codes) {
    return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(codes)));
  }
  MOE_INLINE static void add(Shorts& sum, Shorts products) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(products));
  }
  MOE_INLINE static unsigned nonzero_lanes(Shorts x) {
    return _mm512_test_epi32_mask(__m512i(x), __m512i(x));
  }
  MOE_INLINE static Ints sum_pairs(Shorts x) {
    return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
  }
};

// VNNI.
struct AddByteProducts {
  static constexpr bool kIsUnsigned = true;  // of the weights
  MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
  }
};

// BF16. Each lane of `a` and `b` holds two bfloat16 values. Adds the high ones' product and then
// the low ones', rounding after each. Subnormals count as zero.
MOE_INLINE void add_bfloat16_products(Floats& sum, Words a, Words b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

#endif
