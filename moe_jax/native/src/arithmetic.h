// What a product does differently for integer weights and for float ones.
#pragma once

#include <functional>

#include "kernels.h"

namespace moe {

// Float a [experts][inputs][rank] and b [experts][rank][outputs]. A rank of 0 is no adapter.
struct Adapter {
  Array a, b;
  int64_t rank;
  float scale;
};

// Stacked weights [experts][inputs][outputs], row-major or packed in panels.
struct Weights {
  Array values, scales;
  int64_t bits, experts, inputs, outputs;
  int64_t group, activation_group;  // how many inputs share a scale
  bool is_integer, is_packed;
  bool meets_bfloat16;  // whether the activations have that type, or may be rounded to it
  Adapter adapter;

  int64_t lines() const { return ceil_div(inputs * bits, 32); }  // of a panel
  int64_t groups() const { return ceil_div(inputs, group); }
  int64_t activation_groups() const { return ceil_div(inputs, activation_group); }
};

// Columns [column, column + width) of an expert, in panels. Row-major codes are packed on the spot.
class Strip {
 public:
  Strip(const Weights& weights, const Kernels& simd, int64_t expert, int64_t column, int64_t width);

  const byte* codes;    // [panels][lines][kLineBytes]
  const byte* scales;   // [panels][groups][kPanel], in float32 or bfloat16
  int64_t group_bytes;  // of one group's scales in a panel

 private:
  Scratch<byte> own_codes_;
  Scratch<float> own_scales_;
};

// Float rows, or int8 rows with a scale per activation group.
struct Activations {
  const byte* data;
  DType dtype;
  const float* scales = nullptr;
};

using RowOf = std::function<int64_t(int64_t)>;

// `Product` describes these functions, and is their only caller.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  // An odd number of cache lines keeps the rows of a tile in different cache sets.
  int64_t prepared_bytes() const { return (ceil_div(row_bytes_, kCacheLine) | 1) * kCacheLine; }
  virtual void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
                       const RowOf& row_of) const = 0;
  virtual void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                        Rows out) const = 0;

 protected:
  Arithmetic(const Weights& weights, const Kernels& simd) : w_(weights), simd_(simd) {}

  const Weights w_;
  const Kernels& simd_;
  int64_t row_bytes_ = 0;  // what a prepared row needs
};

std::unique_ptr<const Arithmetic> integer_arithmetic(const Weights& weights, const Kernels& simd);
std::unique_ptr<const Arithmetic> float_arithmetic(const Weights& weights, const Kernels& simd);
std::unique_ptr<const Arithmetic> with_adapter(const Weights& weights, const Kernels& simd,
                                               std::unique_ptr<const Arithmetic> base);

}  // namespace moe
