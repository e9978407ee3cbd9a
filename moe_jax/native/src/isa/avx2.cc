// x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::avx2 {
namespace {

MOE_BEGIN_TARGET(MOE_AVX2)

#include "avx2_vectors.h"
#include "../simd/all.h"

struct ByteMultiply {
  MOE_INLINE static Shorts multiply(Shorts nibbles, Shorts codes) {
    return Shorts(_mm256_maddubs_epi16(__m256i(nibbles), __m256i(codes)));
  }
  MOE_INLINE static void add(Shorts& sum, Shorts products) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
  }
  MOE_INLINE static Ints sum_pairs(Shorts x) {
    return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
  }
};

void fill(Kernels& kernels) { fill_all<WideningDot<8>, NibbleDot<ByteMultiply>>(kernels); }

MOE_END_TARGET

const Registration registration({"avx2", /*rank=*/10, /*base=*/nullptr, x86::has_avx2, fill,
                                 /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::avx2

#endif
