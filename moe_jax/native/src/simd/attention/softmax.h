// The online softmax.

// The exponential of x <= 0, within 3e-7 and in two thirds of the general one's instructions.
// Underflow gives zero, zero gives one, and NaN stays NaN.
MOE_INLINE Floats fraction_from_log(Floats x) {
  const Floats log2_e = splat(1.44269504f), biased_rounder = splat(kRounder + 127);
  x = Max{}(splat(-88.0f), x);  // whose power of two has an exponent field of zero
  const Floats shifted = multiply_add(x, log2_e, biased_rounder);
  const Floats rest = multiply_add(x, log2_e, biased_rounder - shifted);
  // A minimax fit of 2^rest between -1/2 and 1/2.
  constexpr float kTerms[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
  Floats series = splat(0.00132647273f);
  MOE_UNROLL for (float term : kTerms) series = multiply_add(series, rest, splat(term));
  return series * Floats(Words(shifted) << 23);
}

// A row that has seen nothing yet must not subtract -inf from -inf.
MOE_INLINE Floats shift_for(Floats max) { return max == -kInfinity ? Floats{} : max; }

// The largest of vectors [begin, end) and `max`, lane by lane. Passes over NaN.
MOE_INLINE Floats largest_of(const float* x, int64_t begin, int64_t end, Floats max) {
  Floats other = max;
  for (; begin + 2 <= end; begin += 2) {
    max = Max{}(load<Floats>(x + begin * kLanes), max);
    other = Max{}(load<Floats>(x + (begin + 1) * kLanes), other);
  }
  if (begin < end) max = Max{}(load<Floats>(x + begin * kLanes), max);
  return Max{}(max, other);
}

// Turns a vector of logits into probabilities.
MOE_INLINE Floats exponentiate(float* x, Floats shift) {
  const Floats probabilities = fraction_from_log(load<Floats>(x) - shift);
  store(x, probabilities);
  return probabilities;
}

// A row's probabilities are added up in this many interleaved sums, however they lie.
constexpr int kStrands = 4;
template <class Strands>
MOE_INLINE auto join(const Strands& sums) {
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

MOE_INLINE void fold_row(const Scores& scores, int64_t row, RunningSoftmax softmax) {
  using Strands = float __attribute__((vector_size(4 * kStrands)));
  float* x = scores.data + row * scores.capacity;
  const int64_t begin = scores.begins[row] / kLanes, end = ceil_div(scores.ends[row], kLanes);
  std::fill(x + begin * kLanes, x + scores.begins[row], -kInfinity);
  std::fill(x + scores.ends[row], x + end * kLanes, -kInfinity);
  const Floats before = splat(softmax.max[row]);
  softmax.max[row] = reduce(largest_of(x, begin, end, before), Max{});
  const Floats shift = shift_for(splat(softmax.max[row]));
  const Floats decay = fraction_from_log(before - shift);
  Strands sums{};
  for (int64_t i = begin * kLanes; i < end * kLanes; i += kLanes) {
    exponentiate(x + i, shift);
    MOE_UNROLL for (int key = 0; key < kLanes; key += kStrands) sums += load<Strands>(x + i + key);
  }
  softmax.decay[row] = decay[0];
  softmax.sum[row] = multiply_add(splat(softmax.sum[row]), decay, splat(join(sums)))[0];
}

// Rows [row, row + kLanes) at once.
MOE_INLINE void fold_lanes(const Scores& scores, int64_t row, RunningSoftmax softmax) {
  float* x = scores.data + row * scores.capacity;
  const Ints begins = load<Ints>(scores.begins + row), ends = load<Ints>(scores.ends + row);
  const auto mask = [&](int32_t from, int32_t to) __attribute__((always_inline)) {
    for (int32_t key = from; key < to; ++key) {
      const Words offsets = Words(key - begins), counts = Words(ends - begins);
      store(x + key * kLanes,
            offsets < counts ? load<Floats>(x + key * kLanes) : splat(-kInfinity));
    }
  };
  const int32_t begin = scores.begins[row] / kStrands * kStrands;
  const int32_t end = round_up(scores.ends[row + kLanes - 1], kStrands);
  mask(begin, scores.begins[row + kLanes - 1]);
  mask(scores.ends[row], end);
  const Floats before = load<Floats>(softmax.max + row), max = largest_of(x, begin, end, before);
  const Floats shift = shift_for(max), decay = fraction_from_log(before - shift);
  Floats sums[kStrands];
  clear(sums);
  for (int64_t key = begin; key < end; key += kStrands) {
    MOE_UNROLL for (int i = 0; i < kStrands; ++i) {
      sums[i] += exponentiate(x + (key + i) * kLanes, shift);
    }
  }
  store(softmax.max + row, max);
  store(softmax.decay + row, decay);
  store(softmax.sum + row, multiply_add(load<Floats>(softmax.sum + row), decay, join(sums)));
}

void fold_scores(const Scores& scores, RunningSoftmax softmax) {
  if (scores.rows < kManyQueries) {
    for (int64_t row = 0; row < scores.rows; ++row) fold_row(scores, row, softmax);
  } else {
    for (int64_t row = 0; row < scores.rows; row += kLanes) fold_lanes(scores, row, softmax);
  }
}

// A row that saw no key on one side comes out as it was on the other.
void merge_partials(const Partial& part, int64_t width, const Partial& total) {
  for (int64_t first = 0; first < total.sums.count; first += kLanes) {
    const int64_t rows = std::min<int64_t>(total.sums.count - first, kLanes);
    const Floats old_max = read_some(total.softmax.max + first, rows);
    const Floats new_max = read_some(part.softmax.max + first, rows), max = Max{}(old_max, new_max);
    const Floats old_share = fraction_from_log(old_max - shift_for(max));
    const Floats new_share = fraction_from_log(new_max - shift_for(max));
    const Floats old_sum = read_some(total.softmax.sum + first, rows) * old_share;
    const Floats sum = multiply_add(read_some(part.softmax.sum + first, rows), new_share, old_sum);
    write_some(total.softmax.max + first, max, rows);
    write_some(total.softmax.sum + first, sum, rows);
    for (int64_t row = 0; row < rows; ++row) {
      const Floats keep = splat(old_share[row]), add = splat(new_share[row]);
      const float* from = part.sums[first + row];
      float* to = total.sums[first + row];
      for (int64_t i = 0; i < round_up(width, kPair); i += kLanes) {
        store(to + i, multiply_add(load<Floats>(from + i), add, load<Floats>(to + i) * keep));
      }
    }
  }
}

void sum_probabilities(Rows logits, int64_t ahead, const Softmax* totals, int64_t count,
                       float* weights) {
  for (int64_t row = 0; row < logits.count; ++row) {
    const float* from = logits[row];
    const Floats max = splat(totals[row].max), factor = splat(1 / totals[row].sum);
    for (int64_t i = 0; i < count; i += kLanes) {
      prefetch(uintptr_t(from + i) + ahead * sizeof(float));
      const Floats numerator = fraction_from_log(load<Floats>(from + i) - max);
      store(weights + i, multiply_add(numerator, factor, load<Floats>(weights + i)));
    }
  }
}
