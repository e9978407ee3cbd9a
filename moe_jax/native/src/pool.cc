#include "pool.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

namespace moe {
namespace {

// A decode step is hundreds of loops, each about as short as waking a sleeping thread. So a helper
// waits this long for the next loop before it gives its thread back to XLA.
constexpr std::chrono::microseconds kLinger{150};
constexpr int kSpinsPerYield = 64;
constexpr int64_t kElementsPerPiece = 16384;

// Spins briefly, then lets any other runnable thread have the core.
template <class Condition>
bool spin_until(Condition condition) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

// One calling thread and the pool threads that help it. Helpers may outlive a loop: they touch its
// task only while they hold a claim, and the caller returns only when every claim is settled.
class Team : public std::enable_shared_from_this<Team> {
 public:
  explicit Team(int64_t threads) : seats_(threads) {}
  int64_t threads() const { return seats_.size(); }

  void run(int64_t count, const std::function<void(int64_t)>& task, const Pool::Schedule& wake) {
    const int64_t workers = std::min(count, threads());
    task_ = &task;
    unfinished_ = count;
    for (int64_t seat = 0; seat < workers; ++seat) {
      seats_[seat].end = count * (seat + 1) / workers;
      seats_[seat].unclaimed = seats_[seat].end - count * seat / workers;
    }
    ++loops_;
    for (int64_t seat = 1; seat < workers; ++seat) {
      if (seats_[seat].taken.exchange(true)) continue;
      try {
        wake([team = shared_from_this(), seat] { team->help(seat); });
      } catch (const std::bad_alloc&) {
        seats_[seat].taken = false;  // The loop is published, so it must run to its end.
      }
    }
    work(0);
    while (!spin_until([&] { return unfinished_ == 0; })) {
    }
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct alignas(kCacheLine) Seat {
    std::atomic<int64_t> unclaimed{0};  // the last tasks before `end`
    int64_t end = 0;
    std::atomic<bool> taken{false};
  };

  // Empties one's own seat, then everyone else's.
  void work(int64_t own) {
    int64_t finished = 0;
    for (int64_t step = 0; step < threads(); ++step) {
      Seat& seat = seats_[(own + step) % threads()];
      for (int64_t left = seat.unclaimed; left > 0;) {
        if (!seat.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        try {
          (*task_)(seat.end - left);
        } catch (...) {
          if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
        ++finished;
        left = seat.unclaimed;
      }
    }
    if (finished) unfinished_ -= finished;
  }

  void help(int64_t own) {
    for (;;) {
      const uint64_t seen = loops_;
      work(own);
      const auto deadline = std::chrono::steady_clock::now() + kLinger;
      while (!spin_until([&] { return loops_ != seen; })) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        seats_[own].taken = false;
        // A loop that began just now found the seat taken and woke nobody.
        if (loops_ == seen || seats_[own].taken.exchange(true)) return;
      }
    }
  }

  std::vector<Seat> seats_;
  const std::function<void(int64_t)>* task_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> failed_{false};
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLine) std::atomic<uint64_t> loops_{0};
};

}  // namespace

void Pool::for_each(int64_t count, const std::function<void(int64_t)>& task) const {
  if (count <= 1 || threads_ == 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  thread_local std::shared_ptr<Team> team;
  if (!team || team->threads() != threads_) team = std::make_shared<Team>(threads_);
  team->run(count, task, schedule_);
}

void Pool::for_rows(int64_t rows, int64_t row_elements,
                    const std::function<void(int64_t, int64_t)>& task) const {
  const int64_t step = ceil_div(kElementsPerPiece, std::max<int64_t>(row_elements, 1));
  for_each(ceil_div(rows, step),
           [&](int64_t piece) { task(piece * step, std::min(rows, (piece + 1) * step)); });
}

}  // namespace moe
