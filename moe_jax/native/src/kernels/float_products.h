// The inner loops of products with float and fp8 weights.
#pragma once

#include "rows.h"

namespace moe {

// Some columns of one matrix. Floats are row-major. fp8 lies in panels, in which each line has two
// inputs of every column and then the next two.
struct FloatPanels {
  const byte* data;
  DType dtype;
  int64_t inputs, columns;
  int64_t input_bytes, panel_bytes;  // from one input to the next, and likewise for panels
  int64_t group = inputs;
  const byte* scales = nullptr;  // of fp8: [panels][groups][kPanel], in float32 or bfloat16
  int64_t groups = 0, group_bytes = 0;
  bool adds = false;  // to what the result holds, in place of overwriting it
};

// Columns [column, column + width) of one matrix of a row-major stack.
inline FloatPanels row_major(const Array& stack, int64_t matrix, int64_t inputs, int64_t outputs,
                             int64_t column, int64_t width) {
  return {stack.at(matrix * inputs * outputs + column),
          stack.dtype,
          inputs,
          width,
          outputs * stack.item_bytes,
          kPanel * stack.item_bytes};
}

// bfloat16 instructions take this many inputs at a time. Prepared rows are filled up with zeros to
// a multiple of it, and fp8 needs groups of such a multiple to meet them.
constexpr int64_t kPairRun = 32;

// out = rows x weights
using MultiplyFloats = void (*)(const FloatPanels& weights, const byte* const* rows, Rows out);

}  // namespace moe
