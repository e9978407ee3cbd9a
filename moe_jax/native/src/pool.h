// Parallel loops on XLA's threads.
#pragma once

#include <functional>

#include "array.h"

namespace moe {

class Pool {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Pool(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  int64_t threads() const { return threads_; }

  // Runs task(0) .. task(count - 1) and returns when all have finished. The caller works too and
  // never waits for a thread to start, so a saturated pool cannot deadlock it. Each thread begins
  // with a contiguous range, so what one task prefetches past its end serves the next.
  void for_each(int64_t count, const std::function<void(int64_t)>& task) const;

  // Runs task(begin, end) over [0, rows), in pieces large enough to be worth handing out.
  void for_rows(int64_t rows, int64_t row_elements,
                const std::function<void(int64_t, int64_t)>& task) const;

 private:
  int64_t threads_;
  Schedule schedule_;
};

}  // namespace moe
