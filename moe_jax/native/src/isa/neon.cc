// 64-bit Arm with the dot-product extension.
#if defined(__aarch64__)

#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "target.h"

namespace moe::neon {
namespace {

#if defined(__clang__)
MOE_BEGIN_TARGET("dotprod")
#elif !defined(__ARM_FEATURE_DOTPROD)
MOE_BEGIN_TARGET("arch=armv8.2-a+dotprod")  // The assembler refuses sdot on earlier versions.
#else
#pragma GCC push_options
#endif

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kTileRows = 5;  // With six, GCC spills sums.
constexpr bool kFusesMultiplyAdd = true;

#include "../simd/vectors.h"

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

MOE_INLINE Words widen_halves(const void* from) { return Words(vmovl_u16(load<uint16x4_t>(from))); }
MOE_INLINE Floats load_codes(const void* from) {
  const int16x8_t shorts = vmovl_s8(int8x8_t(vdup_n_s32(load<int32_t>(from))));
  return Floats(vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))));
}
MOE_INLINE void store_halves(void* to, Words x) { store(to, vmovn_u32(uint32x4_t(x))); }
MOE_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(int32x4_t(x));
  store(to, vget_lane_s32(int32x2_t(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

MOE_INLINE Floats load_float16(const void* from) {
  return Floats(vcvt_f32_f16(load<float16x4_t>(from)));
}
MOE_INLINE void store_float16(void* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }

// No instruction has a memory operand, so a loaded vector stays in its register anyway.
template <class Vector>
MOE_INLINE void keep_in_register(Vector&) {}

MOE_INLINE void transpose(Floats (&x)[kLanes]) {
  MOE_UNROLL for (int round = 0; round < 2; ++round) {
    const float32x4x2_t low = vzipq_f32(float32x4_t(x[0]), float32x4_t(x[2]));
    const float32x4x2_t high = vzipq_f32(float32x4_t(x[1]), float32x4_t(x[3]));
    x[0] = Floats(low.val[0]), x[1] = Floats(low.val[1]);
    x[2] = Floats(high.val[0]), x[3] = Floats(high.val[1]);
  }
}

template <class Vector, class Combine>
MOE_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(vextq_u32(uint32x4_t(x), uint32x4_t(x), 2)));
  return combine(x, Vector(vrev64q_u32(uint32x4_t(x))))[0];
}

// WideningDot names this, but ByteDot takes its place here.
template <class Vector>
void add_pair_products(Ints& sum, Vector a, Vector b);

#include "../simd/all.h"

// Taking one lane turns the broadcast of the activations into a plain load. This is assembly
// because Clang before 16 hides the intrinsic unless the whole build has the extension, and
// volatile because GCC would otherwise move so many loads ahead that sums spill.
struct AddByteProducts {
  static constexpr bool kIsUnsigned = false;
  MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(Ints(codes)[0]));
  }
};

void fill(Kernels& kernels) {
  fill_all<ByteDot<8, AddByteProducts>, ByteDot<4, AddByteProducts>>(kernels);
}

MOE_END_TARGET

bool is_supported() {
#if defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP, which old headers lack
  return getauxval(AT_HWCAP) & kDotProduct;
#elif defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#else
  return false;
#endif
}

const Registration registration({"neon", /*rank=*/10, /*base=*/nullptr, is_supported, fill,
                                 /*has_run_on_hardware=*/false});

}  // namespace
}  // namespace moe::neon

#endif
