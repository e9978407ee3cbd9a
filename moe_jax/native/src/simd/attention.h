// One block of keys of online-softmax attention. Few query rows use the block where it lies in the
// cache. Many lie across the lanes, so that keys need only be widened and never transposed.

// The codes of a quantized cache. The caller applies their scales to scores and probabilities.
struct Int8 {
  static constexpr int64_t kBytes = 1;
  MOE_INLINE static Floats read(const void* from) { return load_codes(from); }
};

template <class Body>
MOE_INLINE void with_cache_format(DType dtype, Body body) {
  dtype == DType::kInt8 ? body(Int8{}) : with_format(dtype, body);
}

// The start of one vector. Indices past the end repeat the last, so tiles need no edge case.
template <class Format>
MOE_INLINE const byte* cache_row(const CacheRows& cache, int64_t index) {
  const int64_t vector = cache.slots[std::min(index, cache.count - 1)] * cache.heads + cache.head;
  return cache.data + vector * cache.width * Format::kBytes;
}

template <class Format>
MOE_INLINE void prefetch_ahead(const CacheRows& cache, int64_t index) {
  const int64_t bytes = cache.width * Format::kBytes;
  prefetch_bytes(uintptr_t(cache.data) + cache.upcoming[std::min(index, cache.count - 1)] * bytes,
                 bytes);
}

// Few queries stay rows. Many become panels, [count / kPanel][width][kPanel].
void pack_queries(const CacheRows& queries, float scale, float* packed) {
  const int64_t width = round_up(queries.width, kPanel);
  with_format(queries.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto read = [&](int64_t row, int64_t d) {
      const int64_t i = std::min(d, queries.width);
      const byte* from = cache_row<Format>(queries, row) + i * Format::kBytes;
      return read_some<Format>(from, queries.width - i) * scale;
    };
    if (queries.count < kManyRows) {
      for (int64_t row = 0; row < queries.count; ++row) {
        for (int64_t d = 0; d < width; d += kLanes) store(packed + row * width + d, read(row, d));
      }
      return;
    }
    for (int64_t first = 0; first < packed_rows(queries.count); first += kLanes) {
      float* to = packed + first / kPanel * kPanel * width + first % kPanel;
      for (int64_t d = 0; d < width; d += kLanes) {
        Floats square[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(first + i, d);
        transpose(square);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (d + i) * kPanel, square[i]);
      }
    }
  });
}

// out[kKeys][kVectors] = keys[kKeys][depth] x a panel of queries, for a depth of whole panels.
// Calls `meanwhile` once for each.
template <int kKeys, int kVectors, class Meanwhile>
MOE_INLINE void score_tile(const float* keys, int64_t depth, const float* panel, float* out,
                           int64_t out_stride, Meanwhile meanwhile) {
  Floats sums[kKeys][kVectors] = {};
  for (; depth > 0; depth -= kPanel, keys += (kKeys - 1) * kPanel) {
    meanwhile();
    MOE_UNROLL_TWICE for (int d = 0; d < kPanel; ++d, ++keys, panel += kPanel) {
      Floats queries[kVectors];
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) queries[v] = load<Floats>(panel + v * kLanes);
      MOE_UNROLL for (int key = 0; key < kKeys; ++key) {
        const Floats x = splat(keys[key * kPanel]);
        MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[key][v] = multiply_add(x, queries[v], sums[key][v]);
        }
      }
    }
  }
  MOE_UNROLL for (int key = 0; key < kKeys; ++key) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + key * out_stride + v * kLanes, sums[key][v]);
    }
  }
}

// scores += by_key^T
MOE_INLINE void add_transposed(Rows by_key, Rows scores) {
  for (int64_t row = 0; row < scores.count; row += kLanes) {
    for (int64_t key = 0; key < by_key.count; key += kLanes) {
      Floats square[kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load<Floats>(by_key[std::min(key + i, by_key.count - 1)] + row);
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (row + i >= scores.count) break;
        float* to = scores[row + i] + key;
        store(to, load<Floats>(to) + square[i]);
      }
    }
  }
}

// Widens a few keys at a time. Their successors are prefetched a little at a time between the
// products, because a burst of prefetches stalls the arithmetic.
template <class Format>
void score_many(const float* packed, const CacheRows& keys, float* scratch, Rows scores) {
  const int64_t width = round_up(keys.width, kPanel), bytes = keys.width * Format::kBytes;
  float* widened = scratch;  // [width / kPanel][kKeys][kPanel]
  const Rows by_key{scratch + kPanel * width, keys.count, packed_rows(scores.count)};
  for_tiles<kTileRows>(keys.count, [&](int64_t first, auto height) {
    constexpr int kKeys = decltype(height)::value;
    for (int i = 0; i < kKeys; ++i) {
      spread_row<Format>(cache_row<Format>(keys, first + i), keys.width, kKeys,
                         widened + i * kPanel);
    }
    const int64_t *upcoming = keys.upcoming + first, *const last = upcoming + kKeys;
    int64_t offset = 0;
    const auto prefetch_some = [&, data = uintptr_t(keys.data)]() __attribute__((always_inline)) {
      if (upcoming == last) return;
      const uintptr_t vector = data + *upcoming * bytes;
      constexpr int64_t kLines = ceil_div(kKeys * kPanel * Format::kBytes, kCacheLine);
      MOE_UNROLL for (int64_t i = 0; i < kLines; ++i, offset += kCacheLine) {
        prefetch(vector + std::min(offset, bytes - 1));
      }
      if (offset >= bytes) offset = 0, ++upcoming;
    };
    for (int64_t row = 0; row < scores.count; row += kPanel) {
      const float* panel = packed + row * width;
      float* out = by_key[first] + row;
      if (scores.count - row > kPanel / 2) {
        score_tile<kKeys, kPanelVectors>(widened, width, panel, out, by_key.stride, prefetch_some);
      } else {
        score_tile<kKeys, ceil_div(kPanelVectors, 2)>(widened, width, panel, out, by_key.stride,
                                                      prefetch_some);
      }
    }
    while (upcoming != last) prefetch_some();
  });
  add_transposed(by_key, scores);
}

// kRows queries against kLanes / kRows keys at a time: one transposed sum finishes them all.
template <class Format, int kRows>
void dot_keys(const float* queries, const CacheRows& keys, bool first_pass, Rows scores) {
  constexpr int kKeys = kLanes / kRows;
  const int64_t width = keys.width, whole = width / kLanes * kLanes;
  const int64_t stride = round_up(width, kPanel);
  for (int64_t first = 0; first < keys.count; first += kKeys) {
    const byte* rows[kKeys];
    MOE_UNROLL for (int i = 0; i < kKeys; ++i) {
      rows[i] = cache_row<Format>(keys, first + i);
      if (first_pass) prefetch_ahead<Format>(keys, first + i);
    }
    Floats sums[kLanes] = {};
    const auto add = [&](int64_t d, int64_t left) __attribute__((always_inline)) {
      MOE_UNROLL for (int i = 0; i < kKeys; ++i) {
        const Floats key = read_some<Format>(rows[i] + d * Format::kBytes, left);
        MOE_UNROLL for (int row = 0; row < kRows; ++row) {
          Floats& sum = sums[row * kKeys + i];
          sum = multiply_add(load<Floats>(queries + row * stride + d), key, sum);
        }
      }
    };
    for (int64_t d = 0; d < whole; d += kLanes) add(d, kLanes);
    if (whole < width) add(whole, width - whole);
    transpose(sums);
    MOE_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      MOE_UNROLL for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    MOE_UNROLL for (int row = 0; row < kRows; ++row) {
      MOE_UNROLL for (int i = 0; i < kKeys; ++i) scores[row][first + i] += sums[0][row * kKeys + i];
    }
  }
}

// Adds kVectors vectors of each value, from element `d` on; `left` bounds a lone last vector.
template <class Format, int kRows, int kVectors>
MOE_INLINE void add_values(Rows probabilities, const CacheRows& values, int64_t d, int64_t left,
                           bool first_pass, Rows out) {
  Floats sums[kRows][kVectors];
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = load<Floats>(out[row] + d + v * kLanes);
    }
  }
  const int64_t bytes = values.width * Format::kBytes, slot_bytes = values.heads * bytes;
  const byte* start = values.data + d * Format::kBytes;
  const byte* head = start + values.head * bytes;
  for (int64_t key = 0; key < values.count; ++key) {
    const byte* value = head + values.slots[key] * slot_bytes;
    if (first_pass) {
      prefetch_bytes(uintptr_t(start) + values.upcoming[key] * bytes,
                     kVectors * kLanes * Format::kBytes);
    }
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats x = read_some<Format>(value + v * kLanes * Format::kBytes, left);
      MOE_UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row][v] = multiply_add(splat(probabilities[row][key]), x, sums[row][v]);
      }
    }
  }
  MOE_UNROLL for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) store(out[row] + d + v * kLanes, sums[row][v]);
  }
}

MOE_INLINE Rows from_row(Rows rows, int64_t first) {
  return {rows[first], rows.count - first, rows.stride};
}

// Widens two panels of the values at a time, which stay in L1. Prefetches are spread over the
// tiles, because a burst of them stalls the arithmetic.
template <class Format>
void sum_many(Rows probabilities, const CacheRows& values, float* panels, Rows out) {
  const int64_t count = values.count;
  const int64_t tiles = ceil_div(values.width, kPanel) * ceil_div(out.count, kTileRows);
  const int64_t keys_per_tile = ceil_div(count, tiles);
  const int64_t bytes = values.width * Format::kBytes, slot_bytes = values.heads * bytes;
  const int64_t* slots = values.slots;
  int64_t prefetched = 0;
  for (int64_t column = 0; column < values.width; column += 2 * kPanel) {
    const int64_t width = std::min(2 * kPanel, values.width - column);
    const byte* start = values.data + values.head * bytes + column * Format::kBytes;
    const auto widen = [=](auto columns) __attribute__((always_inline)) {
      for (int64_t key = 0; key < count; ++key) {
        spread_row<Format>(start + slots[key] * slot_bytes, columns, count, panels + key * kPanel);
      }
    };
    width == 2 * kPanel ? widen(std::integral_constant<int64_t, 2 * kPanel>{}) : widen(width);
    for (int64_t offset = 0; offset < width; offset += kPanel) {
      const byte* panel = reinterpret_cast<const byte*>(panels + offset * count);
      for_tiles<kTileRows>(out.count, [&](int64_t first, auto height) {
        for (const int64_t end = std::min(prefetched + keys_per_tile, count); prefetched < end;) {
          prefetch_ahead<Format>(values, prefetched++);
        }
        const float* rows[height];
        for (int row = 0; row < height; ++row) rows[row] = probabilities[first + row];
        float_tile<height, Float32, false>(rows, count, panel, kPanel * sizeof(float),
                                           out[first] + column + offset, out.stride);
      });
    }
  }
}

void score_keys(const float* packed, const CacheRows& keys, float* panels, Rows scores) {
  with_cache_format(keys.dtype, [&](auto format) {
    using Format = decltype(format);
    if (scores.count >= kManyRows) return score_many<Format>(packed, keys, panels, scores);
    for_tiles<2>(scores.count, [&](int64_t first, auto height) {
      dot_keys<Format, height>(packed + first * round_up(keys.width, kPanel), keys, first == 0,
                               from_row(scores, first));
    });
  });
}

void sum_values(Rows probabilities, const CacheRows& values, float* panels, Rows out) {
  with_cache_format(values.dtype, [&](auto format) {
    using Format = decltype(format);
    if (out.count >= kManyRows) return sum_many<Format>(probabilities, values, panels, out);
    for_tiles<2>(out.count, [&](int64_t first, auto height) {
      const Rows weights = from_row(probabilities, first), sums = from_row(out, first);
      int64_t d = 0;
      for (; d + 4 * kLanes <= values.width; d += 4 * kLanes) {
        add_values<Format, height, 4>(weights, values, d, kLanes, first == 0, sums);
      }
      for (; d < values.width; d += kLanes) {
        add_values<Format, height, 1>(weights, values, d, values.width - d, first == 0, sums);
      }
    });
  });
}

void update_softmax(float* scores, int64_t count, Softmax& state, float* out, int64_t width) {
  Floats largest = splat(state.max);
  for (int64_t i = 0; i < count; i += kLanes) largest = Max{}(load<Floats>(scores + i), largest);
  const float max = reduce(largest, Max{});
  const float shift = max == -kInfinity ? 0 : max;
  Floats sum{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats probability = exponential(load<Floats>(scores + i) - shift);
    store(scores + i, probability);
    sum += probability;
  }
  if (max != state.max) {
    const Floats decay = exponential(splat(state.max - shift));
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load<Floats>(out + i) * decay);
    state = {max, state.sum * decay[0]};
  }
  state.sum += reduce(sum, Add{});
}

void sum_probabilities(Rows logits, int64_t ahead, const Softmax* totals, int64_t count,
                       float* weights) {
  for (int64_t row = 0; row < logits.count; ++row) {
    const float* from = logits[row];
    const Floats max = splat(totals[row].max), factor = splat(1 / totals[row].sum);
    for (int64_t i = 0; i < count; i += kLanes) {
      prefetch(uintptr_t(from + i) + ahead * sizeof(float));
      const Floats numerator = exponential(load<Floats>(from + i) - max);
      store(weights + i, multiply_add(numerator, factor, load<Floats>(weights + i)));
    }
  }
}

constexpr AttentionKernels kAttentionKernels{pack_queries, score_keys, sum_values, update_softmax,
                                             sum_probabilities};
