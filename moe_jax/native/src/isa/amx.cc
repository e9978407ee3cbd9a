// AMX for int8 and bfloat16: Intel Xeon from Sapphire Rapids on, under Linux.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::amx {
namespace {

MOE_BEGIN_TARGET(MOE_AVX512)

#include "avx512_vectors.h"
#include "amx_tiles.h"
#include "../simd/all.h"
#include "../simd/amx_integer_product.h"
#include "../simd/bfloat16.h"
#include "../simd/bfloat16/amx_pair_tiles.h"

void fill(Kernels& kernels) {
  AmxProduct<ByteDot<8, AddByteProducts>>::replace(kernels.int8);
  AmxProduct<ByteDot<4, AddByteProducts>>::replace(kernels.int4);
  fill_bfloat16<AmxPairTiles>(kernels);
}

MOE_END_TARGET

const Registration registration({"amx", /*rank=*/23, /*base=*/"avx512_bf16", x86::has_amx, fill,
                                 /*has_run_on_hardware=*/false});

}  // namespace
}  // namespace moe::amx

#endif
