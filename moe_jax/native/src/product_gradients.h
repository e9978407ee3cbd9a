// The two gradients of a product with stacked weights.
#pragma once

#include <vector>

#include "arithmetic.h"
#include "matrix.h"

namespace moe {

// Work that may run in any order, and side by side.
using Tasks = std::vector<std::function<void()>>;

// out = dy x the transpose of an expert's rows [input, input + count), without its adapter; or with
// `adds`, out += that. `input` is a multiple of kPanel, and quantized weights are packed.
void multiply_transposed(const Matrix& dy, const Weights& weights, int64_t expert, int64_t input,
                         int64_t count, DType type, Rows out, bool adds = false);

// Adds the tasks that set an expert's matrix of `out` to the transpose of x, times dy.
void plan_weight_gradient(const Matrix& x, const Matrix& dy, const Array& out, int64_t expert,
                          Tasks& tasks);

}  // namespace moe
