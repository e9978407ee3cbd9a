// AVX2 with AVX-VNNI: Intel Core from Alder Lake on.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::avx_vnni {
namespace {

MOE_BEGIN_TARGET(MOE_AVX2)

#include "avx2_vectors.h"
#include "../simd/all.h"

void fill(Kernels& kernels) {
  fill_integers<ByteDot<8, AddByteProducts>, ByteDot<4, AddByteProducts>>(kernels);
}

MOE_END_TARGET

const Registration registration({"avx_vnni", /*rank=*/11, /*base=*/"avx2", x86::has_avx_vnni, fill,
                                 /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::avx_vnni

#endif
