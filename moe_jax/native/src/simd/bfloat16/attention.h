// Attention's two products in bfloat16, for many rows. Probabilities are rounded to bfloat16 before
// they meet the values. Scores and sums lie as those of the float32 kernels do.

// Reads up to kPairRun of the `left` values as they are, and zeros after them.
MOE_INLINE Words read_run(const byte* from, int64_t left) {
  if (__builtin_expect(left >= kPairRun, 1)) return load<Words>(from);
  byte padded[sizeof(Words)];
  pad(from, left * BFloat16::kBytes, padded, sizeof padded);
  return load<Words>(padded);
}

// Panels of queries, and then their scale, which would not survive rounding.
void pack_query_pairs(const CacheRows& queries, int64_t rows, float scale, DType, float* packed) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    for (int64_t d = 0; d < queries.width; d += kPairRun) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Floats(read_run(queries[first + i] + d * BFloat16::kBytes, queries.width - d));
      }
      transpose(square);
      MOE_UNROLL for (int i = 0; i < kLanes; ++i, packed += kLanes) store(packed, square[i]);
    }
  }
  *packed = scale;
}

// Its rows are keys where they lie in the cache, and its sums are scaled into scores.
struct KeyBlock : PairBlock {
  CacheRows keys;
  float scale;

  MOE_INLINE const byte* row_at(int64_t key) const { return keys[key]; }
  MOE_INLINE Floats start(int64_t, int64_t) const { return Floats{}; }
  MOE_INLINE void finish(int64_t key, int64_t panel, Floats sum) const {
    store(sums_at(key, panel), multiply_add(sum, splat(scale), PairBlock::start(key, panel)));
  }
};

// For tiles that are not flexible, and for keys that need padding.
template <class Tiles, class Step>
void score_copied_keys(const KeyBlock& block, Step step) {
  const int64_t stride = block.depth * BFloat16::kBytes | kCacheLine;
  const Scratch<byte> keys(block.row_count * stride);
  for (int64_t key = 0; key < block.row_count; ++key) {
    for (int64_t d = 0; d < block.depth; d += kPairRun) {
      const int64_t offset = d * BFloat16::kBytes;
      store(keys + key * stride + offset, read_run(block.keys[key] + offset, block.keys.width - d));
    }
  }
  const Scratch<float> products(block.panel_count * block.panel_stride);
  PairBlock plain = block;
  plain.rows = {keys.get(), stride}, plain.sums = products.get(), plain.adds = false;
  Tiles(block.row_count).multiply(plain, step);
  for (int64_t panel = 0; panel < block.panel_count; ++panel) {
    for (int64_t key = 0; key < block.row_count; ++key) {
      block.finish(key, panel, load<Floats>(plain.sums_at(key, panel)));
    }
  }
}

template <class Tiles>
void score_pairs(const float* packed, const CacheRows& keys, bool adds, Upcoming& upcoming,
                 const Scores& scores) {
  const int64_t depth = round_up(keys.width, kPairRun);
  const int64_t count = round_up(scores.keys, kPanel), panels = ceil_div(scores.rows, kPanel);
  const Strided<const byte> queries{reinterpret_cast<const byte*>(packed), depth / 2 * kLineBytes};
  const KeyBlock block{
      {{}, queries, count, panels, depth, scores.data, kPanel, scores.capacity * kPanel, adds},
      keys,
      /*scale=*/load<float>(queries[panels])};
  Prefetcher prefetcher(upcoming, Tiles::steps(count, panels, depth));
  const auto step = [&]() __attribute__((always_inline)) { prefetcher.step(); };
  if (!Tiles::kFlexible || depth != keys.width) {
    score_copied_keys<Tiles>(block, step);
  } else if constexpr (Tiles::kFlexible) {
    Tiles(count).multiply(block, step);
  }
  prefetcher.finish();
}

// Its rows are probabilities, which lie in panels as scores do, and its sums decay first.
struct ProbabilityBlock : PairBlock {
  const float* decay;

  static constexpr int64_t kPairBytes = kLineBytes;
  MOE_INLINE const byte* row_at(size_t row) const {
    return rows[row - row % kPanel] + row % kPanel * PairBlock::kPairBytes;
  }
  MOE_INLINE Floats start(int64_t row, int64_t panel) const {
    return load<Floats>(sums_at(row, panel)) * decay[row];
  }
};

// Rounds `depth` probabilities of each row, with zeros for keys that it does not see. They become
// the rows of a ProbabilityBlock if the tiles are flexible, and else of a plain one.
template <class Tiles>
void round_probabilities(const Scores& scores, int64_t depth, Strided<byte> rows) {
  for (int64_t first = 0; first < scores.rows; first += kLanes) {
    const Ints begins = load<Ints>(scores.begins + first), ends = load<Ints>(scores.ends + first);
    const float* const x = scores.data + first * scores.capacity;
    const int32_t keys = scores.keys;
    const auto rounded = [&](int32_t key) __attribute__((always_inline)) {
      if (key >= keys) return Words{};
      const Words bits = BFloat16::round(load<Floats>(x + key * kLanes));
      return Words(key - begins) < Words(ends - begins) ? bits : Words{};
    };
    for (int32_t key = 0; key < depth; key += 2) {
      store(rows[first] + key / 2 * kLineBytes, rounded(key) | rounded(key + 1) << 16);
    }
    if constexpr (!Tiles::kFlexible) {
      Floats squares[ceil_div(kMostBlockKeys, kPairRun)][kLanes];
      std::memcpy(squares, rows[first], kLanes * rows.stride);
      for (int64_t run = 0; run < depth / kPairRun; ++run) {
        transpose(squares[run]);
        for (int i = 0; i < kLanes; ++i) store(rows[first + i] + run * kLineBytes, squares[run][i]);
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

// Deals `runs` runs of each value, from `column` on, into panels of the even and the odd columns.
// Keys outside [begin, end) get zeros.
MOE_INLINE void pack_values(const CacheRows values, int64_t begin, int64_t end, int64_t depth,
                            int64_t column, int64_t runs, Strided<byte> panels) {
  const int64_t offset = column * BFloat16::kBytes, left = values.width - column;
  for (int64_t key = 0; key < depth; key += 2) {
    const auto pack = [&](int64_t run, Words a, Words b) __attribute__((always_inline)) {
      store(panels[2 * run] + key / 2 * kLineBytes, (a & 0xffff) | b << 16);
      store(panels[2 * run + 1] + key / 2 * kLineBytes, a >> 16 | (b & 0xffff0000));
    };
    if (key >= begin && key + 1 < end && left >= kValuePadding) {
      const byte *a = values[key] + offset, *b = values[key + 1] + offset;
      MOE_UNROLL for (int64_t run = 0; run < kValuePadding / kPairRun; ++run) {
        pack(run, load<Words>(a + run * kLineBytes), load<Words>(b + run * kLineBytes));
      }
      continue;
    }
    for (int64_t run = 0; run < runs; ++run) {
      const auto read = [&](int64_t key) __attribute__((always_inline)) {
        if (key < begin || key >= end) return Words{};
        return read_run(values[key] + offset + run * kLineBytes, left - run * kPairRun);
      };
      pack(run, read(key), read(key + 1));
    }
  }
}

// sums = sums * decay + weights x values, with zeros for the keys outside [begin, end).
template <class Tiles>
void add_values(Strided<const byte> weights, const float* decay, const CacheRows& values,
                int64_t begin, int64_t end, Upcoming& upcoming, float* panel, Rows sums) {
  const int64_t depth = weights.stride / BFloat16::kBytes;
  const Strided<byte> panels{reinterpret_cast<byte*>(panel), weights.stride * kPanel};
  const Tiles tiles(sums.count);
  Prefetcher prefetcher(upcoming, ceil_div(values.width, kValuePadding) *
                                      Tiles::steps(sums.count, kValuePadding / kPanel, depth));
  for (int64_t row = 0; !Tiles::kFlexible && row < sums.count; ++row) {
    for (int64_t i = 0; decay[row] != 1 && i < round_up(values.width, kPair); i += kLanes) {
      store(sums[row] + i, load<Floats>(sums[row] + i) * decay[row]);
    }
  }
  for (int64_t column = 0; column < values.width; column += kValuePadding) {
    const int64_t runs = ceil_div(std::min(kValuePadding, values.width - column), kPairRun);
    pack_values(values, begin, end, depth, column, runs, panels);
    const Strided<const byte> lines{panels.data, panels.stride};
    const ProbabilityBlock block{{weights, lines, sums.count, 2 * runs, depth, sums.data + column,
                                  sums.stride, kPanel, true},
                                 decay};
    tiles.multiply(block, [&]() __attribute__((always_inline)) { prefetcher.step(); });
  }
  prefetcher.finish();
}

template <class Tiles>
void sum_pairs(const Scores& scores, const float* decay, const CacheRows& values,
               Upcoming& upcoming, float* panel, Rows sums) {
  const int64_t depth = round_up(scores.keys, Tiles::kFlexible ? 2 : kPairRun);
  const int64_t padded = padded_rows(scores.rows, kManyQueries);
  const Scratch<byte> rounded(padded * depth * BFloat16::kBytes);
  const Strided<const byte> weights{rounded.get(), depth * BFloat16::kBytes};
  round_probabilities<Tiles>(scores, depth, {rounded.get(), weights.stride});

  const int32_t *begins = scores.begins, *ends = scores.ends;
  const int64_t last = scores.rows - 1;
  if (are_finite(values, begins[0], begins[last]) && are_finite(values, ends[0], ends[last])) {
    return add_values<Tiles>(weights, decay, values, begins[0], ends[last], upcoming, panel, sums);
  }
  // A weight of zero would not keep NaN from the rows that do not see it. So each run of rows that
  // see the same keys takes its sums from a product of its own.
  const Scratch<float> copy(padded * sums.stride);
  for (int64_t row = 0, next = 0; row <= last; row = next) {
    while (next <= last && begins[next] == begins[row] && ends[next] == ends[row]) ++next;
    std::copy(sums[0], sums[padded], copy.get());
    add_values<Tiles>(weights, decay, values, begins[row], ends[row], upcoming, panel,
                      {copy.get(), sums.count, sums.stride});
    std::copy(copy + row * sums.stride, copy + next * sums.stride, sums[row]);
  }
}
