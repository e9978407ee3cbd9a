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
  Ints best = load<Ints>(keys), start{};  // per lane, with the start of the vector it came from
  for (int64_t i = kLanes; i < count; i += kLanes) {
    const Ints next = load<Ints>(keys + i);
    start = next > best ? splat(int32_t(i)) : start;
    best = Max{}(best, next);
  }
  Ints lanes;
  MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const Ints negated = best == reduce(best, Max{}) ? -(start + lanes) : splat(kTaken);
  const int32_t index = -reduce(negated, Max{});
  // A whole vector is stored, because the next call's loads would stall behind a narrower store.
  int32_t* vector = keys + index / kLanes * kLanes;
  store(vector, lanes == index % kLanes ? splat(kTaken) : load<Ints>(vector));
  return index;
}
