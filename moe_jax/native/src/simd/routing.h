// Scores and top-k without a sort.

constexpr int32_t kTaken = std::numeric_limits<int32_t>::min();

// Maps float bits to integers of the same order, and back.
MOE_INLINE Ints flip_negatives(Ints bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

void sigmoid(float* x, int64_t count) {
  for_vectors(count, [=](int64_t i, auto left) {
    write_some(x + i, logistic(read_some(x + i, left)), left);
  });
}

void rank_keys(const float* x, const float* bias, int64_t count, int32_t* keys) {
  for_vectors(count, [=](int64_t i, auto left) {
    // Adding zero turns -0 into +0, so that the two tie.
    const Floats sum = read_some(x + i, left) + read_some(bias + i, left) + 0.0f;
    write_some(keys + i, Floats(flip_negatives(Ints(Max{}(sum, splat(-kInfinity))))), left);
  });
}

float sum_largest(const int32_t* keys, int64_t count, int64_t terms) {
  Ints first = splat(kTaken), second = first;  // per lane
  for_vectors(count, [&](int64_t i, auto left) {
    Ints next = splat(kTaken);
    std::memcpy(&next, keys + i, left * sizeof(int32_t));
    second = Max{}(second, first < next ? first : next);
    first = Max{}(first, next);
  });
  const Ints best = splat(reduce(first, Max{}));
  const float largest = Floats(flip_negatives(best))[0];
  if (terms == 1 || count == 1) return largest;
  const unsigned holders = lane_mask(first == best);
  if (holders & (holders - 1)) return largest + largest;
  const Ints runner_up = splat(reduce(first == best ? second : first, Max{}));
  return largest + Floats(flip_negatives(runner_up))[0];
}

int64_t take_largest(int32_t* keys, int64_t count) {
  // Two passes of plain maxima have shorter dependency chains than one that carries indices.
  Ints best[kPanelVectors], lanes;
  MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) best[v] = splat(kTaken);
  MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t i = 0; i < count; i += kPanel) {
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      best[v] = Max{}(best[v], load<Ints>(keys + i + v * kLanes));
    }
  }
  MOE_UNROLL for (int v = 1; v < kPanelVectors; ++v) best[0] = Max{}(best[0], best[v]);
  const int32_t largest = reduce(best[0], Max{});
  // Indices are stored as count - index, so that a maximum finds the first and zero means none.
  Ints first{}, reversed = int32_t(count) - lanes;
  for (int64_t i = 0; i < count; i += kLanes, reversed -= kLanes) {
    first = Max{}(first, (load<Ints>(keys + i) == largest) & reversed);
  }
  const int32_t index = count - reduce(first, Max{});
  // A whole vector is stored, because the next call's loads would stall behind a narrower store.
  int32_t* vector = keys + index / kLanes * kLanes;
  store(vector, lanes == index % kLanes ? splat(kTaken) : load<Ints>(vector));
  return index;
}

constexpr RoutingKernels kRoutingKernels{sigmoid, rank_keys, sum_largest, take_largest};
