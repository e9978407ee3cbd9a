// Each thread keeps a few freed blocks of each size. The allocator is slow to align small blocks,
// and hands large ones back to the system, so that every call would fault their pages in again.
#include "array.h"

namespace moe {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr int kSmallestPower = 8, kLargestPower = 22, kBlocksPerSize = 6;
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kLargestKept = 0;  // so that every block is checked at its true size
#else
constexpr size_t kLargestKept = size_t{1} << kLargestPower;
#endif

struct Shelf {
  int count = 0;
  void* blocks[kBlocksPerSize];

  ~Shelf() {
    while (count > 0) ::operator delete(blocks[--count], kAlignment);
  }
};

thread_local Shelf shelves[kLargestPower + 1];

// Of the smallest power of two that holds `bytes`.
int exponent(size_t bytes) {
  return bytes <= 1 << kSmallestPower ? kSmallestPower : 64 - __builtin_clzll(bytes - 1);
}

}  // namespace

void* borrow_memory(size_t bytes) {
  if (bytes > kLargestKept) return ::operator new(bytes, kAlignment);
  Shelf& shelf = shelves[exponent(bytes)];
  if (shelf.count > 0) return shelf.blocks[--shelf.count];
  return ::operator new(size_t{1} << exponent(bytes), kAlignment);
}

void give_back_memory(void* memory, size_t bytes) noexcept {
  Shelf* shelf = bytes > kLargestKept ? nullptr : &shelves[exponent(bytes)];
  if (shelf && shelf->count < kBlocksPerSize) {
    shelf->blocks[shelf->count++] = memory;
  } else {
    ::operator delete(memory, kAlignment);
  }
}

}  // namespace moe
