// The weighted sum of a window of tokens. A strip of columns stays in registers for the whole
// window, and every column is summed in the same order whichever code it falls to.

constexpr int kStripVectors = 8;

// Two vectors of sums, fed from twice kLanes adjacent values.
template <class Format>
struct SumPair {
  Floats first{}, second{};

  MOE_INLINE void add(const byte* from, Floats weight) {
    first = multiply_add(Format::read(from), weight, first);
    second = multiply_add(Format::read(from + kLanes * Format::kBytes), weight, second);
  }
  MOE_INLINE void write(byte* to) const {
    Format::write(to, first);
    Format::write(to + kLanes * Format::kBytes, second);
  }
};

// Even and odd columns apart, since a shift or a mask then widens them with no shuffle.
template <>
struct SumPair<BFloat16> {
  Floats even{}, odd{};

  MOE_INLINE void add(const byte* from, Floats weight) {
    const Words pairs = load<Words>(from);
    even = multiply_add(Floats(pairs << 16), weight, even);
    odd = multiply_add(Floats(pairs & 0xffff0000), weight, odd);
  }
  MOE_INLINE void write(byte* to) const {
    store(to, BFloat16::round(even) | BFloat16::round(odd) << 16);
  }
};

template <class Format>
void sum_window_as(const Window& window, byte* out) {
  constexpr int64_t kStrip = kStripVectors * kLanes, kPairBytes = 2 * kLanes * Format::kBytes;
  const int64_t block = window.block, heads = window.heads, width = window.width;
  const int64_t token_bytes = heads * width * Format::kBytes;
  // Strips cut across tokens, which no hardware prefetcher follows. So while this window is summed,
  // the tokens that the next one adds are fetched at an even pace, both halves side by side.
  constexpr int64_t kFetches = ceil_div(kStrip * Format::kBytes, 2 * kCacheLine);
  const int64_t half = window.stride * token_bytes / 2;
  uintptr_t ahead = uintptr_t(window.tokens) + block * token_bytes;
  const int64_t pace = ceil_div(kStrip * Format::kBytes * window.stride, 2 * kFetches * block);
  const auto fetch_ahead = [&](int64_t step) {
    prefetch(ahead);
    prefetch(ahead + half);
    ahead += step;
  };

  for (int64_t head = 0; head < heads; ++head) {
    const float* weights = window.weights + head;
    int64_t column = 0;
    for (; column + kStrip <= width; column += kStrip) {
      const int64_t offset = (head * width + column) * Format::kBytes;
      SumPair<Format> sums[kStripVectors / 2];
      for (int64_t j = 0; j < block; ++j) {
        const byte* from = window.tokens + j * token_bytes + offset;
        const Floats weight = splat(weights[j * heads]);
        MOE_UNROLL for (int i = 0; i < kFetches; ++i) fetch_ahead(pace);
        MOE_UNROLL for (int i = 0; i < kStripVectors / 2; ++i) {
          sums[i].add(from + i * kPairBytes, weight);
        }
      }
      MOE_UNROLL for (int i = 0; i < kStripVectors / 2; ++i) {
        sums[i].write(out + offset + i * kPairBytes);
      }
    }
    for_vectors(width - column, [&](int64_t i, auto left) {
      const int64_t offset = (head * width + column + i) * Format::kBytes;
      Floats sum{};
      for (int64_t j = 0; j < block; ++j) {
        const Floats values = read_some<Format>(window.tokens + j * token_bytes + offset, left);
        sum = multiply_add(values, splat(weights[j * heads]), sum);
        fetch_ahead(pace * kFetches / kStripVectors);
      }
      write_some<Format>(out + offset, sum, left);
    });
  }
}

void sum_window(const Window& window, byte* out) {
  with_format(window.dtype, [&](auto format) { sum_window_as<decltype(format)>(window, out); });
}
