// Quantizes a checkpoint's weights, to the bits that moe_jax/quant/weight_quantizer.py gives. That
// file explains the method.

constexpr int16_t kExtremeEighths[] = {57, 63, 66, 70};

// The value of largest magnitude, the negative one of two. NaN is above everything.
MOE_INLINE float extreme_of(const float* x, int64_t count) {
  Words largest{};  // with the sign moved to the lowest bit
  for_vectors(count, [&](int64_t i, auto left) {
    const Words bits = Words(read_some(x + i, left));
    largest = Max{}(largest, bits << 1 | bits >> 31);
  });
  const uint32_t key = reduce(Ints(largest) ^ INT32_MIN, Max{}) ^ INT32_MIN;
  const uint32_t bits = key >> 1 | key << 31;
  return load<float>(&bits);
}

MOE_INLINE float int4_scale(const float* x, int64_t count, float extreme) {
  constexpr int kCandidates = sizeof kExtremeEighths / sizeof(int16_t), kChunk = 32;
  const float factor = -2048 / extreme;
  int32_t products[kCandidates] = {}, squares[kCandidates] = {};
  for (int64_t start = 0; start < count; start += kChunk) {
    int16_t fixed[kChunk];
    MOE_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      const Floats shifted = read_some(x + start + i, count - start - i) * factor + kRounder;
      store_halves(fixed + i, Words(rounded_bits(shifted)) & 0xffff);
    }
    MOE_UNROLL for (int c = 0; c < kCandidates; ++c) {
      // Left rolled, and with every step in 16 bits, this is vectorized into 16-bit products.
      const int16_t multiplier = kExtremeEighths[c] << 8;
      int32_t product = 0, square = 0;
      _Pragma("GCC unroll 1") for (int i = 0; i < kChunk; ++i) {
        int16_t code = int16_t(int16_t(fixed[i] * multiplier >> 16) + 32) >> 6;
        code = code < -8 ? int16_t(-8) : code;
        code = code > 7 ? int16_t(7) : code;
        product += fixed[i] * code;
        square += code * code;
      }
      products[c] += product;
      squares[c] += square;
    }
  }
  float best_fit = 0, best_step = 0;
  MOE_UNROLL for (int c = 0; c < kCandidates; ++c) {
    const float step = float(products[c]) / float(squares[c]), fit = step * float(products[c]);
    // Which candidate wins is unpredictable, so this must not branch.
    best_step = (splat(fit) > splat(best_fit) ? splat(step) : splat(best_step))[0];
    best_fit = Max{}(fit, best_fit);
  }
  return extreme * (best_step * (-1.0f / 2048));
}

// `count` is a multiple of `size`.
MOE_INLINE void quantize_weight_groups(const float* x, int64_t count, int64_t size, int64_t bits,
                                       int8_t* codes, uint16_t* scales) {
  for (int64_t start = 0, index = 0; start < count; start += size, ++index) {
    const float extreme = extreme_of(x + start, size), amax = std::abs(extreme);
    float scale = amax < kInfinity ? 0 : std::numeric_limits<float>::quiet_NaN();
    if (amax >= 0x1p-100f && amax < kInfinity) {
      scale = bits == 4 ? int4_scale(x + start, size, extreme) : amax * (1.0f / 127);
    }
    scales[index] = BFloat16::round(splat(scale))[0];
  }
  const Floats low = splat(bits == 4 ? -8.0f : -127.0f), high = splat(bits == 4 ? 7.0f : 127.0f);
  for (int64_t start = 0; start < count; start += size, ++scales) {
    const uint32_t widened = uint32_t(*scales) << 16;
    const float scale = load<float>(&widened), factor = 1 / scale;
    if (!(std::abs(scale) > 0)) {
      std::fill_n(codes + start, size, 0);
      continue;
    }
    for_vectors(size, [&](int64_t i, auto left) {
      const Floats scaled = Max{}(read_some(x + start + i, left) * factor, low);
      int8_t bytes[kLanes];
      store_bytes(bytes, rounded_bits((scaled < high ? scaled : high) + kRounder));
      std::memcpy(codes + start + i, bytes, left);
    });
  }
}

// One row. Each code takes a byte.
void quantize_weights(const float* x, int64_t count, int64_t group, int64_t bits, int8_t* codes,
                      uint16_t* scales) {
  const int64_t whole = count / group * group, rest = count - whole;
  if (group == kRegularSegment) {
    quantize_weight_groups(x, whole, kRegularSegment, bits, codes, scales);
  } else {
    quantize_weight_groups(x, whole, group, bits, codes, scales);
  }
  quantize_weight_groups(x + whole, rest, rest, bits, codes + whole, scales + whole / group);
}
