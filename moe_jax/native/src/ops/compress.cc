// Native Sparse Attention's compression of packed sequences.
#include <vector>

#include "../call.h"
#include "../kernels.h"

namespace moe {
namespace {

// A value costs so little here that the pool should count this many as one.
constexpr int64_t kValuesPerElement = 8;

// Each window's first token. Lengths may hold anything, and are cut to the tokens there are.
std::vector<int64_t> window_starts(const Array& seq_lens, int64_t tokens, int64_t block,
                                   int64_t stride) {
  const int64_t sequences = seq_lens.size();
  const int32_t* lens = seq_lens.as<int32_t>(sequences);
  std::vector<int64_t> starts;
  starts.reserve(tokens / stride);
  for (int64_t sequence = 0, first = 0; sequence < sequences; ++sequence) {
    const int64_t end = std::clamp(first + lens[sequence], first, tokens);
    for (int64_t start = first; start + block <= end; start += stride) starts.push_back(start);
    first = end;
  }
  return starts;
}

}  // namespace

void compress(Call& call) {
  const Array x = call.operand(), weight = call.operand(), seq_lens = call.operand();
  const Array out = call.result();
  const int64_t tokens = x.dim(0), heads = x.dim(1), width = x.dim(2), values = heads * width;
  const int64_t block = weight.dim(0), stride = call.integer("stride");
  require(0 < stride && stride <= block, "the stride is not between 1 and the block");
  const int64_t rows = tokens / stride;
  x.require_floats(tokens * values);
  require(out.dtype == x.dtype && out.size() == rows * values, "the result does not match x");
  const float* weights = weight.as<float>(block * heads);
  const std::vector<int64_t> starts = window_starts(seq_lens, tokens, block, stride);

  // Used and unused rows are shared out apart, so that each thread gets one long run of tokens.
  const Kernels& simd = kernels();
  const int64_t used = starts.size();
  call.pool().for_rows(used, stride * values / kValuesPerElement, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const byte* first = x.at(starts[row] * values);
      simd.sum_window({first, x.dtype, block, stride, heads, width, weights}, out.at(row * values));
    }
  });
  call.pool().for_rows(rows - used, values / kValuesPerElement, [&](int64_t begin, int64_t end) {
    std::memset(out.at((used + begin) * values), 0, (end - begin) * values * out.item_bytes);
  });
}

}  // namespace moe
