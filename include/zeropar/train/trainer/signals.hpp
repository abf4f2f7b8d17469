#pragma once

#include <signal.h>  // NOLINT(modernize-deprecated-headers): sigaction is POSIX's
#include <time.h>    // NOLINT(modernize-deprecated-headers): and so is clock_gettime

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

namespace zeropar::detail {

/// While one of these exists in the process, the `stopping` signals only leave a note, and SIGPIPE
/// does nothing: a Ctrl-C also ends the `tee` that reads the progress. The last one puts the
/// earlier handlers back. Handlers belong to the process, hence this global state.
class StopSignals {
 public:
  /// The last three are taken only where they would end the process, so that `nohup` and a
  /// program's own use of them keep working.
  static constexpr std::array stopping{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGXCPU};

  StopSignals() {
    const std::lock_guard lock(mutex);
    if (holders++ > 0) return;
    first_at = 0;
    first_signal = 0;
    struct sigaction action{};
    action.sa_handler = &note;
    action.sa_flags = SA_RESTART;
    sigemptyset(&action.sa_mask);
    for (std::size_t s = 0; s < stopping.size(); ++s) {
      sigaction(stopping[s], nullptr, &earlier[s]);
      if (s < 2 || earlier[s].sa_handler == SIG_DFL) sigaction(stopping[s], &action, nullptr);
    }
    action.sa_handler = [](int) {};  // unlike SIG_IGN, a child process does not inherit it
    sigaction(SIGPIPE, &action, &earlier_pipe);
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals() {
    const std::lock_guard lock(mutex);
    if (--holders > 0) return;
    for (std::size_t s = 0; s < stopping.size(); ++s) sigaction(stopping[s], &earlier[s], nullptr);
    sigaction(SIGPIPE, &earlier_pipe, nullptr);
  }

  /// The first signal that came, or 0.
  static int received() { return first_signal; }

 private:
  /// Launchers often send a signal twice at once. A later Ctrl-C is someone who will not wait.
  static void note(int signal_number) {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    const std::int64_t now = 1 + (std::int64_t{time.tv_sec} * 1000) + (time.tv_nsec / 1'000'000);
    std::int64_t first = 0;
    if (first_at.compare_exchange_strong(first, now)) {
      first_signal = signal_number;
    } else if (signal_number == SIGINT && now - first >= 1000) {
      sigaction(SIGINT, &earlier.front(), nullptr);
      ::raise(SIGINT);
    }
  }

  static inline std::mutex mutex;
  static inline int holders = 0;
  static inline std::array<struct sigaction, stopping.size()> earlier{};
  static inline struct sigaction earlier_pipe{};
  static inline std::atomic<std::int64_t> first_at = 0;  // in milliseconds
  static inline std::atomic<int> first_signal = 0;
  static_assert(std::atomic<std::int64_t>::is_always_lock_free);
};

}  // namespace zeropar::detail
