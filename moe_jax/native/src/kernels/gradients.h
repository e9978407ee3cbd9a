// The inner loops of training: rearranging a product's operands, and what lies between products.
#pragma once

#include "rows.h"

namespace moe {

// Rows of floats: those that lie one after another, or some that are picked from them.
struct StoredRows {
  const byte* operator[](int64_t row) const { return data + (picks ? picks[row] : row) * stride; }

  const byte* data;
  DType dtype;
  int64_t count, width, stride;
  const int64_t* picks = nullptr;
};

// Where a matrix of float32 or bfloat16 goes. Its last panel is filled up with zeros.
struct PackedMatrix {
  byte* data;
  DType dtype;
  int64_t row_bytes, panel_bytes;
};

// Inputs [begin, end) of a panel of packed weights. `begin` is a multiple of kPanel.
struct QuantizedPanel {
  const byte *codes, *scales;
  DType dtype;
  int64_t bits, group, group_bytes, begin, end;
};

// A query sees those of a tile's keys [begin, end) that are in its segment.
struct SeenKeys {
  int32_t begin, end, segment;
  const int32_t* segments;  // of the keys; null if all are the query's
};

// The logits that a query has seen so far: their largest, and the sum of exp(logit - largest).
struct SeenLogits {
  float max = -kInfinity, sum = 0;
};

struct GradientKernels {
  void (*pack)(const StoredRows& from, const PackedMatrix& to);
  void (*pack_transposed)(const StoredRows& from, const PackedMatrix& to);
  // Each input becomes a row. `to` has room for a multiple of four.
  void (*dequantize_panel)(const QuantizedPanel& panel, Rows to);

  // out = scale * x times a row-major matrix of few columns. `out` has room for whole panels.
  void (*multiply_narrow)(const float* x, const StoredRows& matrix, float scale, float* out);

  // For h = weight * silu(gate) * up, turns gate and up into their gradients and dh into h.
  // Returns the weight's gradient.
  float (*swiglu_backward)(float* gate, float* up, float* dh, float weight, int64_t count);

  // In the next two, `count` is a multiple of kPanel, and x has a query's products with the keys.
  // Turns x into the weights of the values, and scales the `width` sums of earlier ones to match.
  void (*weigh_keys)(float* x, int64_t count, const SeenKeys& keys, float scale, SeenLogits& seen,
                     float* sums, int64_t width);
  // Turns x into probabilities p, and their gradients dp into those of x. `mean` is p . dp.
  void (*softmax_backward)(float* x, float* dp, int64_t count, const SeenKeys& keys, float scale,
                           float lse, float mean);
};

}  // namespace moe
