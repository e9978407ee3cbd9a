// Moving rows to their experts and back.
#include "../call.h"
#include "../kernels.h"
#include "slots.h"

namespace moe {
namespace {

// Row i of `to` becomes the row of the token that owns sorted slot i, or zeros past the last slot.
void gather(const byte* from, int64_t tokens, int64_t top_k, const SortedSlots& sorted,
            const Array& to, const Pool& pool) {
  const int64_t rows = tokens * top_k, row_bytes = to.size() / rows * to.item_bytes;
  pool.for_rows(rows, row_bytes / 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (i < int64_t(sorted.slots.size())) {
        std::memcpy(to.data + i * row_bytes, from + sorted.slots[i] / top_k * row_bytes, row_bytes);
      } else {
        std::memset(to.data + i * row_bytes, 0, row_bytes);
      }
    }
  });
}

}  // namespace

void dispatch(Call& call) {
  const Pool& pool = call.pool();
  const Array ids = call.operand(), sizes = call.result();
  const int64_t tokens = ids.dim(0), top_k = ids.dim(1), slots = tokens * top_k;
  require(slots > 0, "there are no slots to dispatch");
  const SortedSlots sorted = sort_slots(ids.as<int32_t>(slots), slots, sizes.size());
  std::copy(sorted.group_sizes.begin(), sorted.group_sizes.end(), sizes.as<int32_t>(sizes.size()));
  int32_t* positions = call.result().as<int32_t>(slots);
  std::fill_n(positions, slots, -1);
  for (size_t row = 0; row < sorted.slots.size(); ++row) positions[sorted.slots[row]] = row;

  const int64_t group = call.integer("quantize_group");
  if (group == 0) {
    for (int64_t leaves = call.integer("leaves"); leaves > 0; --leaves) {
      const Array from = call.operand(), to = call.result();
      require(from.dim(0) == tokens && to.size() == from.size() * top_k &&
                  to.item_bytes == from.item_bytes,
              "dispatched rows have the wrong size");
      gather(from.data, tokens, top_k, sorted, to, pool);
    }
    return;
  }

  const Array x = call.operand(), code_rows = call.result(), scale_rows = call.result();
  const int64_t width = x.dim(1), groups = ceil_div(width, group);
  x.require_floats(tokens * width);
  code_rows.as<int8_t>(slots * width);
  scale_rows.as<float>(slots * groups);
  const Kernels& simd = kernels();
  const Scratch<int8_t> codes(tokens * width);
  const Scratch<float> scales(tokens * groups);
  pool.for_rows(tokens, width, [&](int64_t begin, int64_t end) {
    const Scratch<float> row(width);
    for (int64_t token = begin; token < end; ++token) {
      simd.to_float(x.at(token * width), x.dtype, width, row.get());
      simd.quantize(row.get(), width, group, codes + token * width, scales + token * groups);
    }
  });
  gather(reinterpret_cast<const byte*>(codes.get()), tokens, top_k, sorted, code_rows, pool);
  gather(reinterpret_cast<const byte*>(scales.get()), tokens, top_k, sorted, scale_rows, pool);
}

void combine(Call& call) {
  const Array y = call.operand(), slots = call.operand(), out = call.result();
  const int64_t rows = y.dim(0), width = y.dim(1), tokens = slots.dim(0), top_k = slots.dim(1);
  const int32_t* positions = slots.as<int32_t>(tokens * top_k);
  const float* weights = call.operand().as<float>(tokens * top_k);
  y.require_floats(rows * width);
  out.require_floats(tokens * width);
  const Kernels& simd = kernels();
  call.pool().for_rows(tokens, top_k * width, [&](int64_t begin, int64_t end) {
    const Scratch<float> row(width), sum(width);
    for (int64_t token = begin; token < end; ++token) {
      std::fill_n(sum.get(), width, 0.0f);
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const int64_t position = positions[slot];
        if (position < 0 || position >= rows) continue;
        simd.to_float(y.at(position * width), y.dtype, width, row.get());
        simd.add_scaled(row.get(), weights[slot], width, sum.get());
      }
      simd.from_float(sum.get(), width, out.dtype, out.at(token * width));
    }
  });
}

}  // namespace moe
