// How the files in isa/ announce themselves.
#pragma once

#include "kernels.h"

namespace moe {

struct InstructionSet {
  const char* name;
  int rank;          // the highest that works here is chosen
  const char* base;  // the set that this one extends, or null
  bool (*is_supported)();
  void (*fill)(Kernels& kernels);  // every entry, or with a base, those that it improves
  bool has_run_on_hardware;        // if not, it must give the known answers before it is chosen
};

// Calls none of the set's functions, so the order in which files are initialized does not matter.
struct Registration {
  explicit Registration(const InstructionSet& set);
};

}  // namespace moe
