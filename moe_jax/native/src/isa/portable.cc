// Any little-endian processor: 128-bit compiler vectors, which become SSE2, NEON or plain code.
#include "../instruction_sets.h"

namespace moe::portable {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kTileRows = 2;
constexpr bool kFusesMultiplyAdd = false;

#include "../simd/vectors.h"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

MOE_INLINE Words widen_halves(const void* from) {
  return __builtin_convertvector(load<Halves>(from), Words);
}
// Each lane moves its own byte to the top, because compilers widen signed bytes one at a time.
MOE_INLINE Floats load_codes(const void* from) {
  const Words raised = load<uint32_t>(from) * Words{1 << 24, 1 << 16, 1 << 8, 1};
  return __builtin_convertvector(Ints(raised) >> 24, Floats);
}
MOE_INLINE void store_halves(void* to, Words x) { store(to, __builtin_convertvector(x, Halves)); }
MOE_INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Bytes)); }

MOE_INLINE Floats load_float16(const void* from) {
  const Words half = widen_halves(from);
  const Words magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23);
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

MOE_INLINE void store_float16(void* to, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Float32 steps by 2^-24 just above one half, exactly as float16's subnormals do.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  Words half = magnitude < (113u << 23) ? subnormal : normal;
  half = magnitude >= (143u << 23) ? Words{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
  store_halves(to, half | (Words(x) >> 16 & 0x8000));
}

template <class Vector>
MOE_INLINE void keep_in_register(Vector&) {}

// Both factors fit in eight bits, so their product fits in sixteen.
MOE_INLINE void add_pair_products(Ints& sum, Shorts a, Shorts b) {
  const Words products = Words(a * b);
  sum += (Ints(products << 16) >> 16) + (Ints(products) >> 16);
}

MOE_INLINE void transpose(Floats (&x)[kLanes]) {
  const Floats a = x[0], b = x[1], c = x[2], d = x[3];
  MOE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = Floats{a[i], b[i], c[i], d[i]};
}

template <class Vector, class Combine>
MOE_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector{x[2], x[3], x[0], x[1]});
  return combine(x, Vector{x[1], x[0], x[3], x[2]})[0];
}

#include "../simd/all.h"

void fill(Kernels& kernels) { fill_all<WideningDot<8>, WideningDot<4>>(kernels); }

const Registration registration({"portable", /*rank=*/0, /*base=*/nullptr, [] { return true; },
                                 fill, /*has_run_on_hardware=*/true});

}  // namespace
}  // namespace moe::portable
