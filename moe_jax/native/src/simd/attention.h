// One block of keys of online-softmax attention. With many query rows the block is converted to
// panels once and multiplied like any weights; with few, it is used where it lies in the cache.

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

template <class Format>
void transpose_keys(const CacheRows& keys, float* panels) {
  for (int64_t first = 0; first < round_up(keys.count, kPanel); first += kLanes) {
    const byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = cache_row<Format>(keys, first + i);
      prefetch_ahead<Format>(keys, first + i);
    }
    float* to = panels + first / kPanel * kPanel * keys.width + first % kPanel;
    for (int64_t d = 0; d < keys.width; d += kLanes) {
      const int64_t left = keys.width - d;
      Floats square[kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = read_some<Format>(rows[i] + d * Format::kBytes, left);
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < left) store(to + (d + i) * kPanel, square[i]);
      }
    }
  }
}

// kRows queries against kLanes / kRows keys at a time: one transposed sum finishes them all.
template <class Format, int kRows>
void dot_keys(Rows queries, const CacheRows& keys, bool first_pass, Rows scores) {
  constexpr int kKeys = kLanes / kRows;
  const int64_t width = keys.width, whole = width / kLanes * kLanes;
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
          sum = multiply_add(read_some(queries[row] + d, left), key, sum);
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

void multiply_rows(Rows rows, int64_t depth, const float* panels, int64_t columns, Rows out) {
  multiply_panels([=](int64_t row) { return rows[row]; }, depth, panels, columns, out);
}

void score_keys(Rows queries, const CacheRows& keys, float* panels, Rows scores) {
  with_format(keys.dtype, [&](auto format) {
    using Format = decltype(format);
    if (queries.count >= kManyRows) {
      transpose_keys<Format>(keys, panels);
      return multiply_rows(queries, keys.width, panels, keys.count, scores);
    }
    for_tiles<2>(queries.count, [&](int64_t first, auto height) {
      dot_keys<Format, height>(from_row(queries, first), keys, first == 0, from_row(scores, first));
    });
  });
}

void sum_values(Rows probabilities, const CacheRows& values, float* panels, Rows out) {
  with_format(values.dtype, [&](auto format) {
    using Format = decltype(format);
    if (out.count >= kManyRows) {
      for (int64_t key = 0; key < values.count; ++key) {
        prefetch_ahead<Format>(values, key);
        spread_row<Format>(cache_row<Format>(values, key), values.width, values.count,
                           panels + key * kPanel);
      }
      return multiply_rows(probabilities, values.count, panels, values.width, out);
    }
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
