// The gradients of a product whose rows are grouped by expert.
#include "../product.h"
#include "../product_gradients.h"
#include "slots.h"

namespace moe {

void transposed_matmul(Call& call) {
  const Weights w = take_weights(call, "weights");
  const Array sizes = call.operand(), dy = call.operand(), out = call.result();
  const int64_t rows = out.dim(0);
  dy.require_floats(rows * w.outputs);
  out.require_floats(rows * w.inputs);

  std::vector<Block> blocks;
  for (const Wave& wave : plan_waves(fitted_sizes(sizes, w.experts, rows), 2 * kCachedRows)) {
    blocks.insert(blocks.end(), wave.blocks.begin(), wave.blocks.end());
  }
  const int64_t strips = ceil_div(w.inputs, kCachedColumns);
  call.pool().for_each(blocks.size() * strips, [&](int64_t task) {
    const Block& block = blocks[task / strips];
    const int64_t input = task % strips * kCachedColumns;
    const int64_t count = std::min(kCachedColumns, w.inputs - input);
    const Sums sums(block.count, count);
    multiply_transposed(Matrix(dy, block.count, w.outputs, block.first * w.outputs), w,
                        block.expert, input, count, operand_type(out.dtype), sums.rows());
    sums.write(out, block.first * w.inputs + input, w.inputs);
  });
  const int64_t used = blocks.empty() ? 0 : blocks.back().first + blocks.back().count;
  std::fill(out.at(used * w.inputs), out.at(out.size()), byte{0});
}

void weight_gradient(Call& call) {
  const Array sizes = call.operand(), x = call.operand(), dy = call.operand(), out = call.result();
  const int64_t experts = sizes.size(), rows = x.dim(0), inputs = x.dim(1), outputs = dy.dim(1);
  x.require_floats(rows * inputs);
  dy.require_floats(rows * outputs);
  out.require_floats(experts * inputs * outputs);

  Tasks tasks;
  int64_t expert = 0, first = 0;
  for (const int64_t count : fitted_sizes(sizes, experts, rows)) {
    plan_weight_gradient(Matrix(x, count, inputs, first * inputs),
                         Matrix(dy, count, outputs, first * outputs), out, expert++, tasks);
    first += count;
  }
  call.pool().for_each(tasks.size(), [&](int64_t task) { tasks[task](); });
}

}  // namespace moe
