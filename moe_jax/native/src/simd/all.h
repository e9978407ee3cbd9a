// Builds an instruction set's table of kernels from its primitives. Only the loops that the set
// puts in its table are compiled.

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-function"
#include "elementwise.h"
#include "tiles.h"
#include "float_lines.h"
#include "float_product.h"
#include "integer_dots.h"
#include "byte_dot.h"
#include "integer_product.h"
#include "attention.h"
#include "gradients.h"
#include "compression.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"
#include "weight_quantizer.h"
#include "probes.h"
#pragma GCC diagnostic pop

template <class Int8Dot, class Int4Dot>
void fill_all(Kernels& kernels) {
  kernels = {
      product_kernels<Int8Dot, Int4Dot>(),
      kRoutingKernels,
      kGradientKernels,
      probe_kernels<Int8Dot>(),
      kAttentionKernels,
      kAttentionKernels,
      /*name=*/nullptr,
      to_float,
      from_float,
      quantize,
      quantize_weights,
      add_scaled,
      swiglu,
      normalize,
      rotate_heads,
      draw_token,
      sum_window,
  };
}

template <class Int8Dot, class Int4Dot>
void fill_integers(Kernels& kernels) {
  kernels.int8 = integer_kernels<Int8Dot>();
  kernels.int4 = integer_kernels<Int4Dot>();
  kernels.spin_int8 = probe_kernels<Int8Dot>().spin_int8;
}
