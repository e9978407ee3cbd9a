// AVX-512 with VNNI: Cascade Lake and Ice Lake.
#if defined(__x86_64__)

#include "x86.h"

namespace moe::avx512_vnni {
namespace {

MOE_BEGIN_TARGET(MOE_AVX512)

#include "avx512_vectors.h"
#include "../simd/all.h"

void fill(Kernels& kernels) {
  using Int8Dot = ByteDot<8, AddByteProducts>;
  using Int4Dot = ByteDot<4, AddByteProducts>;
  fill_integers<Int8Dot, Int4Dot>(kernels);
  if (x86::is_zen5_or_later()) {  // It reads memory fastest in few streams.
    kernels.int8.multiply = multiply_integers<Int8Dot, Source::kPaired>;
    kernels.int4.multiply = multiply_integers<Int4Dot, Source::kPaired>;
  }
}

MOE_END_TARGET

const Registration registration({"avx512_vnni", /*rank=*/21, /*base=*/"avx512",
                                 x86::has_avx512_vnni, fill,
                                 /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::avx512_vnni

#endif
