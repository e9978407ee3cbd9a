// Reading and prefetching a cache.

// The codes of a quantized cache. The caller applies their scales to scores and probabilities.
struct Int8 {
  static constexpr int64_t kBytes = 1;
  MOE_INLINE static Floats read(const void* from) { return load_codes(from); }
};

template <class Body>
MOE_INLINE void with_cache_format(DType dtype, Body body) {
  dtype == DType::kInt8 ? body(Int8{}) : with_format(dtype, body);
}

// Caches are read two vectors at a time. A bfloat16 pair holds the even values and then the odd
// ones, which takes half the instructions. Queries and sums are kept in the order of their cache.
constexpr int kPair = 2 * kLanes;
constexpr bool is_dealt(DType cache) { return cache == DType::kBFloat16; }

// Out of line, because unrolled tiles would hold many copies of it.
__attribute__((noinline)) void pad(const byte* from, int64_t bytes, byte* to, int64_t size) {
  std::memset(to, 0, size);
  if (bytes > 0) std::memcpy(to, from, bytes);
}

// Reads up to kPair of the `left` values, and zeros after them.
template <class Format>
MOE_INLINE void read_pair(const byte* from, int64_t left, Floats* pair) {
  byte padded[kPair * Format::kBytes];
  if (__builtin_expect(left < kPair, 0)) {
    pad(from, left * Format::kBytes, padded, sizeof padded);
    from = padded;
  }
  if constexpr (std::is_same_v<Format, BFloat16>) {
    Shorts halves = load<Shorts>(from);
    keep_in_register(halves);
    pair[0] = Floats(Words(halves) << 16), pair[1] = Floats(Words(halves) & 0xffff0000);
  } else {
    pair[0] = Format::read(from), pair[1] = Format::read(from + kLanes * Format::kBytes);
  }
}

template <class Source, int... kLane>
MOE_INLINE void shuffle_pair(Floats* pair, std::integer_sequence<int, kLane...>) {
  const Floats a = pair[0], b = pair[1];
#if defined(__clang__)
  pair[0] = __builtin_shufflevector(a, b, Source::of(kLane)...);
  pair[1] = __builtin_shufflevector(a, b, Source::of(kLanes + kLane)...);
#else
  pair[0] = __builtin_shuffle(a, b, Ints{Source::of(kLane)...});
  pair[1] = __builtin_shuffle(a, b, Ints{Source::of(kLanes + kLane)...});
#endif
}

// Moves element Source::of(i) of a pair to place i.
template <class Source>
MOE_INLINE void shuffle_pair(Floats* pair) {
  shuffle_pair<Source>(pair, std::make_integer_sequence<int, kLanes>{});
}
struct Deal {
  static constexpr int of(int i) { return i % kLanes * 2 + i / kLanes; }
};
struct Undeal {
  static constexpr int of(int i) { return i % 2 * kLanes + i / 2; }
};

// Spreads prefetches evenly over a number of steps, because a burst of them stalls the arithmetic.
class Prefetcher {
 public:
  MOE_INLINE Prefetcher(Upcoming& upcoming, int64_t steps)
      : source_(upcoming),
        state_(upcoming),
        each_(int64_t(float(upcoming.pieces) / float(steps + 1)) + 1) {}

  MOE_INLINE void step() { advance(std::min(each_, state_.pieces)); }
  MOE_INLINE void finish() { advance(state_.pieces), source_ = state_; }

 private:
  MOE_INLINE void advance(int64_t pieces) {
    state_.pieces -= pieces;
    for (Span& rest = state_.rest; pieces > 0; --pieces) {
      MOE_UNROLL for (int64_t part = 0; part < Span::kParts; ++part) {
        prefetch_far(rest.begin + part * rest.part_bytes);  // A block is larger than L1.
      }
      if (__builtin_expect((rest.begin += kCacheLine) == rest.end, 0)) rest = *state_.later++;
    }
  }

  Upcoming &source_, state_;
  int64_t each_;
};

// `= {}` may go through memory.
template <int kCount>
MOE_INLINE void clear(Floats (&vectors)[kCount]) {
  MOE_UNROLL for (int i = 0; i < kCount; ++i) vectors[i] = Floats{};
}
