// Work whose speed is the machine's limit, on the threads that the ops run on.
#include <atomic>

#include "../call.h"
#include "../kernels.h"

namespace moe {
namespace {

constexpr int64_t kLineWords = kCacheLine / sizeof(uint32_t);
constexpr int64_t kLinesPerTask = 16384;
constexpr int64_t kTasksPerThread = 32;  // so that a thread which starts late holds nobody up

// Reads `streams` equal parts of a task's lines side by side. One word brings in its whole line.
template <int kLocality>
uint32_t sum_lines(const uint32_t* words, int64_t streams, int64_t prefetch_bytes) {
  const int64_t part = kLinesPerTask / streams * kLineWords;
  uint32_t sum = 0;
  for (const uint32_t* first = words; first < words + part; first += kLineWords) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const uint32_t* line = first + stream * part;
      if (prefetch_bytes) {
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(line) + prefetch_bytes;
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), /*write=*/0, kLocality);
      }
      sum += *line;
    }
  }
  return sum;
}

}  // namespace

void probe_read(Call& call) {
  const Array memory = call.operand();
  const int64_t tasks = memory.size() / (kLinesPerTask * kLineWords);
  const uint32_t* words = memory.as<uint32_t>(tasks * kLinesPerTask * kLineWords);
  const int64_t streams = call.integer("streams"), prefetch_bytes = call.integer("prefetch_bytes");
  require(streams > 0 && kLinesPerTask % streams == 0, "the streams must be a power of two");
  const auto read = call.integer("prefetch_level") == 1 ? sum_lines<3> : sum_lines<2>;
  std::atomic<uint32_t> sum{0};
  call.pool().for_each(tasks, [&](int64_t task) {
    sum += read(words + task * kLinesPerTask * kLineWords, streams, prefetch_bytes);
  });
  *call.result().as<uint32_t>(1) = sum;
}

void probe_arithmetic(Call& call) {
  const auto spin = call.integer("int8") ? kernels().spin_int8 : kernels().spin_floats;
  const int64_t steps = call.integer("steps") / kTasksPerThread, threads = call.pool().threads();
  std::atomic<int64_t> operations{0};
  call.pool().for_each(threads * kTasksPerThread, [&](int64_t) { operations += spin(steps); });
  *call.result().as<float>(1) = float(operations);
  *call.result().as<int32_t>(1) = int32_t(threads);
}

}  // namespace moe
