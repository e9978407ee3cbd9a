// Products with int8 and int4 weights, for which activations are quantized to int8.
#include <vector>

#include "arithmetic.h"

namespace moe {
namespace {

class IntegerArithmetic final : public Arithmetic {
 public:
  IntegerArithmetic(const Weights& weights, const Kernels& simd);
  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of) const override;
  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const override;

 private:
  int64_t line_codes() const { return 32 / w_.bits; }
  void plan_segments();

  const IntegerKernels& integer_ = w_.bits == 8 ? simd_.int8 : simd_.int4;
  const int64_t lines_ = w_.lines(), groups_ = w_.groups();
  std::vector<Segment> segments_;
  Segments plan_{nullptr, 0, 0, /*is_regular=*/true};
};

IntegerArithmetic::IntegerArithmetic(const Weights& weights, const Kernels& simd)
    : Arithmetic(weights, simd) {
  plan_segments();
}

void IntegerArithmetic::plan_segments() {
  int64_t encoded_bytes = 0;
  segments_.reserve(groups_ + w_.activation_groups());
  for (int64_t begin = 0, weight_group = 0, activation_group = 0; begin < w_.inputs;) {
    const int64_t weight_end = (weight_group + 1) * w_.group;
    const int64_t activation_end = (activation_group + 1) * w_.activation_group;
    const int64_t scale_end = std::min({weight_end, activation_end, w_.inputs});
    const int64_t first_line = begin * w_.bits / 32;
    const int64_t end = std::min(scale_end, (first_line + kPassLines) * line_codes());
    const int64_t lines = ceil_div(end * w_.bits, 32) - first_line;
    const bool resumes = begin > 0 && segments_.back().suspends;
    segments_.push_back({begin, end, first_line, lines, weight_group, activation_group,
                         encoded_bytes, resumes, end < scale_end});
    encoded_bytes += lines * integer_.encoded_line_bytes;
    plan_.longest_segment = std::max(plan_.longest_segment, lines);
    plan_.is_regular &= end - begin == kRegularSegment;
    weight_group += end == weight_end;
    activation_group += end == activation_end;
    begin = end;
  }
  const int64_t header_bytes = segments_.size() * sizeof(SegmentHeader);
  for (Segment& segment : segments_) segment.offset += header_bytes;
  plan_.segments = segments_.data(), plan_.segment_count = segments_.size();
  const int64_t most_remainders = integer_.has_remainders ? lines_ + segments_.size() : 0;
  row_bytes_ = header_bytes + encoded_bytes + most_remainders * sizeof(Remainder);
  require(row_bytes_ <= std::numeric_limits<uint32_t>::max(), "rows are too long");
}

void IntegerArithmetic::prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
                                const RowOf& row_of) const {
  const int64_t groups = w_.activation_groups();
  const Scratch<float> widened(w_.inputs), scales(groups);
  const Scratch<int8_t> codes(w_.inputs);
  for (int64_t index = begin; index < end; ++index) {
    const int64_t row = row_of ? row_of(index) : index;
    byte* to = prepared + index * prepared_bytes();
    if (x.scales) {
      integer_.encode(plan_, reinterpret_cast<const int8_t*>(x.data) + row * w_.inputs,
                      x.scales + row * groups, to);
      continue;
    }
    const byte* from = x.data + row * w_.inputs * float_bytes(x.dtype);
    const float* values = reinterpret_cast<const float*>(from);
    if (x.dtype != DType::kFloat32) {
      simd_.to_float(from, x.dtype, w_.inputs, widened.get());
      values = widened.get();
    }
    simd_.quantize(values, w_.inputs, w_.activation_group, codes.get(), scales.get());
    integer_.encode(plan_, codes.get(), scales.get(), to);
  }
}

void IntegerArithmetic::multiply(int64_t expert, const byte* const* rows, int64_t column,
                                 int64_t width, Rows out) const {
  const Strip strip(w_, simd_, expert, column, width);
  integer_.multiply({plan_, strip.codes, strip.scales, strip.group_bytes, ceil_div(width, kPanel),
                     lines_, groups_},
                    rows, out);
}

}  // namespace

std::unique_ptr<const Arithmetic> integer_arithmetic(const Weights& weights, const Kernels& simd) {
  return std::make_unique<IntegerArithmetic>(weights, simd);
}

}  // namespace moe
