// Dispatch, experts and combine in one call. Rows are never gathered: each token is prepared once,
// and every expert it goes to reads that copy.
#include <optional>

#include "../product.h"
#include "slots.h"

namespace moe {
namespace {

class PreparedRows {
 public:
  PreparedRows(const Product& product, const Activations& x, int64_t count, const Pool& pool)
      : stride_(product.prepared_bytes()), data_(count * stride_) {
    pool.for_rows(count, product.inputs(),
                  [&](int64_t begin, int64_t end) { product.prepare(x, begin, end, data_.get()); });
  }
  const byte* operator[](int64_t row) const { return data_ + row * stride_; }

 private:
  int64_t stride_;
  Scratch<byte> data_;
};

// What gate and up give down. If their strips hold whole groups, each is quantized as it is made,
// and only a quarter of the bytes pass between the threads.
class HiddenRows {
 public:
  HiddenRows(const Product& down, int64_t count, int64_t strip)
      : width_(down.inputs()),
        group_(down.activation_group()),
        groups_(down.activation_groups()),
        is_quantized_(down.is_integer() && !down.is_adapted() &&
                      (strip % group_ == 0 || strip >= width_)),
        floats_(count * (is_quantized_ ? groups_ : width_)),
        codes_(is_quantized_ ? count * width_ : 0) {}

  // May overwrite `gate`.
  void write(int64_t row, int64_t column, float* gate, const float* up, int64_t count) const {
    if (!is_quantized_) return simd_.swiglu(gate, up, count, floats_ + row * width_ + column);
    simd_.swiglu(gate, up, count, gate);
    simd_.quantize(gate, count, group_, codes_ + row * width_ + column,
                   floats_ + row * groups_ + column / group_);
  }

  Activations activations() const {
    if (!is_quantized_) return {reinterpret_cast<const byte*>(floats_.get()), DType::kFloat32};
    return {reinterpret_cast<const byte*>(codes_.get()), DType::kInt8, floats_.get()};
  }

 private:
  const Kernels& simd_ = kernels();
  int64_t width_, group_, groups_;
  bool is_quantized_;
  Scratch<float> floats_;  // the values, or the scales of their codes
  Scratch<int8_t> codes_;
};

}  // namespace

void moe_ffn(Call& call) {
  const Pool& pool = call.pool();
  const Kernels& simd = kernels();
  const Product gate(call, "gate"), up(call, "up"), down(call, "down");
  const Array x = call.operand(), ids = call.operand(), out = call.result();
  const int64_t tokens = ids.dim(0), top_k = ids.dim(1);
  const int64_t inputs = gate.inputs(), width = gate.outputs(), outputs = down.outputs();
  const float* weights = call.operand().as<float>(tokens * top_k);
  x.require_floats(tokens * inputs);
  out.require_floats(tokens * outputs);
  require(up.inputs() == inputs && up.outputs() == width && down.inputs() == width &&
              up.experts() == gate.experts() && down.experts() == gate.experts(),
          "gate, up and down do not fit together");

  // For the backward pass: each slot's results of gate and up, or zeros if it is skipped.
  const std::optional<Array> kept =
      call.integer("keeps") ? std::optional(call.result()) : std::nullopt;
  if (kept) kept->require_floats(tokens * top_k * 2 * width);

  const SortedSlots sorted =
      sort_slots(ids.as<int32_t>(tokens * top_k), tokens * top_k, gate.experts());
  if (kept && int64_t(sorted.slots.size()) < tokens * top_k) {
    std::fill(kept->data, kept->at(kept->size()), byte{0});
  }
  const PreparedRows gate_input(gate, {x.data, x.dtype}, tokens, pool);
  std::optional<PreparedRows> own_up_input;
  if (!up.prepares_like(gate)) own_up_input.emplace(up, Activations{x.data, x.dtype}, tokens, pool);
  const PreparedRows& up_input = own_up_input ? *own_up_input : gate_input;

  // A task owns its strip of every token's total, so sums need no lock and keep a fixed order.
  const int64_t strip = strip_width(call.integer("down_columns"), outputs, 1, pool);
  const int64_t strips = ceil_div(outputs, strip);
  const Scratch<float> totals(strips * tokens * strip);
  const auto total = [&](int64_t task, int64_t token) {
    return totals + (task * tokens + token) * strip;
  };
  pool.for_rows(strips, tokens * strip, [&](int64_t begin, int64_t end) {
    std::fill(total(begin, 0), total(end, 0), 0.0f);
  });

  const int64_t tile_rows = call.integer("rows");
  for (const Wave& wave : plan_waves(sorted.group_sizes, tile_rows)) {
    const Scratch<const byte*> gate_rows(wave.count), up_rows(wave.count), down_rows(wave.count);
    const Scratch<int64_t> token(wave.count);
    for (int64_t i = 0; i < wave.count; ++i) {
      token[i] = sorted.slots[wave.first + i] / top_k;
      gate_rows[i] = gate_input[token[i]];
      up_rows[i] = up_input[token[i]];
    }

    const int64_t up_strip = strip_width(call.integer("columns"), width, wave.blocks.size(), pool);
    const int64_t up_strips = ceil_div(width, up_strip);
    const HiddenRows hidden(down, wave.count, up_strip);
    pool.for_each(wave.blocks.size() * up_strips, [&](int64_t task) {
      const Block& block = wave.blocks[task / up_strips];
      const int64_t first = block.first - wave.first, column = task % up_strips * up_strip;
      const int64_t count = std::min(up_strip, width - column);
      const Scratch<float> sums(2 * block.count * up_strip);
      const Rows gates{sums.get(), block.count, up_strip};
      const Rows ups{gates[block.count], block.count, up_strip};
      gate.multiply(block.expert, gate_rows + first, column, count, gates);
      up.multiply(block.expert, up_rows + first, column, count, ups);
      for (int64_t i = 0; i < block.count; ++i) {
        if (kept) {
          const int64_t at = 2 * sorted.slots[block.first + i] * width + column;
          simd.from_float(gates[i], count, kept->dtype, kept->at(at));
          simd.from_float(ups[i], count, kept->dtype, kept->at(at + width));
        }
        hidden.write(first + i, column, gates[i], ups[i], count);
      }
    });

    const PreparedRows down_input(down, hidden.activations(), wave.count, pool);
    for (int64_t i = 0; i < wave.count; ++i) down_rows[i] = down_input[i];

    pool.for_each(strips, [&](int64_t task) {
      const int64_t column = task * strip, count = std::min(strip, outputs - column);
      const Scratch<float> sums(std::min(tile_rows, wave.count) * strip);
      for (const Block& block : wave.blocks) {
        const int64_t first = block.first - wave.first;
        down.multiply(block.expert, down_rows + first, column, count,
                      {sums.get(), block.count, strip});
        for (int64_t i = 0; i < block.count; ++i) {
          simd.add_scaled(sums + i * strip, weights[sorted.slots[block.first + i]], count,
                          total(task, token[first + i]));
        }
      }
    });
  }

  pool.for_rows(tokens, outputs, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t column = 0; column < outputs; column += strip) {
        simd.from_float(total(column / strip, token), std::min(strip, outputs - column), out.dtype,
                        out.at(token * outputs + column));
      }
    }
  });
}

}  // namespace moe
