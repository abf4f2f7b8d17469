#pragma once

#ifdef _OPENMP

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/core/host.hpp"

namespace zeropar::detail::cpu {

/// Keeps a team of OpenMP threads, which oneDNN uses too, from spinning while other processes want
/// their cores. A thread that spins for milliseconds uses up its time slice, and the next kernel
/// then has to wait for that thread's next one.
///
/// OpenMP reads its waiting policy only when it is loaded. But GNU's and LLVM's runtimes both spin
/// only briefly while they have more threads than cores, so this keeps a sleeping team beside the
/// real one while the cores are contested. No kernel's number of threads changes.
class Courtesy {
 public:
  explicit Courtesy(int threads)
      : waited_(to_size(threads)), sleepers_(std::max(omp_get_num_procs() - threads, 0) + 2) {}

  /// One sleeping team serves the whole process.
  static bool is_yielding() { return yielding(); }

  /// The team's own thread calls this before each kernel.
  void look() {
    const Clock::time_point now = Clock::now();
    if (now - last_look_ < period) return;
    const std::chrono::nanoseconds passed = now - std::exchange(last_look_, now);
    if (is_yielding()) {
      has_baseline_ = false;
      return;
    }
    const bool is_contested = 4 * longest_wait() >= passed.count() && has_baseline_;
    has_baseline_ = true;
    contested_periods_ = is_contested ? contested_periods_ + 1 : 0;
    if (contested_periods_ >= least_contested_periods) start_truce();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds period{20};
  /// A single one may be the work of this process's own loader or saver.
  static constexpr int least_contested_periods = 2;
  /// The waits of a sleeping thread say little about the machine, so after this long the team spins
  /// and measures again.
  static constexpr std::chrono::seconds truce{3};

  static std::atomic<bool>& yielding() {
    static std::atomic<bool> flag = false;
    return flag;
  }

  /// The most nanoseconds that a thread has waited for a core since the last call. It is 0 if the
  /// system does not count them.
  Index longest_wait() {
    const auto threads = static_cast<int>(waited_.size());
    Index longest = 0;
#pragma omp parallel num_threads(threads) reduction(max : longest)
    {
      const Index total = read_numbers("/proc/thread-self/schedstat")[1];
      longest = total - std::exchange(waited_[to_size(omp_get_thread_num())], total);
    }
    return longest;
  }

  /// The runtime releases the sleeping team when the thread that started it ends.
  void start_truce() {
    // With a small quota on a large host, so many threads could exceed the container's limits.
    if (sleepers_ > 4 * available_cores() || yielding().exchange(true)) return;
    keeper_ = std::jthread([sleepers = sleepers_](const std::stop_token& stop) {
      std::atomic<int> started = 0;  // The compiler would remove an empty region.
#pragma omp parallel num_threads(sleepers)
      ++started;
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any().wait_for(lock, stop, truce, [] { return false; });
      yielding() = false;
    });
  }

  std::vector<Index> waited_;  // in nanoseconds, by thread
  int sleepers_;
  Clock::time_point last_look_{};
  bool has_baseline_ = false;
  int contested_periods_ = 0;
  std::jthread keeper_;
};

}  // namespace zeropar::detail::cpu

#endif
