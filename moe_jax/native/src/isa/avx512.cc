// x86-64 with AVX-512 F, BW, DQ and VL.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::avx512 {
namespace {

MOE_BEGIN_TARGET(MOE_AVX512)

#include "avx512_vectors.h"
#include "../simd/all.h"

void fill(Kernels& kernels) { fill_all<PairDot<ByteMultiply>, NibbleDot<ByteMultiply>>(kernels); }

MOE_END_TARGET

const Registration registration({"avx512", /*rank=*/20, /*base=*/nullptr, x86::has_avx512, fill,
                                 /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::avx512

#endif
