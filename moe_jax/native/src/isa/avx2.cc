// x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace moe::avx2 {
namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;

#include "../simd/vectors.h"

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

MOE_INLINE Words widen_halves(const void* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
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

// Stops the compiler from regrouping a chain of integer sums, which would spill the tile.
template <class Vector>
MOE_INLINE Vector pinned(Vector x) {
  asm volatile("" : "+x"(x));
  return x;
}

// vpmaddwd is exact for every int8 pair; vpmaddubsw would saturate.
MOE_INLINE Ints add_pair_products(Ints sum, Shorts a, Shorts b) {
  return pinned(sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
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

MOE_INLINE unsigned lane_mask(Ints x) { return _mm256_movemask_ps(__m256(x)); }

#include "../simd/all.h"

// Int4 weights as unsigned nibbles against int8 activations. vpmaddubsw cannot saturate on these,
// and eight of its results (each at most 2 * 15 * 128) still fit in int16.
struct NibbleDot {
  static constexpr int kEncodedLineBytes = 8;
  static constexpr int kExpandedLineBytes = 2 * kLineBytes;
  static constexpr int kWeightOffset = 8;
  static constexpr int kDirectRows = 4;
  static constexpr int kExpandedRows = 4;
  static constexpr int kLinesPerWidening = 4;

  static int32_t encode(const int8_t* codes, int64_t lines, byte* encoded) {
    std::memcpy(encoded, codes, 8 * lines);
    int32_t sum = 0;
    for (int64_t i = 0; i < 8 * lines; ++i) sum += codes[i];
    return sum;
  }

  static constexpr int kSteps = 2;
  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    return Shorts(load<UnsignedShorts>(line + vector * sizeof(Shorts)) >> 4 * step & 0x0f0f);
  }

  template <int kRows, bool kExpanded>
  MOE_INLINE static void accumulate(Cursor<kRows>& at, int64_t lines,
                                    Ints (&sums)[kRows][kPanelVectors]) {
    for (; lines >= kLinesPerWidening; lines -= kLinesPerWidening) {
      add_lines<kRows, kExpanded, kLinesPerWidening>(at, sums);
    }
    for (; lines > 0; --lines) add_lines<kRows, kExpanded, 1>(at, sums);
  }

  template <int kRows, bool kExpanded, int kLines>
  MOE_INLINE static void add_lines(Cursor<kRows>& at, Ints (&sums)[kRows][kPanelVectors]) {
    Shorts narrow[kRows][kPanelVectors] = {};
    MOE_UNROLL for (int line = 0; line < kLines; ++line) {
      MOE_UNROLL for (int step = 0; step < kSteps; ++step) {
        Shorts weights[kPanelVectors];
        load_weights<NibbleDot, kExpanded>(at.weights, step, weights);
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const __m256i codes = __m256i(at.activations(row, step));
          MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const __m256i products = _mm256_maddubs_epi16(__m256i(weights[v]), codes);
            narrow[row][v] = pinned(narrow[row][v] + Shorts(products));
          }
        }
      }
      at.template advance<NibbleDot, kExpanded>();
    }
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] += Ints(_mm256_madd_epi16(__m256i(narrow[row][v]), _mm256_set1_epi16(1)));
      }
    }
  }
};

constexpr Kernels kKernels = make_kernels<WideningDot<8>, NibbleDot>("avx2");

}  // namespace
}  // namespace moe::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace moe::avx2 {
namespace {

// Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
bool supported() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const InstructionSet registration(kKernels, /*rank=*/10, supported());

}  // namespace
}  // namespace moe::avx2

#endif
