// Queries times keys.

// A tile of scores takes 3/4 of the registers: two vectors of rows by this many keys. With enough
// rows and registers it is twice as high and half as wide, which needs fewer loads.
constexpr int kTileKeys = kRegisters * 3 / 8;
constexpr int kMostScoreVectors = kRegisters / 8;
// Keys are widened this many values at a time, so that they and the queries' share stay in L1.
constexpr int64_t kTileDepth = 128;
constexpr int kUnrolledDepth = 4;
static_assert(kTileKeys <= kPanel && kKeyPadding % kPair == 0 && kTileDepth % kKeyPadding == 0);

// pairs[count][2] = scaled queries from row `first` and value `d` on, in the order of the keys.
void read_queries(const CacheRows queries, int64_t first, int64_t count, int64_t d, float scale,
                  DType keys, Floats (*pairs)[2]) {
  with_format(queries.dtype, [&](auto format) {
    using Format = decltype(format);
    for (int64_t row = 0; row < count; ++row) {
      Floats pair[2];
      read_pair<Format>(queries[first + row] + d * Format::kBytes, queries.width - d, pair);
      if (is_dealt(keys) && !is_dealt(queries.dtype)) shuffle_pair<Deal>(pair);
      if (is_dealt(queries.dtype) && !is_dealt(keys)) shuffle_pair<Undeal>(pair);
      pairs[row][0] = pair[0] * scale, pairs[row][1] = pair[1] * scale;
    }
  });
}

// Few queries stay rows. Many become [rows / kLanes][width][kLanes].
void pack_queries(const CacheRows& queries, int64_t rows, float scale, DType keys, float* packed) {
  const int64_t width = round_up(queries.width, kKeyPadding);
  const int64_t step = rows < kManyRows ? rows : kLanes;
  for (int64_t first = 0; first < rows; first += step) {
    for (int64_t d = 0; d < width; d += kPair) {
      Floats pairs[std::max<int64_t>(kLanes, kManyRows)][2];
      read_queries(queries, first, step, d, scale, keys, pairs);
      if (rows < kManyRows) {
        for (int64_t row = 0; row < rows; ++row) {
          std::memcpy(packed + row * width + d, pairs[row], sizeof pairs[row]);
        }
        continue;
      }
      for (int half = 0; half < 2; ++half) {
        Floats square[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = pairs[i][half];
        transpose(square);
        float* to = packed + first * width + (d + half * kLanes) * kLanes;
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kLanes, square[i]);
      }
    }
  }
}

// widened[kTileKeys][kTileDepth] = `depth` values of the keys from `first` on, from value `d` on.
template <class Format>
void widen_keys(const CacheRows& keys, int64_t first, int64_t d, int64_t depth, float* widened) {
  const int64_t left = keys.width - d;
  const CacheRows rows = keys;
  for (int key = 0; key < kTileKeys; ++key, widened += kTileDepth) {
    const byte* from = rows[first + key] + d * Format::kBytes;
    const auto widen = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      Floats pair[2];
      read_pair<Format>(from + i * Format::kBytes, left, pair);
      store(widened + i, pair[0]), store(widened + i + kLanes, pair[1]);
    };
    if (left >= kTileDepth) {
      MOE_UNROLL for (int64_t i = 0; i < kTileDepth; i += kPair) widen(i, kPair);
    } else {
      for (int64_t i = 0; i < depth; i += kPair) widen(i, left - i);
    }
  }
}

// The scores of kVectors vectors of rows and kKeys keys, over a padded depth.
template <int kVectors, int kKeys = kTileKeys>
MOE_INLINE void score_tile(const float* queries, int64_t query_stride, const float* keys,
                           int64_t depth, bool adds, float* out, int64_t out_stride,
                           Prefetcher& prefetcher) {
  Floats sums[kVectors][kKeys];
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) clear(sums[v]);
  for (const float* end = keys + depth; keys != end;) {
    prefetcher.step();
    const float* stop = keys + kKeyPadding;
    for (; keys != stop; keys += kUnrolledDepth, queries += kUnrolledDepth * kLanes) {
      MOE_UNROLL for (int d = 0; d < kUnrolledDepth; ++d) {
        Floats rows[kVectors];
        MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          rows[v] = load<Floats>(queries + v * query_stride + d * kLanes);
          // So many queries come from L2, but a prefetch is only worth a whole line.
          if (kVectors == 2 && sizeof(Floats) == kCacheLine) {
            prefetch(uintptr_t(queries + v * query_stride + d * kLanes) + 8 * kCacheLine);
          }
        }
        MOE_UNROLL for (int key = 0; key < kKeys; ++key) {
          const Floats x = splat(keys[key * kTileDepth + d]);
          MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[v][key] = multiply_add(x, rows[v], sums[v][key]);
          }
        }
      }
    }
  }
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
    MOE_UNROLL for (int key = 0; key < kKeys; ++key) {
      float* to = out + v * out_stride + key * kLanes;
      store(to, adds ? sums[v][key] + load<Floats>(to) : sums[v][key]);
    }
  }
}

void score_many(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                const Scores& scores) {
  const int64_t width = round_up(keys.width, kKeyPadding), rows = scores.rows;
  const int64_t tiles = ceil_div(scores.keys, kTileKeys) * ceil_div(rows, kPair);
  Prefetcher prefetcher(upcoming, tiles * width / kKeyPadding);
  alignas(kCacheLine) float widened[kTileKeys * kTileDepth];
  for (int64_t d = 0; d < width; d += kTileDepth, adds = true) {
    const int64_t depth = std::min(kTileDepth, width - d);
    for (int64_t first = 0; first < scores.keys; first += kTileKeys) {
      with_cache_format(keys.dtype, [&](auto format) {
        widen_keys<decltype(format)>(keys, first, d, depth, widened);
      });
      for (int64_t row = 0, height; row < rows; row += height) {
        constexpr int64_t kHighest = kMostScoreVectors * kLanes;
        height = rows - row >= kHighest ? kHighest : std::min<int64_t>(rows - row, kPair);
        if (first >= scores.ends[row + height - 1] || first + kTileKeys <= scores.begins[row])
          continue;
        const float* queries = packed + row * width + d * kLanes;
        float* out = scores.data + row * scores.capacity + first * kLanes;
        const int64_t stride = scores.capacity * kLanes;
        if (kHighest > kPair && height == kHighest) {
          for (int key = 0; key < kTileKeys; key += kTileKeys / 2) {
            score_tile<kMostScoreVectors, kTileKeys / 2>(queries, width * kLanes,
                                                         widened + key * kTileDepth, depth, adds,
                                                         out + key * kLanes, stride, prefetcher);
          }
        } else if (height > kLanes) {
          score_tile<2>(queries, width * kLanes, widened, depth, adds, out, stride, prefetcher);
        } else {
          score_tile<1>(queries, width * kLanes, widened, depth, adds, out, stride, prefetcher);
        }
      }
    }
  }
  prefetcher.finish();
}

// Within each run of 2 * kRun lanes, brings together the first halves of a pair's two vectors, and
// then their second halves.
template <int kRun>
struct Halving {
  static constexpr int of(int i) {
    return i % kLanes / (2 * kRun) * (2 * kRun) + i % kRun + i / kLanes * kRun +
           (i & kRun ? kLanes : 0);
  }
};

// Lane i is the sum of the lanes of x[i].
template <int kRun = kLanes / 2>
MOE_INLINE Floats sum_each(Floats* x) {
  MOE_UNROLL for (int i = 0; i < kRun; ++i) {
    Floats pair[] = {x[i], x[i + kRun]};
    shuffle_pair<Halving<kRun>>(pair);
    x[i] = pair[0] + pair[1];
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(x);
  return x[0];
}

// kRows queries against kLanes / kRows keys at a time, which fill a vector of scores.
template <class Format, int kRows>
void dot_keys(const float* queries, const CacheRows keys, int64_t count, bool adds,
              Upcoming& upcoming, Rows scores) {
  constexpr int kKeys = kLanes / kRows;
  const int64_t whole = keys.width / kPair * kPair, stride = round_up(keys.width, kKeyPadding);
  Prefetcher prefetcher(upcoming, ceil_div(count, kKeys) * (whole / kPair));
  for (int64_t first = 0; first < count; first += kKeys) {
    const byte* rows[kKeys];
    MOE_UNROLL for (int i = 0; i < kKeys; ++i) rows[i] = keys[first + i];
    Floats sums[kLanes];
    clear(sums);
    const auto add = [&](int64_t d, int64_t left) __attribute__((always_inline)) {
      MOE_UNROLL for (int i = 0; i < kKeys; ++i) {
        Floats key[2];
        read_pair<Format>(rows[i] + d * Format::kBytes, left, key);
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const float* query = queries + row * stride + d;
          Floats& sum = sums[row * kKeys + i];
          sum = multiply_add(load<Floats>(query), key[0], sum);
          sum = multiply_add(load<Floats>(query + kLanes), key[1], sum);
        }
      }
    };
    if (whole < keys.width) add(whole, keys.width - whole);
    for (int64_t d = 0; d < whole; d += kPair) prefetcher.step(), add(d, kPair);
    float totals[kRows][kKeys];
    store(totals, sum_each(sums));
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      float* to = scores[row] + first;
      if (adds) {
        for (int i = 0; i < kKeys; ++i) totals[row][i] += to[i];
      }
      std::memcpy(to, totals[row], sizeof totals[row]);
    }
  }
  prefetcher.finish();
}

void score_keys(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                const Scores& scores) {
  if (scores.rows >= kManyRows) return score_many(packed, keys, adds, upcoming, scores);
  with_cache_format(keys.dtype, [&](auto format) {
    for_tiles<2>(scores.rows, [&](int64_t first, auto height) {
      dot_keys<decltype(format), height>(
          packed + first * round_up(keys.width, kKeyPadding), keys, scores.keys, adds, upcoming,
          {scores.data + first * scores.capacity, height, scores.capacity});
    });
  });
}

void scale_scores(const float* factors, const Scores& scores) {
  const bool is_many = scores.rows >= kManyRows;
  for (int64_t row = 0; row < scores.rows; row += is_many ? kLanes : 1) {
    float* x = scores.data + row * scores.capacity;
    for (int64_t key = 0; key < scores.keys; key += is_many ? 1 : kLanes, x += kLanes) {
      store(x, load<Floats>(x) * (is_many ? splat(factors[key]) : load<Floats>(factors + key)));
    }
  }
}

void copy_scores(const Scores& scores, Rows out) {
  const bool is_many = scores.rows >= kManyRows;
  for (int64_t row = 0; row < scores.rows; row += is_many ? kLanes : 1) {
    const float* from = scores.data + row * scores.capacity;
    for (int64_t key = 0; key < scores.keys; key += kLanes) {
      if (!is_many) {
        store(out[row] + key, load<Floats>(from + key));
        continue;
      }
      Floats square[kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load<Floats>(from + (key + i) * kLanes);
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (row + i < scores.rows) store(out[row + i] + key, square[i]);
      }
    }
  }
}
