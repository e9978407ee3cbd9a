// Queries times keys.

// A tile of scores takes 3/4 of the registers: two vectors of rows by this many keys. With enough
// rows and registers it is twice as high and half as wide, which needs fewer loads.
constexpr int kTileKeys = kRegisters * 3 / 8;
constexpr int kMostScoreVectors = kRegisters / 8;
// Keys are widened this many values at a time, so that they and the queries' share stay in L1.
constexpr int64_t kTileDepth = 128;
constexpr int kUnrolledDepth = 4;
// For few rows, a tile is a quarter as many as there are registers, by this many vectors of keys.
constexpr int kKeyVectors = 3;
static_assert(kKeyTile % kTileKeys == 0 && kKeyTile % (kKeyVectors * kLanes) == 0);
static_assert(kKeyPadding % kPair == 0 && kTileDepth % kKeyPadding == 0);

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
  const int64_t step = rows < kManyQueries ? rows : kLanes;
  for (int64_t first = 0; first < rows; first += step) {
    for (int64_t d = 0; d < width; d += kPair) {
      Floats pairs[std::max<int64_t>(kLanes, kManyQueries)][2];
      read_queries(queries, first, step, d, scale, keys, pairs);
      if (rows < kManyQueries) {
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

// Floats that lie a fixed distance apart.
template <class Float>
struct Strided {
  Float* data;
  int64_t stride;
  MOE_INLINE Float* operator[](int64_t index) const { return data + index * stride; }
};

// Multiplies kVectors of `across`, each [depth][kLanes], by kRows of `along`, each [depth]. One
// side is the queries and the other the keys. out(v, row) is where a vector of scores lies.
template <int kVectors, int kRows, class Out>
MOE_INLINE void score_tile(Strided<const float> across, Strided<const float> along, int64_t depth,
                           bool adds, Out out, Prefetcher& prefetcher) {
  Floats sums[kVectors][kRows];
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) clear(sums[v]);
  for (const float* end = along.data + depth; along.data != end;) {
    prefetcher.step();
    const float* stop = along.data + kKeyPadding;
    for (; along.data != stop; along.data += kUnrolledDepth) {
      MOE_UNROLL for (int d = 0; d < kUnrolledDepth; ++d) {
        Floats lanes[kVectors];
        MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          lanes[v] = load<Floats>(across[v] + d * kLanes);
          keep_in_register(lanes[v]);
          // So many queries come from L2, but a prefetch is only worth a whole line.
          if (kVectors == 2 && sizeof(Floats) == kCacheLine) {
            prefetch(uintptr_t(across[v] + d * kLanes) + 8 * kCacheLine);
          }
        }
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats x = splat(along[row][d]);
          MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[v][row] = multiply_add(x, lanes[v], sums[v][row]);
          }
        }
      }
      across.data += kUnrolledDepth * kLanes;
    }
  }
  MOE_FOR_GRID(kRows, kVectors) {
    float* to = out(v, row);
    store(to, adds ? sums[v][row] + load<Floats>(to) : sums[v][row]);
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
        const auto score = [&](auto vectors, auto count, int key) __attribute__((always_inline)) {
          float* corner = scores.data + row * scores.capacity + (first + key) * kLanes;
          const auto out = [=, stride = scores.capacity](int v, int i) {
            return corner + (v * stride + i) * kLanes;
          };
          score_tile<vectors, count>({packed + row * width + d * kLanes, width * kLanes},
                                     {widened + key * kTileDepth, kTileDepth}, depth, adds, out,
                                     prefetcher);
        };
        if (kHighest > kPair && height == kHighest) {
          for (int key = 0; key < kTileKeys; key += kTileKeys / 2) {
            score(Constant<kMostScoreVectors>{}, Constant<kTileKeys / 2>{}, key);
          }
        } else if (height > kLanes) {
          score(Constant<2>{}, Constant<kTileKeys>{}, 0);
        } else {
          score(Constant<1>{}, Constant<kTileKeys>{}, 0);
        }
      }
    }
  }
  prefetcher.finish();
}

// across[depth][kLanes] = `depth` values of kLanes keys from `first` on, from value `d` on.
template <class Format>
MOE_INLINE void transpose_keys(const CacheRows& keys, int64_t first, int64_t d, int64_t depth,
                               float* across, Prefetcher& prefetcher) {
  const byte* rows[kLanes];
  MOE_UNROLL for (int key = 0; key < kLanes; ++key) rows[key] = keys[first + key];
  for (const int64_t end = d + depth; d < end; d += kPair, across += kPair * kLanes) {
    prefetcher.step();
    const int64_t offset = d * Format::kBytes, left = keys.width - d;
    Floats square[kLanes];
    if (left < kPair) {
      for (int key = 0; key < kLanes; ++key) {
        float values[kPair];
        read_pair<Format>(rows[key] + offset, left, square);
        std::memcpy(values, square, sizeof values);
        for (int i = 0; i < kPair; ++i) across[i * kLanes + key] = values[i];
      }
    } else if constexpr (std::is_same_v<Format, BFloat16>) {
      // Two values move as one word, which halves the shuffles.
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(rows[i] + offset);
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(across + i * kLanes, Words(square[i]) << 16);
        store(across + (kLanes + i) * kLanes, Words(square[i]) & 0xffff0000);
      }
    } else {
      for (int half = 0; half < kPair; half += kLanes) {
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = Format::read(rows[i] + offset + half * Format::kBytes);
        }
        transpose(square);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) store(across + (half + i) * kLanes, square[i]);
      }
    }
  }
}

void score_few(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
               const Scores& scores) {
  constexpr int64_t kKeys = kKeyVectors * kLanes;
  const int64_t width = round_up(keys.width, kKeyPadding);
  const int64_t steps = kKeyVectors * width / kPair + width / kKeyPadding;
  Prefetcher prefetcher(upcoming, ceil_div(scores.keys, kKeys) * steps);
  alignas(kCacheLine) float across[kKeys * kTileDepth];
  for (int64_t first = scores.begins[0] / kKeys * kKeys; first < scores.keys; first += kKeys) {
    for (int64_t d = 0; d < width; d += kTileDepth) {
      const int64_t depth = std::min(kTileDepth, width - d);
      with_cache_format(keys.dtype, [&](auto format) __attribute__((always_inline)) {
        for (int64_t key = 0; key < kKeys; key += kLanes) {
          transpose_keys<decltype(format)>(keys, first + key, d, depth, across + key * depth,
                                           prefetcher);
        }
      });
      for_tiles<kRegisters / 4>(scores.rows, [&](int64_t top,
                                                 auto height) __attribute__((always_inline)) {
        const Strided<float> corner{scores.data + top * scores.capacity + first, scores.capacity};
        const auto out = [=](int v, int row) { return corner[row] + v * kLanes; };
        score_tile<kKeyVectors, height>({across, depth * kLanes}, {packed + top * width + d, width},
                                        depth, adds || d > 0, out, prefetcher);
      });
    }
  }
  prefetcher.finish();
}

void score_keys(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                const Scores& scores) {
  (scores.rows < kManyQueries ? score_few : score_many)(packed, keys, adds, upcoming, scores);
}

void scale_scores(const float* factors, const Scores& scores) {
  const bool is_many = scores.rows >= kManyQueries;
  for (int64_t row = 0; row < scores.rows; row += is_many ? kLanes : 1) {
    float* x = scores.data + row * scores.capacity;
    for (int64_t key = 0; key < scores.keys; key += is_many ? 1 : kLanes, x += kLanes) {
      store(x, load<Floats>(x) * (is_many ? splat(factors[key]) : load<Floats>(factors + key)));
    }
  }
}

void copy_scores(const Scores& scores, Rows out) {
  const bool is_many = scores.rows >= kManyQueries;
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
