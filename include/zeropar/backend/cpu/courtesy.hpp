#pragma once

#ifdef _OPENMP

#include <omp.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "zeropar/core/host.hpp"

namespace zeropar::detail::cpu {

/// Keeps a team of OpenMP threads, oneDNN's too, from spinning while other processes want their
/// cores. A thread that spins for milliseconds uses up its turn, and the next kernel then waits for
/// its next one.
///
/// OpenMP reads its waiting policy only when it is loaded. But GNU's and LLVM's both spin only
/// briefly while they have more threads than cores, so this keeps a sleeping team beside the real
/// one for as long as the cores are contested. No kernel's number of threads changes.
class Courtesy {
 public:
  explicit Courtesy(int threads)
      : threads_(threads), keeper_([this](const std::stop_token& stop) { keep(stop); }) {}

  bool is_yielding() const { return is_yielding_; }

  /// The team's own thread calls this before each kernel.
  void look() {
    const Clock::time_point now = Clock::now();
    if (now - last_look_ < period) return;
    const bool follows_a_look = !std::exchange(was_yielding_, is_yielding_);
    const std::chrono::nanoseconds passed = now - std::exchange(last_look_, now);
    if (was_yielding_) return;
    const Index before = std::exchange(waited_, nanoseconds_waited());
    // Another process on one core of the team is enough to hold it up.
    if (!follows_a_look || before < 0 || 4 * (waited_ - before) < passed.count()) return;
    const std::lock_guard lock(mutex_);
    was_yielding_ = is_yielding_ = true;
    asked_.notify_one();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds period{20};
  /// A sleeping thread's waits say little about the machine, so the team then spins again and
  /// looks.
  static constexpr std::chrono::seconds truce{3};

  /// How long the team's threads have waited for a core. It stays 0 if the system does not count.
  Index nanoseconds_waited() const {
    Index total = 0;
#pragma omp parallel num_threads(threads_) reduction(+ : total)
    total += read_numbers("/proc/thread-self/schedstat")[1];
    return total;
  }

  void keep(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (asked_.wait(lock, stop, [&] { return is_yielding_.load(); }) && !stop.stop_requested()) {
      std::atomic<int> started = 0;  // so that the compiler keeps the region
#pragma omp parallel num_threads(omp_get_num_procs() + 1)
      ++started;
      asked_.wait_for(lock, stop, truce, [] { return false; });
      omp_pause_resource(omp_pause_soft, omp_get_initial_device());
      is_yielding_ = false;
    }
  }

  int threads_;
  Clock::time_point last_look_{};
  Index waited_ = -1;
  bool was_yielding_ = false;
  std::atomic<bool> is_yielding_ = false;
  std::mutex mutex_;
  std::condition_variable_any asked_;
  std::jthread keeper_;  // last: it starts at once
};

}  // namespace zeropar::detail::cpu

#endif
