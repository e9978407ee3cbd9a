// The inner loops that each instruction set supplies. Everything else is compiled once.
#pragma once

// Every standard header that simd/ needs comes in here, ahead of any target pragma. Otherwise the
// linker could hand the portable path a copy of a library function compiled for AVX2.
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/attention.h"
#include "kernels/gradients.h"
#include "kernels/probes.h"
#include "kernels/products.h"
#include "kernels/routing.h"
#include "kernels/sampling.h"

namespace moe {

// `block` tokens of [heads][width] values. The next window likely starts `stride` tokens later.
struct Window {
  const byte* tokens;
  DType dtype;
  int64_t block, stride, heads, width;
  const float* weights;  // [block][heads]
};

struct Kernels : ProductKernels, RoutingKernels, GradientKernels, ProbeKernels {
  // The second may round probabilities to bfloat16. It needs queries, keys and values of that type,
  // and many rows.
  AttentionKernels attention, bfloat16_attention;
  const char* name;

  void (*to_float)(const byte* from, DType dtype, int64_t count, float* to);
  void (*from_float)(const float* from, int64_t count, DType dtype, byte* to);
  void (*quantize)(const float* x, int64_t count, int64_t group, int8_t* codes, float* scales);
  void (*quantize_weights)(const float* x, int64_t count, int64_t group, int64_t bits,
                           int8_t* codes, uint16_t* bfloat16_scales);
  void (*add_scaled)(const float* x, float factor, int64_t count, float* sum);
  void (*swiglu)(const float* gate, const float* up, int64_t count, float* out);
  void (*normalize)(float* x, int64_t count, const float* scale, float eps);
  void (*rotate_heads)(Rows heads, const float* turns, int64_t pairs, bool interleaved);
  int32_t (*draw_token)(const Draw& draw);
  void (*sum_window)(const Window& window, byte* out);  // one token's worth, in the same dtype
};

// The sets that can run here, the best first; null past the last.
const Kernels* supported_kernels(int index);
// What the named set gets wrong on this processor in a quick test, or an empty string.
const char* kernels_fault(const char* name);
// Switches to the named set, or to the best for an empty name. Returns null if it cannot run here,
// or if it has never run on hardware and has a fault.
const Kernels* select_kernels(const char* name);
const Kernels& kernels();

}  // namespace moe
