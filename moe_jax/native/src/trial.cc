#include "trial.h"

namespace moe {

Trial::Buffer::Buffer(const Shape& dims, DType dtype, int64_t item_bytes)
    : shape(dims),
      array{nullptr, dtype, item_bytes, shape.data(), int64_t(shape.size())},
      memory(array.size() * item_bytes) {
  array.data = memory.get();
}

uint64_t Trial::random_bits() {
  state_ ^= state_ << 13;
  state_ ^= state_ >> 7;
  return state_ ^= state_ << 17;
}

void Trial::add_codes(const Shape& shape) {
  constexpr uint64_t kExtremes[] = {0x8080808080808080, 0x7f7f7f7f7f7f7f7f, 0, ~uint64_t{0}};
  const Array& array = operands_.emplace_back(shape, DType::kInt8, 1).array;
  for (int64_t i = 0, size = array.size(); i < size; i += 8) {
    const uint64_t bits = random_bits(), codes = bits >> 63 ? kExtremes[bits % 4] : random_bits();
    std::memcpy(array.at(i), &codes, std::min<int64_t>(8, size - i));
  }
}

template <class Draw>
void Trial::add_drawn(const Shape& shape, DType dtype, Draw draw) {
  const Array& array = operands_.emplace_back(shape, dtype, float_bytes(dtype)).array;
  std::vector<float> values(array.size());
  for (float& value : values) value = draw(random_bits());
  trusted_.from_float(values.data(), values.size(), dtype, array.data);
}

void Trial::add_scales(const Shape& shape, DType dtype) {
  add_drawn(shape, dtype, [](uint64_t bits) { return float(1 << bits % 8) / 128; });
}

void Trial::add_floats(const Shape& shape, DType dtype) {
  add_drawn(shape, dtype, [](uint64_t bits) { return float(int8_t(bits)) / 128; });
}

void Trial::add_integers(const Shape& shape, const std::vector<int32_t>& values) {
  const Array& array = operands_.emplace_back(shape, DType::kOther, sizeof(int32_t)).array;
  std::copy(values.begin(), values.end(), array.as<int32_t>(values.size()));
}

void Trial::add_result(const Shape& shape, DType dtype) {
  results_.emplace_back(shape, dtype, float_bytes(dtype));
}

const int64_t* Trial::integers(std::string_view name, size_t count) const {
  const Shape& values = integers_.at(std::string(name));
  require(values.size() == count, "an attribute has the wrong length");
  return values.data();
}

std::vector<float> Trial::answer(void (*op)(Call&), const Kernels& kernels) {
  for (Buffer& result : results_) {
    std::memset(result.array.data, 0xff, result.array.size() * result.array.item_bytes);  // NaN
  }
  next_operand_ = next_result_ = 0;
  const KernelsOnTrial using_them(kernels);
  op(*this);
  std::vector<float> values;
  for (const Buffer& result : results_) {
    const int64_t first = values.size(), size = result.array.size();
    values.resize(first + size);
    trusted_.to_float(result.array.data, result.array.dtype, size, values.data() + first);
  }
  return values;
}

bool Trial::agrees(void (*op)(Call&), float tolerance) {
  const std::vector<float> expected = answer(op, trusted_), actual = answer(op, kernels_);
  return std::equal(actual.begin(), actual.end(), expected.begin(),
                    [=](float a, float b) { return std::abs(a - b) <= tolerance; });
}

}  // namespace moe
