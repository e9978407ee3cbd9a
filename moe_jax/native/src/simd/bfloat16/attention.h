// Attention's two products in bfloat16, for many rows. Probabilities are rounded to bfloat16 before
// they meet the values. Scores and sums lie as those of the float32 kernels do.

// Panels of queries, and then their scale, which would not survive rounding.
void pack_query_pairs(const CacheRows& queries, int64_t rows, float scale, DType, float* packed) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    for (int64_t d = 0; d < queries.width; d += kPairRun) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t bytes = std::min(kPairRun, queries.width - d) * BFloat16::kBytes;
        pad(queries[first + i] + d * BFloat16::kBytes, bytes, reinterpret_cast<byte*>(square + i),
            sizeof(Floats));
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i, packed += kLanes) store(packed, square[i]);
    }
  }
  *packed = scale;
}

template <class Tiles>
void score_pairs(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                 const Scores& scores) {
  const int64_t depth = round_up(keys.width, kPairRun), bytes = depth * BFloat16::kBytes;
  const int64_t count = round_up(scores.keys, kPanel), panels = ceil_div(scores.rows, kPanel);
  const Scratch<byte> memory(count * (bytes | kCacheLine));
  const Strided<byte> gathered{memory.get(), bytes | kCacheLine};
  for (int64_t key = 0; key < count; ++key) {
    store(gathered[key] + bytes - sizeof(Words), Words{});
    std::memcpy(gathered[key], keys[key], keys.width * BFloat16::kBytes);
  }
  const int64_t panel_stride = scores.capacity * kPanel;
  const Scratch<float> products(panels * panel_stride);
  Prefetcher prefetcher(upcoming, Tiles::steps(count, panels, depth));
  Tiles(count).multiply({{gathered.data, gathered.stride},
                         {reinterpret_cast<const byte*>(packed), bytes * kPanel},
                         count,
                         panels,
                         depth,
                         products.get(),
                         kPanel,
                         panel_stride,
                         /*adds=*/false},
                        [&] { prefetcher.step(); });
  prefetcher.finish();
  const Floats scale = splat(packed[panels * kPanel * depth / 2]);
  for (int64_t panel = 0; panel < panels; ++panel) {
    for (int64_t i = panel * panel_stride, end = i + count * kPanel; i < end; i += kLanes) {
      const Floats earlier = adds ? load<Floats>(scores.data + i) : Floats{};
      store(scores.data + i, multiply_add(load<Floats>(products + i), scale, earlier));
    }
  }
}

// rows[padded][depth] = the probabilities, with zeros for keys that a row does not see.
void round_probabilities(const Scores& scores, int64_t depth, Strided<byte> rows) {
  for (int64_t first = 0; first < scores.rows; first += kLanes) {
    const Ints begins = load<Ints>(scores.begins + first), ends = load<Ints>(scores.ends + first);
    const auto rounded = [&](int32_t key) __attribute__((always_inline)) {
      if (key >= scores.keys) return Words{};
      const Floats x = load<Floats>(scores.data + first * scores.capacity + key * kLanes);
      return Words(key - begins) < Words(ends - begins) ? BFloat16::round(x) : Words{};
    };
    for (int32_t key = 0; key < depth; key += kPairRun) {
      Floats square[kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = Floats(rounded(key + 2 * i) | rounded(key + 2 * i + 1) << 16);
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(rows[first + i] + key * BFloat16::kBytes, square[i]);
      }
    }
  }
}

bool are_finite(const CacheRows& values, int64_t begin, int64_t end) {
  Floats poison{};
  for (int64_t key = begin; key < end; ++key) {
    for_vectors(values.width, [&](int64_t i, auto left) {
      poison += read_some<BFloat16>(values[key] + i * BFloat16::kBytes, left) * 0;
    });
  }
  return reduce(poison, Add{}) == 0;
}

// sums += weights x values, with zeros for the keys outside [begin, end).
template <class Tiles>
void add_values(Strided<const byte> weights, const CacheRows& values, int64_t begin, int64_t end,
                Upcoming& upcoming, float* panel, Rows sums) {
  const int64_t depth = weights.stride / BFloat16::kBytes;
  const Strided<byte> panels{reinterpret_cast<byte*>(panel), weights.stride * kPanel};
  const Tiles tiles(sums.count);
  Prefetcher prefetcher(upcoming, ceil_div(values.width, kValuePadding) *
                                      Tiles::steps(sums.count, kValuePadding / kPanel, depth));
  for (int64_t column = 0; column < values.width; column += kValuePadding) {
    const int64_t count = 2 * ceil_div(std::min(kValuePadding, values.width - column), kPair);
    for (int64_t key = 0; key < depth; key += 2) {
      for (int64_t i = 0, d = column; i < count; i += 2, d += kPair) {
        Floats pairs[2][2] = {};
        MOE_UNROLL for (int j = 0; j < 2; ++j) {
          if (key + j < begin || key + j >= end) continue;
          read_pair<BFloat16>(values[key + j] + d * BFloat16::kBytes, values.width - d, pairs[j]);
        }
        MOE_UNROLL for (int odd = 0; odd < 2; ++odd) {
          store(panels[i + odd] + key / 2 * kLineBytes,
                Words(pairs[0][odd]) >> 16 | Words(pairs[1][odd]));
        }
      }
    }
    const Strided<const byte> lines{panels.data, panels.stride};
    tiles.multiply(
        {weights, lines, sums.count, count, depth, sums.data + column, sums.stride, kPanel, true},
        [&] { prefetcher.step(); });
  }
  prefetcher.finish();
}

template <class Tiles>
void sum_pairs(const Scores& scores, const float* decay, const CacheRows& values,
               Upcoming& upcoming, float* panel, Rows sums) {
  for (int64_t row = 0; row < scores.rows; ++row) {
    for (int64_t i = 0; decay[row] != 1 && i < round_up(values.width, kPair); i += kLanes) {
      store(sums[row] + i, load<Floats>(sums[row] + i) * decay[row]);
    }
  }
  const int64_t depth = round_up(scores.keys, kPairRun),
                padded = padded_rows(scores.rows, kManyQueries);
  const Scratch<byte> rounded(padded * depth * BFloat16::kBytes);
  const Strided<const byte> weights{rounded.get(), depth * BFloat16::kBytes};
  round_probabilities(scores, depth, {rounded.get(), weights.stride});

  const int32_t *begins = scores.begins, *ends = scores.ends;
  const int64_t last = scores.rows - 1;
  if (are_finite(values, begins[0], begins[last]) && are_finite(values, ends[0], ends[last])) {
    return add_values<Tiles>(weights, values, begins[0], ends[last], upcoming, panel, sums);
  }
  // A weight of zero would not keep NaN from the rows that do not see it. So each run of rows that
  // see the same keys takes its sums from a product of its own.
  const Scratch<float> copy(padded * sums.stride);
  for (int64_t row = 0, next = 0; row <= last; row = next) {
    while (next <= last && begins[next] == begins[row] && ends[next] == ends[row]) ++next;
    std::copy(sums[0], sums[padded], copy.get());
    add_values<Tiles>(weights, values, begins[row], ends[row], upcoming, panel,
                      {copy.get(), sums.count, sums.stride});
    std::copy(copy + row * sums.stride, copy + next * sums.stride, sums[row]);
  }
}
