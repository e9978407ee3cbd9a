// Builds an instruction set's table of kernels from its primitives.

#include "elementwise.h"
#include "float_product.h"
#include "integer_product.h"
#include "attention.h"
#include "compression.h"
#include "routing.h"

template <class Int8Dot, class Int4Dot>
constexpr Kernels make_kernels(const char* name) {
  return {
      name,
      to_float,
      from_float,
      quantize,
      add_scaled,
      swiglu,
      sum_window,
      {Int8Dot::kEncodedLineBytes, Int8Dot::encode, multiply_integers<Int8Dot>},
      {Int4Dot::kEncodedLineBytes, Int4Dot::encode, multiply_integers<Int4Dot>},
      multiply_floats,
      pack_queries,
      score_keys,
      sum_values,
      update_softmax,
      sum_probabilities,
      sigmoid,
      rank_keys,
      sum_largest,
      take_largest,
  };
}
