// Rows of activations times stacked weights, whatever the weights are made of.
#pragma once

#include <vector>

#include "arithmetic.h"
#include "call.h"

namespace moe {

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

// From the call's next operands, as its attribute `name` describes them.
Weights take_weights(Call& call, std::string_view name);

class Product {
 public:
  Product(Call& call, std::string_view name);

  int64_t experts() const { return w_.experts; }
  int64_t inputs() const { return w_.inputs; }
  int64_t outputs() const { return w_.outputs; }
  int64_t activation_group() const { return w_.activation_group; }
  int64_t activation_groups() const { return w_.activation_groups(); }
  bool is_integer() const { return w_.is_integer; }
  bool is_adapted() const { return w_.adapter.rank > 0; }

  // Activations are prepared once per row, into the form that the inner loop reads.
  int64_t prepared_bytes() const { return arithmetic_->prepared_bytes(); }
  bool prepares_like(const Product& other) const;
  // Prepares rows row_of(begin) .. row_of(end - 1) of x at `prepared` + begin * prepared_bytes().
  void prepare(const Activations& x, int64_t begin, int64_t end, byte* prepared,
               const RowOf& row_of = nullptr) const {
    arithmetic_->prepare(x, begin, end, prepared, row_of);
  }

  // out = prepared rows x columns [column, column + width) of an expert. `column` starts a panel.
  void multiply(int64_t expert, const byte* const* rows, int64_t column, int64_t width,
                Rows out) const {
    arithmetic_->multiply(expert, rows, column, width, out);
  }

 private:
  const Kernels& simd_ = kernels();
  const Weights w_;
  const std::unique_ptr<const Arithmetic> arithmetic_;
};

}  // namespace moe
