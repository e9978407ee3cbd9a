// The primitives of isa/avx512_vectors.h, on AVX2 and the models.

// Out of line, so that the kernels compile quickly. Registers need no checking.
#define MOE_ON_REGISTERS __attribute__((noinline, no_sanitize_address, unused))

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Codes = int8_t __attribute__((vector_size(kLanes)));

// Vectors as halves that AVX2 can take.
union SplitFloats {
  Floats whole;
  __m256 half[2];
};
union SplitShorts {
  Shorts whole;
  __m256i half[2];
};
union SplitHalves {
  Halves whole;
  __m128i half[2];
};

MOE_ON_REGISTERS Floats multiply_add(Floats a, Floats b, Floats c) {
  SplitFloats x{a}, y{b}, z{c};
  for (int i = 0; i < 2; ++i) z.half[i] = _mm256_fmadd_ps(x.half[i], y.half[i], z.half[i]);
  return z.whole;
}

MOE_INLINE Words widen_halves(const void* from) {
  return __builtin_convertvector(load<Halves>(from), Words);
}
__attribute__((noinline, unused)) Floats load_codes(const void* from) {
  return __builtin_convertvector(load<Codes>(from), Floats);
}
MOE_INLINE void store_halves(void* to, Words x) { store(to, __builtin_convertvector(x, Halves)); }
MOE_INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Codes)); }

MOE_INLINE Floats load_float16(const void* from) {
  const SplitHalves x{load<Halves>(from)};
  SplitFloats y;
  for (int i = 0; i < 2; ++i) y.half[i] = _mm256_cvtph_ps(x.half[i]);
  return y.whole;
}
MOE_INLINE void store_float16(void* to, Floats values) {
  const SplitFloats x{values};
  SplitHalves y;
  for (int i = 0; i < 2; ++i) y.half[i] = _mm256_cvtps_ph(x.half[i], _MM_FROUND_TO_NEAREST_INT);
  store(to, y.whole);
}

template <class Vector>
MOE_INLINE void keep_in_register(Vector&) {}

MOE_ON_REGISTERS Ints pair_products(Shorts a, Shorts b) {
  SplitShorts x{a}, y{b};
  for (int i = 0; i < 2; ++i) x.half[i] = _mm256_madd_epi16(x.half[i], y.half[i]);
  return Ints(x.whole);
}
MOE_INLINE void add_pair_products(Ints& sum, Shorts a, Shorts b) {
  sum = Ints(Words(sum) + Words(pair_products(a, b)));
}

MOE_ON_REGISTERS void transpose(Floats (&x)[kLanes]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float lower = x[i][j];
      x[i][j] = x[j][i], x[j][i] = lower;
    }
  }
}

template <class Vector, class Combine>
MOE_ON_REGISTERS auto reduce(Vector x, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vector partners = x;
    for (int i = 0; i < kLanes; ++i) partners[i] = x[i ^ distance];
    x = combine(x, partners);
  }
  return x[0];
}

struct ByteMultiply {
  MOE_ON_REGISTERS static Shorts multiply(Shorts weights, Shorts codes) {
    SplitShorts x{weights}, y{codes};
    for (int i = 0; i < 2; ++i) x.half[i] = _mm256_maddubs_epi16(x.half[i], y.half[i]);
    return x.whole;
  }
  MOE_INLINE static void add(Shorts& sum, Shorts products) { sum += products; }
  MOE_ON_REGISTERS static unsigned nonzero_lanes(Shorts x) {
    unsigned mask = 0;
    for (int i = 0; i < kLanes; ++i) mask |= (Words(x)[i] != 0) << i;
    return mask;
  }
  MOE_INLINE static Ints sum_pairs(Shorts x) { return pair_products(x, Shorts{} + 1); }
};

struct AddByteProducts {
  static constexpr bool kIsUnsigned = true;
  MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
    sum = model::applied(model::vpdpbusd, sum, weights, codes);
  }
};

MOE_INLINE void add_bfloat16_products(Floats& sum, Words a, Words b) {
  sum = model::applied(model::vdpbf16ps, sum, a, b);
}
