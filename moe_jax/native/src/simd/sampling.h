// Draws the token that the reference does, but for near ties, with neither a sort nor a logarithm
// for every token.
//
// The best of logit + temperature * Gumbel noise is also the best of weight / -log(u), with the
// same uniform u. As -log(u) >= 1 - u, few tokens can beat the best so far, and only those are
// worked out.

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), as jax.random has it.
template <class Word>
MOE_INLINE void threefry(const uint32_t* key, Word& a, Word& b) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  a += keys[0], b += keys[1];
  MOE_UNROLL for (uint32_t i = 1; i <= 5; ++i) {
    MOE_UNROLL for (int by : kRotations[(i - 1) % 2]) a += b, b = (b << by | b >> (32 - by)) ^ a;
    a += keys[i % 3], b += keys[(i + 1) % 3] + i;
  }
}

class Drawing {
 public:
  // Whole runs of this many logits are passed over at once.
  static constexpr int64_t kRun = 4 * kLanes;

  explicit Drawing(const Draw& draw)
      : draw_(draw), size_(round_up(draw.count, kRun)), logits_(size_), weights_(size_) {
    std::memcpy(logits_.get(), draw.logits, draw.count * sizeof(float));
    std::fill(logits_ + draw.count, logits_ + size_, -kInfinity);
    threefry(draw.key, key_[0] = 0, key_[1] = draw.position);
  }

  int32_t token() {
    Floats largest = splat(-kInfinity);
    Ints is_sound = ~Ints{};
    for (int64_t i = 0; i < size_; i += kLanes) {
      largest = Max{}(logits(i), largest), is_sound &= logits(i) < kInfinity;
    }
    const float max = reduce(largest, Max{});
    if (reduce(~is_sound & 1, Max{}) || max == -kInfinity) return kNoToken;
    const int32_t likeliest =
        std::find(draw_.logits, draw_.logits + draw_.count, max) - draw_.logits;
    if (!(draw_.temperature > 0)) return likeliest;

    weigh(max, top_k_floor());
    const float nucleus = draw_.top_p * weight_above(-kInfinity);
    // If the best of all is outside the nucleus, so is every token that is no likelier.
    for (float bound = -kInfinity;;) {
      const int32_t best = best_above(bound, likeliest);
      bound = logits_[best];
      if (bound == max || draw_.top_p >= 1 || weight_above(bound) < nucleus) return best;
    }
  }

 private:
  MOE_INLINE Floats logits(int64_t i) const { return load<Floats>(logits_ + i); }
  MOE_INLINE Floats weights(int64_t i) const { return load<Floats>(weights_ + i); }

  // A value that only the k largest logits reach. It is found a bit at a time, from the highest,
  // among integers that are ordered like floats.
  float top_k_floor() const {
    if (draw_.top_k <= 0 || draw_.top_k >= draw_.count) return -kInfinity;
    constexpr uint32_t kSign = 1u << 31;
    const auto as_float = [](uint32_t ordered) {
      const uint32_t bits = ordered >= kSign ? ordered ^ kSign : ~ordered;
      return load<float>(&bits);
    };
    uint32_t floor = 0;
    for (uint32_t bit = kSign; bit; bit >>= 1) {
      const float tried = as_float(floor | bit);
      Ints counts{};
      for (int64_t i = 0; i < size_; i += kLanes) counts -= logits(i) >= tried;
      const int64_t count = reduce(counts, Add{});
      if (count >= draw_.top_k) floor |= bit;
      if (count == draw_.top_k) break;
    }
    return as_float(floor);
  }

  void weigh(float max, float floor) {
    for (int64_t i = 0; i < size_; i += kLanes) {
      const Floats weight = fraction_from_log((logits(i) - max) / draw_.temperature);
      store(weights_ + i, logits(i) < floor ? Floats{} : weight);
    }
  }

  float weight_above(float bound) const {
    Floats sums[kRun / kLanes] = {};
    for (int64_t i = 0; i < size_; i += kRun) {
      MOE_UNROLL for (int v = 0; v < kRun / kLanes; ++v) {
        sums[v] += logits(i + v * kLanes) > bound ? weights(i + v * kLanes) : Floats{};
      }
    }
    return reduce(join(sums), Add{});
  }

  MOE_INLINE Floats uniforms(int64_t first) const {
    Words high{}, low{};
    for (int lane = 0; lane < kLanes; ++lane) low[lane] = uint32_t(first + lane);
    threefry(key_, high, low);
    return Floats((high ^ low) >> 9 | Words(splat(1.0f))) - 1.0f;
  }

  // The winner among the tokens whose logits exceed `bound`, as those of `best` do.
  int32_t best_above(float bound, int32_t best) const {
    const auto score_of = [&](int64_t token, float uniform) {
      return weights_[token] / -std::log(std::max(uniform, std::numeric_limits<float>::min()));
    };
    float best_score = score_of(best, uniforms(best)[0]);
    for (int64_t run = 0; run < size_; run += kRun) {
      Floats heaviest{};
      MOE_UNROLL for (int i = 0; i < kRun; i += kLanes) heaviest =
          Max{}(heaviest, weights(run + i));
      if (reduce(heaviest, Max{}) < best_score * 0x1p-23f) continue;  // the least 1 - u
      Floats drawn[kRun / kLanes];
      Ints may_win{};
      MOE_UNROLL for (int v = 0; v < kRun / kLanes; ++v) {
        const int64_t i = run + v * kLanes;
        drawn[v] = uniforms(i);
        may_win |= (logits(i) > bound) & (weights(i) > best_score * (1.0f - drawn[v]));
      }
      if (!reduce(may_win & 1, Max{})) continue;
      for (int64_t i = 0; i < kRun; ++i) {
        const float score = score_of(run + i, drawn[i / kLanes][i % kLanes]);
        if (logits_[run + i] > bound && score > best_score) best = run + i, best_score = score;
      }
    }
    return best;
  }

  const Draw draw_;
  const int64_t size_;
  const Scratch<float> logits_, weights_;
  uint32_t key_[2];
};

int32_t draw_token(const Draw& draw) { return Drawing(draw).token(); }
