#include "product.h"

#include <string>

namespace moe {
namespace {

constexpr int64_t kWaveRows = 512;
constexpr int64_t kTasksPerThread = 2;

Weights take_matrices(Call& call, const int64_t* description) {
  require(*std::min_element(description + 2, description + 7) > 0, "weights have an empty axis");
  Weights w{};
  w.values = call.operand();
  w.bits = description[0];
  w.is_packed = description[1];
  w.experts = description[2];
  w.inputs = description[3];
  w.outputs = description[4];
  w.group = description[5];
  w.activation_group = description[6];
  w.meets_bfloat16 = description[7];
  w.is_integer = w.values.dtype == DType::kInt8;
  require(w.values.dtype != DType::kOther &&
              (w.bits == 8 * w.values.item_bytes || (w.is_integer && w.bits == 4)),
          "weights have the wrong type");
  const int64_t columns = w.experts * (w.is_packed ? round_up(w.outputs, kPanel) : w.outputs);
  const int64_t column_bytes = w.is_packed ? 4 * w.lines() : ceil_div(w.inputs * w.bits, 8);
  require(w.values.size() * w.values.item_bytes == columns * column_bytes,
          "weights have the wrong size");
  if (w.values.is_float()) {
    require(!w.is_packed, "float weights are row-major");
    w.group = w.inputs;
    return w;
  }
  w.scales = call.operand();
  w.scales.require_floats(columns * w.groups());
  require(w.scales.dtype != DType::kFloat16, "scales are float32 or bfloat16");
  return w;
}

}  // namespace

Weights take_weights(Call& call, std::string_view name) {
  const int64_t* description = call.integers(name, 9);
  Weights w = take_matrices(call, description);
  if (const int64_t rank = description[8]; rank > 0) {
    w.adapter = {call.operand(), call.operand(), rank, call.real(std::string(name) + "_scale")};
    w.adapter.a.require_floats(w.experts * w.inputs * rank);
    w.adapter.b.require_floats(w.experts * rank * w.outputs);
  }
  return w;
}

std::vector<Wave> plan_waves(const std::vector<int64_t>& group_sizes, int64_t tile_rows) {
  require(tile_rows > 0, "tile sizes must be positive");
  std::vector<Wave> waves;
  int64_t first = 0;
  for (size_t expert = 0; expert < group_sizes.size(); ++expert) {
    for (int64_t left = group_sizes[expert]; left > 0;) {
      const int64_t count = ceil_div(left, ceil_div(left, tile_rows));
      if (waves.empty() || waves.back().count >= kWaveRows) waves.push_back({{}, first, 0});
      waves.back().blocks.push_back({int64_t(expert), first, count});
      waves.back().count += count;
      first += count;
      left -= count;
    }
  }
  return waves;
}

int64_t strip_width(int64_t wanted, int64_t columns, int64_t blocks, const Pool& pool) {
  require(wanted > 0, "tile sizes must be positive");
  const int64_t strips = ceil_div(kTasksPerThread * pool.threads(), blocks);
  return round_up(std::min(wanted, round_up(ceil_div(columns, strips), 8 * kPanel)), kPanel);
}

Product::Product(Call& call, std::string_view name)
    : w_(take_weights(call, name)),
      arithmetic_(with_adapter(
          w_, simd_, (w_.is_integer ? integer_arithmetic : float_arithmetic)(w_, simd_))) {}

bool Product::prepares_like(const Product& other) const {
  const Weights& w = other.w_;
  return &simd_ == &other.simd_ && w_.values.dtype == w.values.dtype && w_.bits == w.bits &&
         w_.inputs == w.inputs && w_.group == w.group &&
         w_.activation_group == w.activation_group && is_adapted() == other.is_adapted();
}

}  // namespace moe
