// The problems that an instruction set must get right before it is first trusted. Between them they
// reach every entry that a set replaces, in each of its regimes, and take about a millisecond.
#include <numeric>

#include "trial.h"

namespace moe {
namespace {

struct IntegerProblem {
  std::vector<int32_t> expert_rows;
  int64_t inputs, outputs, group;
  DType scales;
};

bool multiplies(Trial trial, int64_t bits, const IntegerProblem& problem) {
  const auto& [expert_rows, inputs, outputs, group, scales] = problem;
  const int64_t experts = expert_rows.size(), groups = ceil_div(inputs, group);
  const int64_t rows = std::accumulate(expert_rows.begin(), expert_rows.end(), 0);
  trial.set_integers("weights", {bits, /*packed=*/1, experts, inputs, outputs, group, group});
  trial.set_integer("rows", rows);
  trial.set_integer("columns", outputs);
  trial.add_codes({experts, outputs, inputs * bits / 8});
  trial.add_scales({experts, outputs, groups}, scales);
  trial.add_integers({experts}, expert_rows);
  trial.add_codes({rows, inputs});
  trial.add_scales({rows, groups}, DType::kFloat32);
  trial.add_result({rows, outputs});
  return trial.agrees(grouped_matmul);
}

template <int kBits>
bool multiplies_integers(const Kernels& kernels, const Kernels& trusted) {
  const IntegerProblem problems[] = {
      // Weights that are streamed, shared by tiles of each height, and expanded.
      {{1, 2, 3, 4, 5, 6, 7, 9, 11, 19, 20, 21, 23}, 64, 48, 32, DType::kBFloat16},
      // Groups long enough for AMX, with one tile of rows and with two.
      {{1, 47}, 192, 48, 128, DType::kFloat32},
      // A group that takes two passes.
      {{1, 19}, kPassLines * 32 / kBits + 64, 16, 4096, DType::kBFloat16},
  };
  return std::all_of(std::begin(problems), std::end(problems), [&](const IntegerProblem& problem) {
    return multiplies({kernels, trusted}, kBits, problem);
  });
}

struct Check {
  const char* subject;
  bool (*passes)(const Kernels& kernels, const Kernels& trusted);
};

constexpr Check kChecks[] = {
    {"int8 products", multiplies_integers<8>},
    {"int4 products", multiplies_integers<4>},
};

}  // namespace

std::string find_wrong_answer(const Kernels& kernels, const Kernels& trusted) {
  for (const auto& [subject, passes] : kChecks) {
    try {
      if (!passes(kernels, trusted)) return std::string("its ") + subject + " are wrong";
    } catch (const std::exception& error) {
      return std::string("its ") + subject + " failed: " + error.what();
    }
  }
  return "";
}

}  // namespace moe
