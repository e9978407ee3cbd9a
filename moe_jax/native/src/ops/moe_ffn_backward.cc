// The gradients of moe_ffn, from its input and its pre-activations. It takes a few experts at a
// time, so nothing as large as a row for every slot is ever written.
#include <deque>
#include <optional>

#include "../product.h"
#include "../product_gradients.h"
#include "slots.h"

namespace moe {
namespace {

constexpr int64_t kRowsPerThread = 256;  // of the experts that are worked on together

void run(const Pool& pool, Tasks& tasks) {
  pool.for_each(tasks.size(), [&](int64_t task) { tasks[task](); });
  tasks.clear();
}

// Calls body(first, count) on nearly equal pieces of `rows`.
template <class Body>
void for_pieces(int64_t rows, int64_t most, Body body) {
  for (int64_t first = 0, count; first < rows; first += count) {
    body(first, count = ceil_div(rows - first, ceil_div(rows - first, most)));
  }
}

// One of the three stacks of weights, and the gradients that are wanted of it.
struct Stack {
  Stack(Call& call, std::string_view name) : w(take_weights(call, name)) {}

  void take_results(Call& call, bool of_matrix, bool of_adapter) {
    const int64_t rank = w.adapter.rank;
    if (of_matrix) dw.emplace(call.result()).require_floats(w.experts * w.inputs * w.outputs);
    if (!of_adapter) return;
    require(rank > 0, "there is no adapter");
    da.emplace(call.result()).require_floats(w.experts * w.inputs * rank);
    db.emplace(call.result()).require_floats(w.experts * rank * w.outputs);
  }

  const Weights w;
  std::optional<Array> dw, da, db;
};

// The backward pass of y = x @ w + scale * (x @ a) @ b, for the rows of one expert.
class Projection {
 public:
  Projection(const Stack& stack, int64_t expert, DType type, const Matrix& x, const Matrix& dy)
      : stack_(stack), expert_(expert), type_(type), x_(x), dy_(dy) {}

  // For an adapter, the rows of dy must pass through this before `pull_back`.
  void read_dy(int64_t first, int64_t count) const {
    if (!rank_) return;
    const Matrix b(w_.adapter.b, rank_, w_.outputs, expert_ * rank_ * w_.outputs);
    narrow(dy_.rows(first, count), b.transposed(), dy_b_.rows(first, count));
  }
  // And those of x through this, before `plan_weight_gradients`.
  void read_x(int64_t first, int64_t count) const {
    if (stack_.db) narrow(x_.rows(first, count), a(), x_a_.rows(first, count));
  }

  // The gradient of some columns of x's rows from `first` on.
  void pull_back(int64_t first, int64_t column, int64_t width, Rows out, bool adds) const {
    multiply_transposed(dy_.rows(first, out.count), w_, expert_, column, width, type_, out, adds);
    if (!rank_) return;
    multiply(dy_b_.matrix().rows(first, out.count), a().rows(column, width).transposed(),
             DType::kFloat32, out, /*adds=*/true);
  }

  void plan_weight_gradients(Tasks& tasks) const {
    if (stack_.dw) plan_weight_gradient(x_, dy_, *stack_.dw, expert_, tasks);
    if (stack_.da) plan_weight_gradient(x_, dy_b_.matrix(), *stack_.da, expert_, tasks);
    if (stack_.db) plan_weight_gradient(x_a_.matrix(), dy_, *stack_.db, expert_, tasks);
  }

 private:
  Matrix a() const { return {w_.adapter.a, w_.inputs, rank_, expert_ * w_.inputs * rank_}; }
  void narrow(const Matrix& rows, const Matrix& factor, Rows out) const {
    multiply(rows, factor, DType::kFloat32, out);
    for (int64_t i = 0; i < out.count; ++i) {
      for (int64_t r = 0; r < rank_; ++r) out[i][r] *= w_.adapter.scale;
    }
  }

  const Stack& stack_;
  const Weights& w_ = stack_.w;
  const int64_t expert_, rank_ = w_.adapter.rank;
  const DType type_;
  const Matrix x_, dy_;
  const Sums x_a_{rank_ ? x_.rows() : 0, rank_}, dy_b_{rank_ ? x_.rows() : 0, rank_};
};

struct Problem {
  explicit Problem(Call& call)
      : gate(call, "gate"), up(call, "up"), down(call, "down"), x(call.operand()) {
    const Array ids = call.operand();
    tokens = ids.dim(0), top_k = ids.dim(1), hidden = gate.w.inputs, width = gate.w.outputs;
    weights = call.operand().as<float>(tokens * top_k);
    kept = call.operand(), dy = call.operand(), dx = call.result();
    dweights = call.result().as<float>(tokens * top_k);
    const int64_t* wanted = call.integers("wanted", 6);
    for (Stack* stack : {&gate, &up, &down}) {
      stack->take_results(call, wanted[0], wanted[1]);
      wanted += 2;
    }
    for (const Array& rows : {x, dy, dx}) rows.require_floats(tokens * hidden);
    kept.require_floats(tokens * top_k * 2 * width);
    require(up.w.inputs == hidden && up.w.outputs == width && down.w.inputs == width &&
                down.w.outputs == hidden && up.w.experts == gate.w.experts &&
                down.w.experts == gate.w.experts,
            "gate, up and down do not fit together");
    sorted = sort_slots(ids.as<int32_t>(tokens * top_k), tokens * top_k, gate.w.experts);
    for (const int64_t slot : sorted.slots) token_of.push_back(slot / top_k);
  }

  Stack gate, up, down;
  Array x, kept, dy, dx;
  int64_t tokens, top_k, hidden, width;
  const float* weights;
  float* dweights;
  SortedSlots sorted;
  std::vector<int64_t> token_of;  // each sorted slot
};

// An expert and all its rows, which are the sorted slots from `first` on.
class Expert {
 public:
  Expert(const Problem& problem, int64_t expert, int64_t first)
      : p_(problem), expert_(expert), first_(first) {}

  int64_t rows() const { return rows_; }

  // Goes back through down and the activation.
  void activations(int64_t first, int64_t count) const {
    const Kernels& simd = kernels();
    down_.read_dy(first, count);
    for (int64_t column = 0; column < p_.width; column += kCachedColumns) {
      const int64_t width = std::min(kCachedColumns, p_.width - column);
      down_.pull_back(first, column, width, h_.rows(first, count, column), /*adds=*/false);
    }
    for (int64_t i = first; i < first + count; ++i) {
      const int64_t slot = p_.sorted.slots[first_ + i];
      simd.to_float(p_.kept.at(2 * slot * p_.width), p_.kept.dtype, p_.width, d_gate_[i]);
      simd.to_float(p_.kept.at((2 * slot + 1) * p_.width), p_.kept.dtype, p_.width, d_up_[i]);
      p_.dweights[slot] =
          simd.swiglu_backward(d_gate_[i], d_up_[i], h_[i], p_.weights[slot], p_.width);
    }
    for (const Projection* each : {&gate_, &up_}) each->read_dy(first, count);
    for (const Projection* each : {&gate_, &up_, &down_}) each->read_x(first, count);
  }

  void add_token_gradients(int64_t column, int64_t width, const Sums& totals) const {
    for_pieces(rows_, 2 * kCachedRows, [&](int64_t first, int64_t count) {
      const Sums sums(count, width);
      gate_.pull_back(first, column, width, sums.rows(), /*adds=*/false);
      up_.pull_back(first, column, width, sums.rows(), /*adds=*/true);
      for (int64_t i = 0; i < count; ++i) {
        kernels().add_scaled(sums[i], 1, width, totals[p_.token_of[first_ + first + i]] + column);
      }
    });
  }

  void plan_weight_gradients(Tasks& tasks) const {
    for (const Projection* each : {&gate_, &up_, &down_}) each->plan_weight_gradients(tasks);
  }

 private:
  Matrix own(const Array& rows) const {
    return Matrix(rows, p_.tokens, p_.hidden).picked(p_.token_of.data() + first_, rows_);
  }

  const Problem& p_;
  const int64_t expert_, first_, rows_ = p_.sorted.group_sizes[expert_];
  const DType type_ = operand_type(p_.dx.dtype);
  const Sums d_gate_{rows_, p_.width}, d_up_{rows_, p_.width}, h_{rows_, p_.width};
  const Projection gate_{p_.gate, expert_, type_, own(p_.x), d_gate_.matrix()};
  const Projection up_{p_.up, expert_, type_, own(p_.x), d_up_.matrix()};
  const Projection down_{p_.down, expert_, type_, h_.matrix(), own(p_.dy)};
};

}  // namespace

void moe_ffn_backward(Call& call) {
  const Pool& pool = call.pool();
  const Problem p(call);
  std::fill_n(p.dweights, p.tokens * p.top_k, 0.0f);
  const Sums totals(p.tokens, p.hidden);
  totals.clear();
  // A task owns its strip of every token's total, so sums need no lock and keep a fixed order.
  const int64_t strip = strip_width(kCachedColumns, p.hidden, 1, pool);

  Tasks tasks;
  for (int64_t next = 0, first = 0; next < p.gate.w.experts;) {
    std::deque<Expert> experts;
    for (const int64_t end = first + kRowsPerThread * pool.threads();
         first < end && next < p.gate.w.experts;) {
      first += experts.emplace_back(p, next++, first).rows();
    }
    for (const Expert& expert : experts) {
      for_pieces(expert.rows(), kCachedRows, [&](int64_t row, int64_t count) {
        tasks.push_back([&expert, row, count] { expert.activations(row, count); });
      });
    }
    run(pool, tasks);
    for (int64_t column = 0; column < p.hidden; column += strip) {
      tasks.push_back([&, column, width = std::min(strip, p.hidden - column)] {
        for (const Expert& expert : experts) expert.add_token_gradients(column, width, totals);
      });
    }
    for (const Expert& expert : experts) expert.plan_weight_gradients(tasks);
    run(pool, tasks);
  }
  totals.write(p.dx, 0, p.hidden);
}

}  // namespace moe
