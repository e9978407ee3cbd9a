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
  trial.set_integers("weights", {bits, /*packed=*/1, experts, inputs, outputs, group, group, 0, 0});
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

// The values are so short that every sum is exact, in whatever order.
bool multiplies_bfloats(const Kernels& kernels, const Kernels& trusted) {
  constexpr int64_t kExperts = 3, kInputs = 70, kOutputs = 112, kRows = 57;
  Trial trial(kernels, trusted);
  trial.set_integers("weights", {/*bits=*/16, /*packed=*/0, kExperts, kInputs, kOutputs, kInputs,
                                 kInputs, /*meets_bfloat16=*/1, /*rank=*/0});
  trial.set_integer("rows", kRows);
  trial.set_integer("columns", kOutputs);
  trial.add_floats({kExperts, kInputs, kOutputs}, DType::kBFloat16);
  trial.add_integers({kExperts}, {1, 13, 43});
  trial.add_floats({kRows, kInputs}, DType::kBFloat16);
  trial.add_result({kRows, kOutputs});
  return trial.agrees(grouped_matmul);
}

template <int32_t kWidth>
bool attends_in_bfloat16(const Kernels& kernels, const Kernels& trusted) {
  constexpr int32_t kTokens = 3, kHeads = 16, kKeys = 110;
  Trial trial(kernels, trusted);
  for (const char* name : {"key_parts", "kv_heads", "causal"}) trial.set_integer(name, 1);
  trial.set_integer("window", 0);
  trial.set_integer("page_size", kKeys);
  trial.set_integer("rows", kTokens * kHeads);
  trial.set_real("scale", 1);
  trial.add_floats({1, kKeys, kWidth}, DType::kBFloat16);
  trial.add_floats({kTokens, kHeads, kWidth}, DType::kBFloat16);
  trial.add_floats({1, kKeys, kWidth}, DType::kBFloat16);
  trial.add_integers({1, 1}, {0});
  trial.add_integers({1}, {kKeys});
  trial.add_integers({1}, {kTokens});
  trial.add_result({kTokens, kHeads, kWidth});
  trial.add_result({kTokens, kHeads});
  return trial.agrees(attention, /*tolerance=*/0x1p-8f);  // a probability's rounding
}

struct Check {
  const char* subject;
  bool (*passes)(const Kernels& kernels, const Kernels& trusted);
};

constexpr Check kChecks[] = {
    {"int8 products", multiplies_integers<8>},
    {"int4 products", multiplies_integers<4>},
    {"bfloat16 products", multiplies_bfloats},
    {"bfloat16 attention results", attends_in_bfloat16<40>},  // whose keys are copied
    {"bfloat16 attention results", attends_in_bfloat16<64>},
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
