// Probabilities times values.

// A tile of sums is up to six rows by this many vectors, which takes 3/4 of the registers.
constexpr int kSumVectors = kRegisters / 8;
constexpr int64_t kSumColumns = kSumVectors * kLanes;
constexpr int64_t kKeysPerPrefetch = 16;
static_assert(kValuePadding % kSumColumns == 0 && kValuePadding % (2 * kPair) == 0);

// Updates kVectors vectors of kRows rows of sums, from row `first` on. weight(row, key) gives a
// probability, and read(key, vectors) a value. Every sum takes its terms in the order of the keys.
template <int kRows, int kVectors, class Probability, class Read>
MOE_INLINE void sum_tile(const Scores& scores, int64_t first, const float* decay,
                         Probability weight, Read read, float* out, int64_t out_stride,
                         Prefetcher& prefetcher) {
  Floats sums[kRows][kVectors];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = load<Floats>(out + row * out_stride + v * kLanes) * decay[first + row];
    }
  }
  const int32_t *begins = scores.begins + first, *ends = scores.ends + first;
  const auto add = [&](int64_t key, bool is_seen_by_all) __attribute__((always_inline)) {
    Floats value[kVectors];
    read(key, value);
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      if (!is_seen_by_all && (key < begins[row] || key >= ends[row])) continue;
      const Floats x = splat(weight(row, key));
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = multiply_add(x, value[v], sums[row][v]);
      }
    }
  };
  int64_t key = begins[0];
  for (; key < begins[kRows - 1]; ++key) add(key, false);
  for (const int64_t shared = ends[0]; key + 1 < shared;) {
    prefetcher.step();
    const int64_t stop = std::min(key + kKeysPerPrefetch, shared - 1);
    do add(key, true), add(key + 1, true);
    while ((key += 2) < stop);
  }
  for (; key < ends[kRows - 1]; ++key) add(key, false);
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + row * out_stride + v * kLanes, sums[row][v]);
    }
  }
}

// panel[count][kSumColumns] = the values from `column` on.
template <class Format>
void widen_values(const CacheRows values, int64_t count, int64_t column, float* panel) {
  const auto widen = [&](int64_t left) __attribute__((always_inline)) {
    for (int64_t key = 0; key < count; ++key, panel += kSumColumns) {
      const byte* from = values[key] + column * Format::kBytes;
      MOE_UNROLL for (int64_t i = 0; i < kSumColumns; i += kPair) {
        Floats pair[2];
        read_pair<Format>(from + i * Format::kBytes, left - i, pair);
        store(panel + i, pair[0]), store(panel + i + kLanes, pair[1]);
      }
    }
  };
  values.width - column >= kSumColumns ? widen(kSumColumns) : widen(values.width - column);
}

// Widens one tile's columns of the values at a time, which stay in L1. Where it can, the first
// tile does that on its way, which hides the wait for L2. Rows go in twos, which never straddle a
// vector of scores.
void sum_many(const Scores& scores, const float* decay, const CacheRows& values, Upcoming& upcoming,
              float* panel, Rows sums) {
  const int64_t twos = ceil_div(scores.rows, 2);
  const int64_t tiles = ceil_div(values.width, kSumColumns) * ceil_div(twos, 3);
  Prefetcher prefetcher(upcoming, tiles * ceil_div(scores.keys, kKeysPerPrefetch));
  const auto read = [panel](int64_t key, Floats* value) __attribute__((always_inline)) {
    MOE_UNROLL for (int v = 0; v < kSumVectors; ++v) {
      value[v] = load<Floats>(panel + key * kSumColumns + v * kLanes);
    }
  };
  const bool sees_all = scores.begins[0] == 0 && scores.ends[0] == scores.keys;
  for (int64_t column = 0; column < values.width; column += kSumColumns) {
    const auto sum = [&](int64_t first, auto height, auto read) __attribute__((always_inline)) {
      constexpr int kTwos = decltype(height)::value;
      const float* weights[kTwos];
      MOE_UNROLL for (int i = 0; i < kTwos; ++i) {
        const size_t row = 2 * (first + i);
        weights[i] = scores.data + (row - row % kLanes) * scores.capacity + row % kLanes;
      }
      // The next tile's sums are in L2, and it cannot start without them.
      MOE_UNROLL for (int row = 2 * kTwos; row < 4 * kTwos; ++row) {
        const uintptr_t next =
            uintptr_t(sums[2 * first] + column) + row * sums.stride * sizeof(float);
        MOE_UNROLL for (size_t i = 0; i < sizeof(float[kSumColumns]); i += kCacheLine)
            prefetch(next + i);
      }
      const auto weight = [&](int row, int64_t key) __attribute__((always_inline)) {
        return weights[row / 2][key * kLanes + row % 2];
      };
      sum_tile<2 * kTwos, kSumVectors>(scores, 2 * first, decay, weight, read,
                                       sums[2 * first] + column, sums.stride, prefetcher);
    };
    int64_t done = 0;
    with_cache_format(values.dtype, [&](auto format) __attribute__((always_inline)) {
      using Format = decltype(format);
      if (!sees_all || values.width - column < kSumColumns) {
        return widen_values<Format>(values, scores.keys, column, panel);
      }
      CacheRows rows = values;
      rows.data += column * Format::kBytes;
      const auto widen = [=](int64_t key, Floats* value) __attribute__((always_inline)) {
        const byte* from = rows[key];
        MOE_UNROLL for (int v = 0; v < kSumVectors; v += 2) {
          read_pair<Format>(from + v * kLanes * Format::kBytes, kPair, value + v);
        }
        MOE_UNROLL for (int v = 0; v < kSumVectors; ++v) {
          store(panel + key * kSumColumns + v * kLanes, value[v]);
        }
      };
      sum(0, Constant<2>{}, widen);
      done = 2;
    });
    for_tiles<3>(twos - done, [&](int64_t first, auto height) __attribute__((always_inline)) {
      sum(done + first, height, read);
    });
  }
  prefetcher.finish();
}

template <class Format, int kRows>
void sum_few(const Scores& scores, int64_t first, const float* decay, const CacheRows values,
             Upcoming& upcoming, Rows sums) {
  Prefetcher prefetcher(
      upcoming, ceil_div(values.width, 2 * kPair) * ceil_div(scores.keys, kKeysPerPrefetch));
  const Rows weights{scores.data + first * scores.capacity, kRows, scores.capacity};
  const auto weight = [&](int row, int64_t key)
                          __attribute__((always_inline)) { return weights[row][key]; };
  const auto sum = [&](int64_t column, auto pairs, int64_t left) __attribute__((always_inline)) {
    const auto read = [&](int64_t key, Floats* value) __attribute__((always_inline)) {
      MOE_UNROLL for (int i = 0; i < decltype(pairs)::value; ++i) {
        read_pair<Format>(values[key] + (column + i * kPair) * Format::kBytes, left, value + 2 * i);
      }
    };
    sum_tile<kRows, 2 * decltype(pairs)::value>(scores, first, decay, weight, read,
                                                sums[first] + column, sums.stride, prefetcher);
  };
  int64_t column = 0;
  for (; column + 2 * kPair <= values.width; column += 2 * kPair) {
    sum(column, Constant<2>{}, kPair);
  }
  for (; column < values.width; column += kPair) {
    sum(column, Constant<1>{}, values.width - column);
  }
  prefetcher.finish();
}

void sum_values(const Scores& probabilities, const float* decay, const CacheRows& values,
                Upcoming& upcoming, float* panel, Rows sums) {
  if (probabilities.rows >= kManyQueries) {
    return sum_many(probabilities, decay, values, upcoming, panel, sums);
  }
  with_cache_format(values.dtype, [&](auto format) {
    for_tiles<kRegisters / 8>(probabilities.rows, [&](int64_t first, auto height) {
      sum_few<decltype(format), height>(probabilities, first, decay, values, upcoming, sums);
    });
  });
}

void write_sums(const float* sums, float factor, DType values, int64_t width, DType dtype,
                byte* out) {
  with_format(dtype, [=](auto format) {
    using Format = decltype(format);
    for (int64_t d = 0; d < width; d += kPair) {
      // Adding zero clears a zero's sign, the only trace of keys that just other rows saw.
      Floats pair[] = {load<Floats>(sums + d) * factor + 0.0f,
                       load<Floats>(sums + d + kLanes) * factor + 0.0f};
      if (is_dealt(values)) shuffle_pair<Undeal>(pair);
      write_some<Format>(out + d * Format::kBytes, pair[0], width - d);
      if (d + kLanes >= width) break;
      write_some<Format>(out + (d + kLanes) * Format::kBytes, pair[1], width - d - kLanes);
    }
  });
}
