// Products whose rows are grouped by expert or by head.
#include <numeric>

#include "../product.h"
#include "slots.h"

namespace moe {
namespace {

Activations take_activations(Call& call, const Product& product, int64_t rows) {
  const Array x = call.operand();
  if (x.is_float()) {
    x.require_floats(rows * product.inputs());
    return {x.data, x.dtype};
  }
  require(product.is_integer(), "quantized activations need integer weights");
  x.as<int8_t>(rows * product.inputs());
  return {x.data, x.dtype, call.operand().as<float>(rows * product.activation_groups())};
}

// Position i, counted through the groups, stands for row row_of(i) of both x and `out`.
void multiply_groups(Call& call, const Product& product, const std::vector<int64_t>& group_sizes,
                     const std::function<int64_t(int64_t)>& row_of, const Array& out,
                     int64_t out_rows) {
  const Pool& pool = call.pool();
  const Kernels& simd = kernels();
  const int64_t columns = product.outputs();
  out.require_floats(out_rows * columns);
  const Activations x = take_activations(call, product, out_rows);

  for (const Wave& wave : plan_waves(group_sizes, call.integer("rows"))) {
    const Scratch<byte> prepared(wave.count * product.prepared_bytes());
    const Scratch<const byte*> rows(wave.count);
    const auto prepare = [&](int64_t begin, int64_t end) {
      product.prepare(x, begin, end, prepared.get(),
                      [&](int64_t i) { return row_of(wave.first + i); });
      for (int64_t i = begin; i < end; ++i) rows[i] = prepared + i * product.prepared_bytes();
    };

    const int64_t strip = strip_width(call.integer("columns"), columns, wave.blocks.size(), pool);
    const int64_t strips = ceil_div(columns, strip);
    // Rows that one task has to itself are best prepared there, in its cache.
    if (strips > 1) pool.for_rows(wave.count, product.inputs(), prepare);
    pool.for_each(wave.blocks.size() * strips, [&](int64_t task) {
      const Block& block = wave.blocks[task / strips];
      const int64_t first = block.first - wave.first;
      if (strips == 1) prepare(first, first + block.count);
      const int64_t column = task % strips * strip, width = std::min(strip, columns - column);
      const Scratch<float> sums(block.count * strip);
      product.multiply(block.expert, rows + first, column, width, {sums.get(), block.count, strip});
      for (int64_t i = 0; i < block.count; ++i) {
        simd.from_float(sums + i * strip, width, out.dtype,
                        out.at(row_of(block.first + i) * columns + column));
      }
    });
  }
}

}  // namespace

void grouped_matmul(Call& call) {
  const Product product(call, "weights");
  const Array out = call.result();
  const int64_t rows = out.dim(0);
  const std::vector<int64_t> group_sizes = fitted_sizes(call.operand(), product.experts(), rows);
  const int64_t used = std::accumulate(group_sizes.begin(), group_sizes.end(), int64_t{0});
  multiply_groups(call, product, group_sizes, [](int64_t i) { return i; }, out, rows);
  std::fill(out.at(used * product.outputs()), out.at(out.size()), byte{0});
}

// out[token, head] = x[token, head] x weights[head]
void head_matmul(Call& call) {
  const Product product(call, "weights");
  const Array out = call.result();
  const int64_t tokens = out.dim(0), heads = product.experts();
  const auto row_of = [=](int64_t i) { return i % tokens * heads + i / tokens; };
  multiply_groups(call, product, std::vector<int64_t>(heads, tokens), row_of, out, tokens * heads);
}

}  // namespace moe
