// The primitives of AVX2, for it and the sets that extend it.

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kTileRows = 6;
constexpr bool kFusesMultiplyAdd = true;

#include "../simd/vectors.h"

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

MOE_INLINE Words widen_halves(const void* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
MOE_INLINE Floats load_codes(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
MOE_INLINE __m128i low_half(__m256i x) { return _mm256_castsi256_si128(x); }
MOE_INLINE __m128i high_half(__m256i x) { return _mm256_extracti128_si256(x, 1); }
MOE_INLINE void store_halves(void* to, Words x) {
  store(to, _mm_packus_epi32(low_half(__m256i(x)), high_half(__m256i(x))));
}
MOE_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(low_half(__m256i(x)), high_half(__m256i(x)));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

MOE_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MOE_INLINE void store_float16(void* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Stops the compiler from loading a vector again for each use.
template <class Vector>
MOE_INLINE void keep_in_register(Vector& x) {
  asm("" : "+x"(x));
}

// vpmaddwd is exact for every int8 pair, where vpmaddubsw would saturate. Given intrinsics, the
// compiler regroups the chain of sums and spills the tile; assembly keeps each in its register.
MOE_INLINE void add_pair_products(Ints& sum, Shorts a, Shorts b) {
  const Ints products = Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
}

MOE_INLINE void transpose(Floats (&x)[kLanes]) {
  Floats pairs[kLanes], quads[kLanes];
  MOE_UNROLL for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  }
  MOE_UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int source = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0xee);
  }
  MOE_UNROLL for (int i = 0; i < 4; ++i) {
    x[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

template <class Vector, class Combine>
MOE_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0x4e)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0xb1)))[0];
}

// AVX-VNNI. Without the prefix, the assembler would choose AVX-512's encoding.
struct AddByteProducts {
  static constexpr bool kIsUnsigned = true;  // of the weights
  MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
#if defined(MOE_MODELS)
    sum = model::applied(model::vpdpbusd, sum, weights, codes);
#else
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(codes));
#endif
  }
};
