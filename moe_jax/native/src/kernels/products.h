// The inner loops of the products.
#pragma once

#include "float_products.h"

namespace moe {

// A panel of integer weights is a run of lines, each holding four bytes of every column: four int8
// codes, or eight int4 codes plus 8, the first four in the low nibbles.

// The most lines of a panel that are worked on in one go.
constexpr int64_t kPassLines = 256;

// A stretch of the input axis over which both scales are constant. Neighbours may share a line;
// each then has its own copy of the activations, with zeros for the other's.
struct Segment {
  int64_t begin, end;
  int64_t first_line, lines;
  int64_t weight_group, activation_group;
  int64_t offset;  // of its encoded activations in a prepared row
  // A stretch of over kPassLines lines is cut into parts, which hand their integer sums on.
  bool resumes, suspends;

  int64_t end_line() const { return first_line + lines; }
};

// A prepared row of integer activations is one header per segment, then the encoded segments, then
// any remainders.
struct SegmentHeader {
  float scale;
  int32_t start;  // of every sum; cancels what weights that are multiplied as unsigned add
  uint32_t remainders_begin, remainders_end;  // in bytes, into the row
};

// Activations taken out of a line of a segment, to be multiplied on their own.
struct Remainder {
  int32_t line;
  uint32_t codes;
};

// The length that `load` gives groups, for which the loops are unrolled.
constexpr int64_t kRegularSegment = 32;

struct Segments {
  const Segment* segments;
  int64_t segment_count, longest_segment;  // the latter in lines
  bool is_regular;                         // whether each has kRegularSegment inputs
};

struct IntegerPanels : Segments {
  const byte* codes;    // [count][lines][kLineBytes]
  const byte* scales;   // [count][groups][kPanel], in float32 or bfloat16
  int64_t group_bytes;  // of one group's scales in a panel
  int64_t count, lines, groups;

  const byte* panel_codes(int64_t panel) const { return codes + panel * lines * kLineBytes; }
  const byte* panel_scales(int64_t panel) const { return scales + panel * groups * group_bytes; }
  // The end of the segments from `begin` on that lie within so many lines.
  int64_t end_of_pass(int64_t begin, int64_t pass_lines) const {
    const int64_t limit = segments[begin].first_line + pass_lines;
    if (lines <= limit) return segment_count;
    const auto fits = [=](const Segment& segment) { return segment.end_line() <= limit; };
    return std::partition_point(segments + begin, segments + segment_count, fits) - segments;
  }
};

struct IntegerKernels {
  int64_t encoded_line_bytes;  // of the activations that meet one line of weights
  bool has_remainders;         // for which a prepared row needs room, one for each line
  void (*encode)(const Segments& plan, const int8_t* codes, const float* scales, byte* prepared);
  void (*multiply)(const IntegerPanels& panels, const byte* const* prepared_rows, Rows out);
};

struct ProductKernels {
  IntegerKernels int8, int4;
  // For rows of float32, and, if the processor has such products, of bfloat16. The latter takes
  // only bfloat16 and fp8 weights.
  MultiplyFloats multiply_floats, multiply_bfloats;
};

}  // namespace moe
