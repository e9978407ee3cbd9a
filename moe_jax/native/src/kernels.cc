#include "kernels.h"

#include <atomic>
#include <map>

namespace moe {
namespace {

std::map<int, const Kernels*, std::greater<>>& supported_by_rank() {
  static std::map<int, const Kernels*, std::greater<>> sets;
  return sets;
}

std::atomic<const Kernels*> selected{nullptr};

}  // namespace

InstructionSet::InstructionSet(const Kernels& kernels, int rank, bool supported) {
  if (supported) supported_by_rank()[rank] = &kernels;
}

const Kernels* supported_kernels(int index) {
  for (const auto& [rank, candidate] : supported_by_rank()) {
    if (index-- == 0) return candidate;
  }
  return nullptr;
}

const Kernels* select_kernels(const char* name) {
  for (const auto& [rank, candidate] : supported_by_rank()) {
    if (*name == '\0' || std::strcmp(name, candidate->name) == 0) return selected = candidate;
  }
  return nullptr;
}

const Kernels& kernels() {
  const Kernels* current = selected;
  return *(current ? current : select_kernels(""));
}

}  // namespace moe
