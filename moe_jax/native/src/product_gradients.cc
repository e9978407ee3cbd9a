#include "product_gradients.h"

namespace moe {

void multiply_transposed(const Matrix& dy, const Weights& w, int64_t expert, int64_t input,
                         int64_t count, DType type, Rows out, bool adds) {
  if (w.values.is_float()) {
    const Matrix rows(w.values, count, w.outputs, (expert * w.inputs + input) * w.outputs);
    return multiply(dy, rows.transposed(), type, out, adds);
  }
  require(w.is_packed, "quantized weights are not packed");
  const Kernels& simd = kernels();
  const Sums values(round_up(count, 4), kCachedDepth);
  for (int64_t first = 0; first < w.outputs; first += kCachedDepth) {
    const int64_t width = std::min(kCachedDepth, w.outputs - first);
    for (int64_t column = 0; column < width; column += kPanel) {
      const Strip panel(w, simd, expert, first + column, kPanel);
      simd.dequantize_panel({panel.codes, panel.scales, w.values.dtype, w.bits, w.group,
                             panel.group_bytes, input, input + count},
                            values.rows(0, count, column));
    }
    const Matrix block = values.matrix().rows(0, count).columns(0, width);
    multiply(dy.columns(first, width), block.transposed(), type, out, adds || first);
  }
}

void plan_weight_gradient(const Matrix& x, const Matrix& dy, const Array& out, int64_t expert,
                          Tasks& tasks) {
  constexpr int64_t kColumns = 2 * kCachedColumns;
  const int64_t inputs = x.columns(), outputs = dy.columns();
  const int64_t height = round_up(ceil_div(inputs, ceil_div(inputs, kCachedDepth)), kPanel);
  for (int64_t input = 0; input < inputs; input += height) {
    for (int64_t column = 0; column < outputs; column += kColumns) {
      tasks.push_back([=] {
        const Matrix left = x.columns(input, height).transposed();
        const Matrix right = dy.columns(column, kColumns);
        const Sums sums(left.rows(), right.columns());
        if (right.rows() == 0) sums.clear();
        multiply(left, right, operand_type(out.dtype), sums.rows());
        sums.write(out, (expert * inputs + input) * outputs + column, outputs);
      });
    }
  }
}

}  // namespace moe
