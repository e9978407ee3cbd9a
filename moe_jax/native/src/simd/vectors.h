// Vector types of kLanes 32-bit lanes. The headers in this folder are written once and compiled
// per instruction set: a file in isa/ includes this one inside its own namespace, defines a few
// primitives, and then includes all.h.

#define MOE_INLINE inline __attribute__((always_inline))
#if defined(MOE_MODELS)  // These need to compile quickly, not to run quickly.
#define MOE_UNROLL
#define MOE_UNROLL_TWICE
#else
#define MOE_UNROLL _Pragma("GCC unroll 16")
#define MOE_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kPanelVectors = kPanel / kLanes;

template <class Value>
MOE_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
MOE_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

MOE_INLINE Floats splat(float x) { return x - Floats{}; }
MOE_INLINE Ints splat(int32_t x) { return x - Ints{}; }

// Takes an integer because the address may lie outside any buffer.
MOE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/3);
}

struct Add {
  template <class Vector>
  MOE_INLINE Vector operator()(Vector a, Vector b) const {
    return a + b;
  }
};

// Gives `b` if either is NaN.
struct Max {
  template <class Vector>
  MOE_INLINE Vector operator()(Vector a, Vector b) const {
    return a > b ? a : b;
  }
};
