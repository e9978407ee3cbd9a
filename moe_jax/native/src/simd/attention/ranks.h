// From one query's scores, with a row for each head of an indexer, to the order of its keys.

// Keeps NaN.
MOE_INLINE Floats relu(const float* x) { return Max{}(Floats{}, load<Floats>(x)); }

// The weighted sums of kLanes keys from `first` on, when the rows lie across the lanes.
MOE_INLINE Floats weigh_many(const Scores& scores, int64_t first, const float* weights) {
  Floats sums[kLanes];
  clear(sums);
  const auto add = [&](int64_t row, auto keep) __attribute__((always_inline)) {
    const Floats weight = load<Floats>(weights + row);
    const float* x = scores.data + row * scores.capacity + first * kLanes;
    MOE_UNROLL for (int key = 0; key < kLanes; ++key) {
      sums[key] = multiply_add(keep(relu(x + key * kLanes)), weight, sums[key]);
    }
  };
  int64_t row = 0;
  for (; row + kLanes <= scores.rows; row += kLanes) {
    add(row, [&](Floats x) __attribute__((always_inline)) { return x; });
  }
  if (row < scores.rows) {
    // A padding row may hold infinity, which a weight of zero would turn into NaN.
    Ints is_real;
    for (int lane = 0; lane < kLanes; ++lane) is_real[lane] = row + lane < scores.rows ? -1 : 0;
    add(row, [=](Floats x) __attribute__((always_inline)) { return Floats(Ints(x) & is_real); });
  }
  transpose(sums);
  MOE_UNROLL for (int i = kLanes - 1; i > 0; --i) sums[(i - 1) / 2] += sums[i];
  return sums[0];
}

MOE_INLINE Floats weigh_few(const Scores& scores, int64_t first, const float* weights) {
  Floats sum{};
  for (int64_t row = 0; row < scores.rows; ++row) {
    sum = multiply_add(relu(scores.data + row * scores.capacity + first), splat(weights[row]), sum);
  }
  return sum;
}

void rank_keys(const Scores& scores, const float* weights, int32_t* ranks) {
  for (int64_t key = 0; key < scores.keys; key += kLanes) {
    const Floats sum = scores.rows < kManyQueries ? weigh_few(scores, key, weights)
                                                  : weigh_many(scores, key, weights);
    const Ints bits = Ints(sum < kInfinity ? sum : splat(kInfinity));
    store(ranks + key, bits < 0 ? -(bits & 0x7fffffff) : bits);  // Both zeros become 0.
  }
}

int64_t count_above(const int32_t* ranks, int64_t count, int32_t bar) {
  Ints found{};
  MOE_UNROLL_TWICE for (int64_t i = 0; i < count; i += kLanes) found -= load<Ints>(ranks + i) > bar;
  return reduce(found, Add{});
}
