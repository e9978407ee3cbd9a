// The inner loops that each instruction set supplies. Everything else is compiled once.
#pragma once

// Every standard header that simd/ needs comes in here, ahead of any target pragma. Otherwise the
// linker could hand the portable path a copy of a library function compiled for AVX2.
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "array.h"

namespace moe {

// Products work on panels of this many output columns.
constexpr int64_t kPanel = 16;
// A panel of integer weights is a run of lines, each holding four bytes of every column: four int8
// codes, or eight int4 codes plus 8, the first four in the low nibbles.
constexpr int64_t kLineBytes = 4 * kPanel;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A stretch of the input axis over which both scales are constant. Neighbours may share a line;
// each then has its own copy of the activations, with zeros for the other's.
struct Segment {
  int64_t begin, end;
  int64_t first_line, lines;
  int64_t weight_group, activation_group;
};

// A prepared row of integer activations is one header per segment, then the encoded segments.
struct SegmentHeader {
  float scale;
  int32_t offset;  // what weights that are multiplied as unsigned add to every sum
};

// Float32 rows a fixed distance apart, each with room for a whole number of panels.
struct Rows {
  float* data;
  int64_t count, stride;
  float* operator[](int64_t row) const { return data + row * stride; }
};

struct IntegerPanels {
  const byte* codes;    // [count][lines][kLineBytes]
  const float* scales;  // [count][groups][kPanel]
  int64_t count, lines, groups;
  const Segment* segments;
  int64_t segment_count, longest_segment;  // the latter in lines
};

struct IntegerKernels {
  int64_t encoded_line_bytes;  // of the activations that meet one line of weights
  int32_t (*encode)(const int8_t* codes, int64_t lines, byte* encoded);  // returns the offset
  void (*multiply)(const IntegerPanels& panels, const byte* const* prepared_rows, Rows out);
};

struct FloatMatrix {
  const byte* data;
  DType dtype;
  int64_t rows, columns, stride;
};

// One head's vectors in a cache of [slots][heads][width] values.
struct CacheRows {
  const byte* data;
  DType dtype;
  int64_t width, heads, head;
  const int64_t* slots;
  const int64_t* upcoming;  // for each of `slots`, a slot * heads + head to prefetch
  int64_t count;
};

// `block` tokens of [heads][width] values. The next window likely starts `stride` tokens later.
struct Window {
  const byte* tokens;
  DType dtype;
  int64_t block, stride, heads, width;
  const float* weights;  // [block][heads]
};

struct Softmax {
  float max = -kInfinity;
  float sum = 0;
};

struct Kernels {
  const char* name;

  void (*to_float)(const byte* from, DType dtype, int64_t count, float* to);
  void (*from_float)(const float* from, int64_t count, DType dtype, byte* to);
  float (*quantize)(const float* x, int64_t count, int8_t* codes);  // returns the scale
  void (*add_scaled)(const float* x, float factor, int64_t count, float* sum);
  void (*swiglu)(const float* gate, const float* up, int64_t count, float* out);
  void (*sum_window)(const Window& window, byte* out);  // one token's worth, in the same dtype

  IntegerKernels int8, int4;
  // out = rows x weights, where each of `rows` points at float32 values.
  void (*multiply_floats)(const byte* const* rows, const FloatMatrix& weights, Rows out);

  // Scales queries into the form that score_keys takes: packed_rows(count) times their width,
  // rounded up to kPanel.
  void (*pack_queries)(const CacheRows& queries, float scale, float* packed);
  // scores += queries x keys^T, and out += probabilities x values. Each element of `out` adds its
  // terms in the order of the keys. attention_scratch gives the size of `panels`.
  void (*score_keys)(const float* packed, const CacheRows& keys, float* panels, Rows scores);
  void (*sum_values)(Rows probabilities, const CacheRows& values, float* panels, Rows out);
  // Folds a block of scores, padded with -inf to whole panels, into an online softmax. Leaves
  // unnormalized probabilities in their place and rescales `out` to match.
  void (*update_softmax)(float* scores, int64_t count, Softmax& state, float* out, int64_t width);
  // weights += each row's probabilities under its finished softmax, in whole panels. Prefetches the
  // logits that lie `ahead` values further on.
  void (*sum_probabilities)(Rows logits, int64_t ahead, const Softmax* totals, int64_t count,
                            float* weights);

  void (*sigmoid)(float* x, int64_t count);
  // Integers that order as x + bias does, with NaN as -inf. All are above INT32_MIN.
  void (*rank_keys)(const float* x, const float* bias, int64_t count, int32_t* keys);
  // The sum of the one or two largest values that `keys` stand for.
  float (*sum_largest)(const int32_t* keys, int64_t count, int64_t terms);
  // The first largest key's index; that key becomes INT32_MIN. `count` is whole panels.
  int64_t (*take_largest)(int32_t* keys, int64_t count);
};

constexpr int64_t kManyRows = 8;

constexpr int64_t packed_rows(int64_t rows) {
  return rows < kManyRows ? rows : round_up(rows, kPanel);
}
// Room for a few keys and a block's transposed scores, or for two panels of values. `keys` and
// `key_width` are whole panels.
constexpr int64_t attention_scratch(int64_t rows, int64_t keys, int64_t key_width) {
  return rows < kManyRows ? 0 : kPanel * key_width + keys * std::max(packed_rows(rows), 2 * kPanel);
}

// A file in isa/ announces itself by defining one of these. The highest supported rank wins.
struct InstructionSet {
  InstructionSet(const Kernels& kernels, int rank, bool supported);
};

// Switches to the named set, or to the best for an empty name. Returns null if it cannot run here.
const Kernels* select_kernels(const char* name);
const Kernels& kernels();

}  // namespace moe
