#include "instruction_sets.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "trial.h"

namespace moe {
namespace {

// What is known about a set. Each question is asked once, and only if the answer is needed.
struct Candidate {
  InstructionSet set;
  std::optional<bool> is_supported{};
  Kernels kernels{};
  std::optional<std::string> fault{};
};

std::map<int, Candidate, std::greater<>>& by_rank() {
  static std::map<int, Candidate, std::greater<>> candidates;
  return candidates;
}

std::mutex choosing;
std::atomic<const Kernels*> selected{nullptr};
thread_local const Kernels* on_trial = nullptr;

bool is_supported(Candidate& candidate);

Candidate* find_supported(std::string_view name) {
  for (auto& [rank, candidate] : by_rank()) {
    if (name == candidate.set.name && is_supported(candidate)) return &candidate;
  }
  return nullptr;
}

// Also fills the table. A set's base may be missing, if the compiler could not build it.
bool is_supported(Candidate& candidate) {
  if (candidate.is_supported) return *candidate.is_supported;
  const InstructionSet& set = candidate.set;
  const Candidate* base = set.base ? find_supported(set.base) : nullptr;
  candidate.is_supported = (base || !set.base) && set.is_supported();
  if (!*candidate.is_supported) return false;
  if (base) candidate.kernels = base->kernels;
  set.fill(candidate.kernels);
  candidate.kernels.name = set.name;
  return true;
}

// The known answers are those of the best set that has run on hardware.
std::string find_fault(const Kernels& kernels) {
  for (auto& [rank, trusted] : by_rank()) {
    if (trusted.set.has_run_on_hardware && is_supported(trusted)) {
      return find_wrong_answer(kernels, trusted.kernels);
    }
  }
  return "there is no set to compare it with";
}

const std::string& fault_of(Candidate& candidate) {
  if (!candidate.fault) candidate.fault = find_fault(candidate.kernels);
  return *candidate.fault;
}

}  // namespace

Registration::Registration(const InstructionSet& set) {
  by_rank().emplace(set.rank, Candidate{set});
}

const Kernels* supported_kernels(int index) {
  const std::lock_guard lock(choosing);
  for (auto& [rank, candidate] : by_rank()) {
    if (is_supported(candidate) && index-- == 0) return &candidate.kernels;
  }
  return nullptr;
}

const char* kernels_fault(const char* name) {
  const std::lock_guard lock(choosing);
  Candidate* candidate = find_supported(name);
  return candidate ? fault_of(*candidate).c_str() : "";
}

const Kernels* select_kernels(const char* name) {
  const std::lock_guard lock(choosing);
  for (auto& [rank, candidate] : by_rank()) {
    const bool is_wanted = *name == '\0' || std::strcmp(name, candidate.set.name) == 0;
    if (!is_wanted || !is_supported(candidate)) continue;
    if (candidate.set.has_run_on_hardware || fault_of(candidate).empty()) {
      return selected = &candidate.kernels;
    }
  }
  return nullptr;
}

const Kernels& kernels() {
  const Kernels* current = on_trial ? on_trial : selected.load();
  return *(current ? current : select_kernels(""));
}

KernelsOnTrial::KernelsOnTrial(const Kernels& kernels) { on_trial = &kernels; }
KernelsOnTrial::~KernelsOnTrial() { on_trial = nullptr; }

}  // namespace moe
