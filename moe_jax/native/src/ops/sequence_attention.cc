// Attention over whole sequences and its gradients, a tile of logits at a time.
#include <deque>
#include <vector>

#include "../call.h"
#include "../matrix.h"

namespace moe {
namespace {

constexpr int64_t kQueries = 256, kKeys = 128;

// The queries [first, first + count) of a block, which are all that may see a tile of keys.
struct Tile {
  int64_t key, keys, first, count;
  bool is_one_segment;  // of the keys
};

// q is [batch][length][groups][heads][width]; k and v lack the heads.
struct Problem {
  explicit Problem(Call& call)
      : q(call.operand()), k(call.operand()), v(call.operand()), scale(call.real("scale")) {
    batch = q.dim(0), length = q.dim(1), groups = q.dim(2), heads = q.dim(3);
    width = q.dim(4), value_width = v.dim(3);
    is_causal = call.integer("causal"), window = call.integer("window");
    q.require_floats(queries() * width);
    k.require_floats(batch * length * groups * width);
    v.require_floats(batch * length * groups * value_width);
    const int32_t* given = call.operand().as<int32_t>(batch * length);
    segments.assign(given, given + batch * length);
    segments.resize(segments.size() + kPanel);  // They are read in whole vectors.
  }

  int64_t queries() const { return batch * length * groups * heads; }
  int64_t blocks() const { return ceil_div(length, kQueries); }
  // Keys [begin(query), end(query)) are in reach.
  int64_t begin(int64_t query) const { return std::max<int64_t>(query + 1 - window, 0); }
  int64_t end(int64_t query) const { return is_causal ? query + 1 : length; }

  const Array q, k, v;
  const float scale;
  const DType type = operand_type(q.dtype);
  int64_t batch, length, groups, heads, width, value_width, window;
  bool is_causal;
  std::vector<int32_t> segments;
};

// Consecutive queries of one head.
class QueryBlock {
 public:
  // `pair` counts the groups of all sequences.
  QueryBlock(const Problem& problem, int64_t pair, int64_t head, int64_t block)
      : p_(problem),
        sequence_(pair / p_.groups),
        group_(pair % p_.groups),
        head_(group_ * p_.heads + head),
        first_(block * kQueries) {}

  int64_t size() const { return std::min(kQueries, p_.length - first_); }
  // A query's place among those of all sequences and heads.
  int64_t index(int64_t query) const {
    return (sequence_ * p_.length + first_ + query) * stride() + head_;
  }
  int64_t stride() const { return p_.groups * p_.heads; }

  Matrix queries(const Array& x, int64_t width) const {
    return StoredRows{x.at(index(0) * width), x.dtype, size(), width,
                      stride() * width * x.item_bytes};
  }
  Matrix keys(const Array& x, int64_t width, const Tile& tile) const {
    const int64_t first = (sequence_ * p_.length + tile.key) * p_.groups + group_;
    return StoredRows{x.at(first * width), x.dtype, tile.keys, width,
                      p_.groups * width * x.item_bytes};
  }

  template <class Body>
  void for_tiles(Body body) const {
    const int64_t end = p_.end(first_ + size() - 1);
    for (int64_t key = p_.begin(first_); key < end; key += kKeys) {
      const int64_t keys = std::min(kKeys, end - key);
      int32_t low = segments_[key], high = low;
      for (int64_t i = key; i < key + keys; ++i) {
        low = std::min(low, segments_[i]), high = std::max(high, segments_[i]);
      }
      const auto may_see = [&](int64_t query) {
        return p_.begin(query) < key + keys && p_.end(query) > key && segments_[query] >= low &&
               segments_[query] <= high;
      };
      int64_t first = 0, last = size() - 1;
      while (first <= last && !may_see(first_ + first)) ++first;
      while (first <= last && !may_see(first_ + last)) --last;
      if (first <= last) body(Tile{key, keys, first, last + 1 - first, low == high});
    }
  }

  SeenKeys seen_by(int64_t query, const Tile& tile) const {
    const int64_t at = first_ + query;
    const bool sees_segment = tile.is_one_segment && segments_[at] == segments_[tile.key];
    return {int32_t(p_.begin(at) - tile.key), int32_t(std::min(p_.end(at) - tile.key, tile.keys)),
            segments_[at], sees_segment ? nullptr : segments_ + tile.key};
  }

 private:
  const Problem& p_;
  const int64_t sequence_, group_, head_, first_;
  const int32_t* const segments_ = p_.segments.data() + sequence_ * p_.length;
};

void attend(const Problem& p, const QueryBlock& block, const Array& out, float* lse) {
  const Kernels& simd = kernels();
  const LeftOperand q(block.queries(p.q, p.width), p.type);
  const Sums sums(block.size(), p.value_width);
  sums.clear();
  std::vector<SeenLogits> seen(block.size());
  block.for_tiles([&](const Tile& tile) {
    const Sums weights(tile.count, tile.keys);
    RightOperand(block.keys(p.k, p.width, tile).transposed(), p.type)
        .multiply(q.rows(tile.first), weights.rows(), /*adds=*/false);
    for (int64_t i = 0, query = tile.first; i < tile.count; ++i, ++query) {
      simd.weigh_keys(weights[i], round_up(tile.keys, kPanel), block.seen_by(query, tile), p.scale,
                      seen[query], sums[query], p.value_width);
    }
    multiply(weights.matrix(), block.keys(p.v, p.value_width, tile), p.type,
             sums.rows(tile.first, tile.count), /*adds=*/true);
  });
  for (int64_t query = 0; query < block.size(); ++query) {
    const float share = 1 / seen[query].sum;
    for (int64_t i = 0; i < p.value_width; ++i) sums[query][i] *= share;
    lse[block.index(query)] = seen[query].max + std::log(seen[query].sum);
  }
  sums.write(out, block.index(0) * p.value_width, block.stride() * p.value_width);
}

// What the backward pass reads and writes for each query. `means` are out . d_out.
struct QueryGradients {
  const float *lse, *means;
  Array d_out, dq;
};

// The gradients of one key head, or one thread's share of them.
struct KeyGradients {
  explicit KeyGradients(const Problem& p) : dk(p.length, p.width), dv(p.length, p.value_width) {}
  const Sums dk, dv;
};

void pull_back(const Problem& p, const QueryBlock& block, const QueryGradients& of_queries,
               const KeyGradients& of_keys) {
  const Kernels& simd = kernels();
  const Matrix q = block.queries(p.q, p.width);
  const Matrix d_out = block.queries(of_queries.d_out, p.value_width);
  const LeftOperand q_rows(q, p.type), d_out_rows(d_out, p.type);
  const RightOperand q_panels(q, p.type), d_out_panels(d_out, p.type);
  const Sums dq(block.size(), p.width);
  dq.clear();
  block.for_tiles([&](const Tile& tile) {
    const Matrix k = block.keys(p.k, p.width, tile), v = block.keys(p.v, p.value_width, tile);
    const Sums weights(tile.count, tile.keys), d_logits(tile.count, tile.keys);
    RightOperand(k.transposed(), p.type).multiply(q_rows.rows(tile.first), weights.rows(), false);
    RightOperand(v.transposed(), p.type)
        .multiply(d_out_rows.rows(tile.first), d_logits.rows(), false);
    for (int64_t i = 0, query = tile.first; i < tile.count; ++i, ++query) {
      const int64_t at = block.index(query);
      simd.softmax_backward(weights[i], d_logits[i], round_up(tile.keys, kPanel),
                            block.seen_by(query, tile), p.scale, of_queries.lse[at],
                            of_queries.means[at]);
    }
    const auto add_to_keys = [&](const Sums& factors, const RightOperand& rows, const Sums& to) {
      const LeftOperand by_key(factors.matrix().transposed(), p.type);
      rows.multiply(by_key.rows(), tile.first, tile.count, to.rows(tile.key, tile.keys), true);
    };
    multiply(d_logits.matrix(), k, p.type, dq.rows(tile.first, tile.count), /*adds=*/true);
    add_to_keys(d_logits, q_panels, of_keys.dk);
    add_to_keys(weights, d_out_panels, of_keys.dv);
  });
  dq.write(of_queries.dq, block.index(0) * p.width, block.stride() * p.width);
}

}  // namespace

void sequence_attention(Call& call) {
  const Problem p(call);
  const Array out = call.result();
  out.require_floats(p.queries() * p.value_width);
  float* lse = call.result().as<float>(p.queries());
  call.pool().for_each(p.batch * p.groups * p.heads * p.blocks(), [&](int64_t task) {
    const int64_t head = task / p.blocks(), block = p.blocks() - 1 - task % p.blocks();
    attend(p, {p, head / p.heads, head % p.heads, block}, out, lse);
  });
}

void sequence_attention_backward(Call& call) {
  const Pool& pool = call.pool();
  const Problem p(call);
  const float* lse = call.operand().as<float>(p.queries());
  const float* means = call.operand().as<float>(p.queries());
  const QueryGradients of_queries{lse, means, call.operand(), call.result()};
  const Array dk = call.result(), dv = call.result();
  of_queries.d_out.require_floats(p.queries() * p.value_width);
  of_queries.dq.require_floats(p.q.size());
  dk.require_floats(p.k.size());
  dv.require_floats(p.v.size());

  // With fewer key heads than threads, several threads each sum a share of a head's gradients.
  const int64_t pairs = p.batch * p.groups, blocks = p.heads * p.blocks();
  const int64_t together = std::min(pairs, 2 * pool.threads());
  const int64_t shares = std::min(ceil_div(2 * pool.threads(), together), blocks);
  std::deque<KeyGradients> of_keys;
  for (int64_t i = 0; i < together * shares; ++i) of_keys.emplace_back(p);
  for (int64_t first = 0; first < pairs; first += together) {
    const int64_t count = std::min(together, pairs - first);
    pool.for_each(count * shares, [&](int64_t task) {
      of_keys[task].dk.clear(), of_keys[task].dv.clear();
      for (int64_t i = task % shares; i < blocks; i += shares) {
        pull_back(p, {p, first + task / shares, i % p.heads, i / p.heads}, of_queries,
                  of_keys[task]);
      }
    });
    pool.for_each(2 * count, [&](int64_t task) {
      const int64_t pair = first + task / 2, width = task % 2 ? p.value_width : p.width;
      const auto share = [&](int64_t i) -> const Sums& {
        const KeyGradients& both = of_keys[task / 2 * shares + i];
        return task % 2 ? both.dv : both.dk;
      };
      for (int64_t i = 1; i < shares; ++i) {
        kernels().add_scaled(share(i)[0], 1, share(i)[p.length] - share(i)[0], share(0)[0]);
      }
      const int64_t place = pair / p.groups * p.length * p.groups + pair % p.groups;
      share(0).write(task % 2 ? dv : dk, place * width, p.groups * width);
    });
  }
}

}  // namespace moe
