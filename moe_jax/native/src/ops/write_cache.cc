// Writes rows into a cache in place. XLA's own scatter converts all of a bfloat16 cache.
#include <cstring>

#include "../call.h"

namespace moe {

void write_cache(Call& call) {
  const Array cache = call.operand(), rows = call.operand();
  require(call.result().data == cache.data, "the result must alias the cache");
  const int64_t count = rows.dim(0), capacity = cache.dim(0) * cache.dim(1);
  const int32_t* slots = call.operand().as<int32_t>(count);
  const int64_t width = count > 0 ? rows.size() / count : 0;
  require(cache.size() == capacity * width && cache.item_bytes == rows.item_bytes,
          "the rows do not fit the cache");
  for (int64_t row = 0; row < count; ++row) {
    const int64_t slot = slots[row];
    if (slot < 0 || slot >= capacity) continue;
    std::memmove(cache.at(slot * width), rows.at(row * width), width * rows.item_bytes);
  }
}

}  // namespace moe
