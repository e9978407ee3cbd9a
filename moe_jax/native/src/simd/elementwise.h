// Float formats, the exponential, and loops over one row.

struct Float32 {
  static constexpr int64_t kBytes = 4;
  MOE_INLINE static Floats read(const void* from) { return load<Floats>(from); }
  MOE_INLINE static void write(void* to, Floats x) { store(to, x); }
};

struct BFloat16 {
  static constexpr int64_t kBytes = 2;
  MOE_INLINE static Floats read(const void* from) { return Floats(widen_halves(from) << 16); }
  MOE_INLINE static Words round(Floats x) {
    const Words nearest_even = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
    return x == x ? nearest_even : Words{} + 0x7fc0;
  }
  MOE_INLINE static void write(void* to, Floats x) { store_halves(to, round(x)); }
};

struct Float16 {
  static constexpr int64_t kBytes = 2;
  MOE_INLINE static Floats read(const void* from) { return load_float16(from); }
  MOE_INLINE static void write(void* to, Floats x) { store_float16(to, x); }
};

template <class Body>
MOE_INLINE void with_format(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// Reads up to a vector's worth of the `left` values, and zeros after them.
template <class Format = Float32>
MOE_INLINE Floats read_some(const void* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return Format::read(from);
  Floats padded{};
  if (left > 0) std::memcpy(&padded, from, left * Format::kBytes);
  return Format::read(&padded);
}

template <class Format = Float32>
MOE_INLINE void write_some(void* to, Floats x, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return Format::write(to, x);
  Floats padded;
  Format::write(&padded, x);
  std::memcpy(to, &padded, left * Format::kBytes);
}

// Calls body(index, values left) per vector. For whole vectors the second is a constant, so that
// the loop has none of the edge's code.
template <class Body>
MOE_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, std::integral_constant<int64_t, kLanes>{});
  if (i < count) body(i, count - i);
}

// Adding 1.5 * 2^23 rounds to the nearest even integer and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;
MOE_INLINE Ints rounded_bits(Floats shifted) {
  return Ints(Words(shifted) - Words(splat(kRounder)));
}

// Within two units in the last place. Underflow gives zero, and NaN stays NaN.
MOE_INLINE Floats exponential(Floats x) {
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Floats power = shifted - kRounder;
  Floats rest = multiply_add(power, splat(-0.693359375f), x);  // ln 2 in two parts
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  Floats series = splat(1 / 5040.f);
  MOE_UNROLL for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Floats result = series * Floats((Words(rounded_bits(shifted)) + 127) << 23);
  return x < -87.3f ? Floats{} : x > 88.3f ? splat(kInfinity) : result;
}

MOE_INLINE Floats logistic(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

void to_float(const byte* from, DType dtype, int64_t count, float* to) {
  with_format(dtype, [=](auto format) {
    using Format = decltype(format);
    for_vectors(count, [=](int64_t i, auto left) {
      write_some(to + i, read_some<Format>(from + i * Format::kBytes, left), left);
    });
  });
}

void from_float(const float* from, int64_t count, DType dtype, byte* to) {
  with_format(dtype, [=](auto format) {
    using Format = decltype(format);
    for_vectors(count, [=](int64_t i, auto left) {
      write_some<Format>(to + i * Format::kBytes, read_some(from + i, left), left);
    });
  });
}

// Returns the scale.
MOE_INLINE float quantize_group(const float* x, int64_t count, int8_t* codes) {
  Ints largest{};  // compared as integers, NaN is above everything and cannot get lost
  for_vectors(count, [&](int64_t i, auto left) {
    largest = Max{}(largest, Ints(read_some(x + i, left)) & 0x7fffffff);
  });
  const int32_t bits = reduce(largest, Max{});
  const float amax = load<float>(&bits);
  if (!(amax >= 0x1p-100f && amax < kInfinity)) {
    std::fill_n(codes, count, 0);
    return amax < kInfinity ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  const float factor = 127 / amax;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_bytes(codes + i, rounded_bits(load<Floats>(x + i) * factor + kRounder));
  }
  for (; i < count; ++i) codes[i] = int8_t(x[i] * factor + kRounder - kRounder);
  return 1 / factor;
}

void quantize(const float* x, int64_t count, int64_t group, int8_t* codes, float* scales) {
  int64_t i = 0;
  for (; group == kRegularSegment && i + group <= count; i += group) {
    *scales++ = quantize_group(x + i, kRegularSegment, codes + i);
  }
  for (; i < count; i += group) {
    *scales++ = quantize_group(x + i, std::min(group, count - i), codes + i);
  }
}

void add_scaled(const float* x, float factor, int64_t count, float* sum) {
  for_vectors(count, [=](int64_t i, auto left) {
    write_some(sum + i, read_some(x + i, left) * factor + read_some(sum + i, left), left);
  });
}

void swiglu(const float* gate, const float* up, int64_t count, float* out) {
  for_vectors(count, [=](int64_t i, auto left) {
    const Floats x = read_some(gate + i, left);
    write_some(out + i, x * logistic(x) * read_some(up + i, left), left);
  });
}
