// Scores and top-k. Each lane chooses for a token of its own, so the choice needs no horizontal
// reduction and no branch on the data, and a token's result cannot depend on the others.

namespace routing {

// Gives `b` if either is NaN.
template <class Vector>
MOE_INLINE Vector lesser(Vector a, Vector b) {
  return a < b ? a : b;
}

MOE_INLINE Floats nan_to_lowest(Floats x) { return Max{}(x, splat(-kInfinity)); }

// Each division follows the next vector's exponential, so that it waits less for its own.
void sigmoid(float* x, int64_t count) {
  Floats pending = exponential(-load<Floats>(x));
  for (int64_t i = kLanes; i < count; i += kLanes) {
    const Floats next = exponential(-load<Floats>(x + i));
    store(x + i - kLanes, 1.0f / (1.0f + pending));
    pending = next;
  }
  store(x + count - kLanes, 1.0f / (1.0f + pending));
}

// `x` is padded with -inf to whole vectors. A NaN that the maximum drops returns through the sum.
void softmax(float* x, int64_t count) {
  Floats largest = splat(-kInfinity), sum{};
  for (int64_t i = 0; i < count; i += kLanes) largest = Max{}(largest, load<Floats>(x + i));
  largest = splat(reduce(largest, Max{}));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weight = exponential(load<Floats>(x + i) - largest);
    store(x + i, weight);
    sum += weight;
  }
  sum = splat(reduce(sum, Add{}));
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, load<Floats>(x + i) / sum);
}

// A rank packs an expert's key above its reversed id, so ranks are distinct and order as the
// reference does. Their bits are those of positive doubles, because every instruction set has a
// fast minimum and maximum for these, and few have for 64-bit integers. Zero stands for no expert.
// A vector holds the ranks of either the even or the odd lanes' tokens.
using Ranks = double __attribute__((vector_size(4 * kLanes)));
using RankBits = uint64_t __attribute__((vector_size(4 * kLanes)));

constexpr uint32_t kIdMask = (1u << kExpertIdBits) - 1;
constexpr int kRun = 8;  // ranks that are sorted at a time, in registers

// Unsigned integers that order as `x` does. Adding zero turns -0 into +0, so that the two tie.
MOE_INLINE Words ordered_bits(Floats x) {
  const Ints bits = Ints(x + 0.0f);
  return Words(bits) ^ (Words(bits >> 31) | 0x80000000);
}

MOE_INLINE RankBits widen_lanes(Words x, int parity) {
  return RankBits(x) >> 32 * parity & 0xffffffff;
}

MOE_INLINE void order(Ranks& high, Ranks& low) {
  const Ranks a = high, b = low;
  high = Max{}(a, b), low = lesser(a, b);
}

// Replaces `best`, which descends, with the largest of it and `run`.
MOE_INLINE void merge(Ranks (&best)[kRun], Ranks (&run)[kRun]) {
  // Batcher's odd-even merge sort.
  MOE_UNROLL for (int i = 0; i < kRun; i += 2) order(run[i], run[i + 1]);
  MOE_UNROLL for (int i = 0; i < kRun; i += 4) {
    order(run[i], run[i + 2]), order(run[i + 1], run[i + 3]), order(run[i + 1], run[i + 2]);
  }
  MOE_UNROLL for (int i = 0; i < 4; ++i) order(run[i], run[i + 4]);
  MOE_UNROLL for (int i = 2; i < 4; ++i) order(run[i], run[i + 2]);
  MOE_UNROLL for (int i = 1; i < 7; i += 2) order(run[i], run[i + 1]);
  // The larger of each opposite pair form a bitonic sequence, which three more rounds sort.
  MOE_UNROLL for (int i = 0; i < kRun; ++i) run[i] = Max{}(run[i], best[kRun - 1 - i]);
  MOE_UNROLL for (int distance = kRun / 2; distance > 0; distance /= 2) {
    MOE_UNROLL for (int i = 0; i < kRun; ++i) {
      if (!(i & distance)) order(run[i], run[i + distance]);
    }
  }
  MOE_UNROLL for (int i = 0; i < kRun; ++i) best[i] = run[i];
}

// Routes up to kLanes tokens at a time.
class Block {
 public:
  explicit Block(const Router& router)
      : router_(router),
        group_size_(router.experts / router.groups),
        width_(round_up(router.experts, kLanes)),
        scratch_((2 * width_ + kRun + 2 * router.groups) * kLanes),
        scores_(scratch_.get()),
        keys_(reinterpret_cast<Floats*>(scores_ + kLanes * width_)),
        merits_(keys_ + width_ + kRun),
        places_(reinterpret_cast<Ints*>(merits_ + router.groups)) {
    MOE_UNROLL for (int i = 0; i < kRun; ++i) keys_[width_ + i] = Floats{};
  }

  void route(int64_t first, int count) {
    for (int lane = 0; lane < count; ++lane) score(first + lane, scores_ + lane * width_);
    const int64_t next_end = std::min(first + count + kLanes, router_.logits.dim(0));
    upcoming_ = uintptr_t(router_.logits.at((first + count) * router_.experts));
    upcoming_end_ = uintptr_t(router_.logits.at(next_end * router_.experts));
    transpose_keys(count);
    place_groups();
    choose(first, count);
    for (int lane = 0; lane < count; ++lane) weigh(first + lane, scores_ + lane * width_);
  }

 private:
  void score(int64_t token, float* row) const {
    const int64_t experts = router_.experts, width = width_;
    store(row + width - kLanes, splat(-kInfinity));
    to_float(router_.logits.at(token * experts), router_.logits.dtype, experts, row);
    if (router_.scoring == Scoring::kSoftmax) softmax(row, width);
    if (router_.scoring == Scoring::kSigmoid) sigmoid(row, width);
  }

  // Spare lanes repeat the last token.
  void transpose_keys(int count) {
    for (int64_t i = 0; i < width_; i += kLanes) {
      const Floats bias = read_some(router_.bias + i, router_.experts - i);
      const float* row = scores_ + i;
      Floats tile[kLanes];
      MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        tile[lane] = nan_to_lowest(load<Floats>(row) + bias);
        if (lane + 1 < count) row += width_;
      }
      transpose(tile);
      MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) keys_[i + lane] = tile[lane];
    }
  }

  Floats merit(const Floats* group) const {
    Floats first = splat(-kInfinity), second = first;
    for (int64_t i = 0; i < group_size_; ++i) {
      second = Max{}(second, lesser(first, group[i]));
      first = Max{}(first, group[i]);
    }
    return router_.group_terms == 1 ? first : nan_to_lowest(first + second);
  }

  // Numbers each token's kept groups in order, from 0. The others get -1.
  void place_groups() {
    const int64_t groups = router_.groups;
    places_[0] = Ints{};
    if (groups == 1) return;
    for (int64_t g = 0; g < groups; ++g) merits_[g] = merit(keys_ + g * group_size_);
    Ints kept{};
    for (int64_t g = 0; g < groups; ++g) {
      Ints better{};  // A true comparison is -1.
      for (int64_t other = 0; other < g; ++other) better -= merits_[other] >= merits_[g];
      for (int64_t other = g + 1; other < groups; ++other) better -= merits_[other] > merits_[g];
      const Ints is_kept = better < int32_t(router_.top_groups);
      places_[g] = kept | ~is_kept;
      kept -= is_kept;
    }
  }

  // Reads a run of keys from each token's kept group number `place`. Returns their first id.
  MOE_INLINE Words read_run(int32_t place, int64_t offset, Words (&run)[kRun]) const {
    int32_t id = place * group_size_ + offset;
    Ints ids = splat(id);
    Floats keys[kRun];
    MOE_UNROLL for (int i = 0; i < kRun; ++i) keys[i] = keys_[id + i];
    for (int64_t g = place + 1; g <= place + router_.groups - router_.top_groups; ++g) {
      id += group_size_;
      const Ints here = places_[g];
      ids = here == place ? splat(id) : ids;
      MOE_UNROLL for (int i = 0; i < kRun; ++i) keys[i] = here == place ? keys_[id + i] : keys[i];
    }
    MOE_UNROLL for (int i = 0; i < kRun; ++i) run[i] = ordered_bits(keys[i]);
    return Words(ids);
  }

  // The next block's logits arrive during the search, all of them if it covers half the experts.
  MOE_INLINE void prefetch_some() {
    if (upcoming_ >= upcoming_end_) return;
    MOE_UNROLL for (size_t i = 0; i < kRun * sizeof(Floats); i += kCacheLine) {
      prefetch(upcoming_), upcoming_ += kCacheLine;
    }
  }

  // Finds the largest ranks of the even and the odd lanes, below `ceilings` if there are any.
  void find_best(int parities, const Ranks* ceilings, Ranks (&best)[2][kRun]) {
    constexpr uint64_t kExponent = uint64_t(1) << (32 + kExpertIdBits);  // makes a normal double
    for (int32_t place = 0; place < router_.top_groups; ++place) {
      for (int64_t offset = 0; offset < group_size_; offset += kRun) {
        Words keys[kRun];
        const Words reversed_ids = kIdMask - read_run(place, offset, keys);
        for (int parity = 0; parity < parities; ++parity) {
          const RankBits tag = widen_lanes(reversed_ids, parity) | kExponent;
          Ranks run[kRun];
          MOE_UNROLL for (int i = 0; i < kRun; ++i) {
            run[i] = Ranks((widen_lanes(keys[i], parity) << kExpertIdBits) + (tag - i));
          }
          if (__builtin_expect(ceilings || offset + kRun > group_size_, 0)) {
            const Ranks ceiling = ceilings ? ceilings[parity] : Ranks{} + kInfinity;
            MOE_UNROLL for (int i = 0; i < kRun; ++i) {
              if (offset + i >= group_size_) run[i] = Ranks{};
              run[i] = run[i] < ceiling ? run[i] : Ranks{};
            }
          }
          merge(best[parity], run);
          prefetch_some();
        }
      }
    }
  }

  void choose(int64_t first, int count) {
    const int64_t top_k = router_.top_k;
    Ranks ceilings[2];
    for (int64_t done = 0; done < top_k; done += kRun) {
      Ranks best[2][kRun] = {};
      find_best(count > 1 ? 2 : 1, done ? ceilings : nullptr, best);
      const int64_t found = std::min<int64_t>(kRun, top_k - done);
      for (int lane = 0; lane < count; ++lane) {
        int32_t* chosen = router_.chosen + (first + lane) * top_k + done;
        for (int i = 0; i < found; ++i) {
          chosen[i] = ~RankBits(best[lane % 2][i])[lane / 2] & kIdMask;
        }
      }
      ceilings[0] = best[0][kRun - 1], ceilings[1] = best[1][kRun - 1];
    }
  }

  void weigh(int64_t token, const float* scores) const {
    const int64_t top_k = router_.top_k;
    const int32_t* chosen = router_.chosen + token * top_k;
    float* weights = router_.weights + token * top_k;
    float sum = 0;
    for (int64_t i = 0; i < top_k; ++i) sum += scores[chosen[i]];
    const float divisor = router_.normalize ? sum + 1e-20f : 1, scale = router_.scale;
    for (int64_t i = 0; i < top_k; ++i) weights[i] = scores[chosen[i]] / divisor * scale;
  }

  const Router router_;
  const int64_t group_size_, width_;
  const Scratch<float> scratch_;
  float* const scores_;   // [kLanes][width]
  Floats* const keys_;    // [width + kRun]: score plus bias, with NaN as -inf
  Floats* const merits_;  // [groups]
  Ints* const places_;    // [groups]
  uintptr_t upcoming_ = 0, upcoming_end_ = 0;
};

}  // namespace routing

void route_tokens(const Router& router, int64_t begin, int64_t end) {
  routing::Block block(router);
  for (int64_t first = begin; first < end; first += kLanes) {
    block.route(first, std::min<int64_t>(kLanes, end - first));
  }
}

constexpr int32_t kTaken = std::numeric_limits<int32_t>::min();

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

constexpr RoutingKernels kRoutingKernels{route_tokens, take_largest};
