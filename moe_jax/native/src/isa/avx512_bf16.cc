// AVX-512 with VNNI and BF16: Cooper Lake, and AMD from Zen 4 on.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::avx512_bf16 {
namespace {

MOE_BEGIN_TARGET(MOE_AVX512)

#include "avx512_vectors.h"
#include "../simd/all.h"
#include "../simd/bfloat16.h"

void fill(Kernels& kernels) { fill_bfloat16<VectorPairTiles>(kernels); }

MOE_END_TARGET

const Registration registration({"avx512_bf16", /*rank=*/22, /*base=*/"avx512_vnni",
                                 x86::has_avx512_bf16, fill,
                                 /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::avx512_bf16

#endif
