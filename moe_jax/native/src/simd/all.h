// Builds an instruction set's table of kernels from its primitives.

#include "elementwise.h"
#include "tiles.h"
#include "float_product.h"
#include "integer_dots.h"
#include "integer_product.h"
#include "attention.h"
#include "compression.h"
#include "routing.h"
#include "probes.h"

template <class Int8Dot, class Int4Dot>
constexpr Kernels make_kernels(const char* name) {
  return {
      product_kernels<Int8Dot, Int4Dot>(),
      kAttentionKernels,
      kRoutingKernels,
      probe_kernels<Int8Dot>(),
      name,
      to_float,
      from_float,
      quantize,
      add_scaled,
      swiglu,
      sum_window,
  };
}
