// Rows of activations times stacked weights, whatever the weights are made of.
#pragma once

#include <vector>

#include "call.h"
#include "kernels.h"

namespace moe {

// Float rows, or int8 rows with a scale per activation group.
struct Activations {
  const byte* data;
  DType dtype;
  const float* scales = nullptr;
};

// Consecutive rows that meet the same expert.
struct Block {
  int64_t expert, first, count;
};

// Blocks that are worked on together; few enough that their scratch rows stay in cache.
struct Wave {
  std::vector<Block> blocks;
  int64_t first = 0, count = 0;
};

// Cuts groups of rows, one per expert and end to end, into blocks of at most `tile_rows`.
std::vector<Wave> plan_waves(const std::vector<int64_t>& group_sizes, int64_t tile_rows);

// Columns per task: as `wanted`, or fewer if that leaves threads idle. Always whole panels,
// and if fewer, enough of them to stream side by side.
int64_t strip_width(int64_t wanted, int64_t columns, int64_t blocks, const Pool& pool);

class Product {
 public:
  // Takes the weights from the call's next operands, as its attribute `name` describes them.
  Product(Call& call, std::string_view name);

  int64_t experts() const { return experts_; }
  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int64_t activation_groups() const { return ceil_div(inputs_, activation_group_); }
  bool is_integer() const { return bits_ != 0; }

  // Activations are prepared once per row, into the form that the inner loop reads.
  int64_t prepared_bytes() const { return prepared_bytes_; }
  bool prepares_like(const Product& other) const;
  // Prepares rows row_of(begin) .. row_of(end - 1) of x at `prepared` + begin * prepared_bytes().
  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const std::function<int64_t(int64_t)>& row_of = nullptr) const;

  // out = prepared rows x columns [column, column + width) of an expert. `column` starts a panel.
  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const;

 private:
  int64_t line_codes() const { return 32 / bits_; }
  const IntegerKernels& integer_kernels() const { return bits_ == 8 ? simd_.int8 : simd_.int4; }
  void plan_segments();
  void encode(const int8_t* codes, const float* scales, byte* prepared) const;
  void pack_panels(int64_t expert, int64_t column, int64_t width, byte* codes, float* scales) const;

  const Kernels& simd_ = kernels();
  Array values_;
  Array scales_{};
  int64_t bits_, experts_, inputs_, outputs_, weight_group_, activation_group_;
  bool is_packed_;
  int64_t lines_ = 0, weight_groups_ = 0, longest_segment_ = 0, prepared_bytes_;
  int64_t remainders_offset_ = 0;
  std::vector<Segment> segments_;
};

}  // namespace moe
