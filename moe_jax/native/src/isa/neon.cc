// 64-bit Arm with the dot-product extension.
#if defined(__aarch64__)

#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "../kernels.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC push_options
#if !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")  // The assembler refuses sdot on earlier versions.
#endif
#endif

namespace moe::neon {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kTileRows = 5;  // With six, GCC spills sums.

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

// sdot multiplies four columns' four codes by the same four activations, and sums exactly in int32.
// Int4 codes stay offset by 8, as they are stored.
template <int kBits>
struct ByteDot {
  static constexpr int kSteps = 8 / kBits;
  static constexpr int kEncodedLineBytes = 4 * kSteps;
  static constexpr bool kNeedsOffset = kBits == 4;
  static constexpr int kShortSegment = 0;

  static int32_t encode(const int8_t* codes, int64_t lines, byte* encoded) {
    std::memcpy(encoded, codes, lines * kEncodedLineBytes);
    int32_t sum = 0;
    for (int64_t i = 0; kNeedsOffset && i < lines * kEncodedLineBytes; ++i) sum += codes[i];
    return 8 * sum;
  }

  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    const auto bytes = load<uint8x16_t>(line + vector * sizeof(Shorts));
    return Shorts(kBits == 8 ? bytes : step ? bytes >> 4 : bytes & 15);
  }

  // Taking one lane turns the broadcast of the activations into a plain load. This is assembly
  // because Clang before 16 hides the intrinsic unless the whole build has the extension, and
  // volatile because GCC would otherwise move so many loads ahead that sums spill.
  struct AddProducts {
    MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
      asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(Ints(codes)[0]));
    }
  };

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    const int64_t end = tile.offset + lines * kEncodedLineBytes;
    do {
      tile.template add_line<Ints>(sums, AddProducts{});
    } while (tile.offset != end);
  }
};

constexpr Kernels kKernels = make_kernels<ByteDot<8>, ByteDot<4>>("neon");

}  // namespace
}  // namespace moe::neon

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace moe::neon {
namespace {

bool supported() {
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

const InstructionSet registration(kKernels, /*rank=*/10, supported());

}  // namespace
}  // namespace moe::neon

#endif
