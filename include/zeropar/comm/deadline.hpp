#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace zeropar::detail {

/// A time limit that must be asked at least once a `tick`. A longer gap counts as one tick, so a
/// job that was suspended, or held in a debugger, does not blame its peers when it goes on.
class Deadline {
 public:
  static constexpr std::chrono::milliseconds tick{500};

  explicit Deadline(std::chrono::milliseconds limit) : left_(limit) {}

  bool expired() {
    const Clock::time_point now = Clock::now();
    left_ -= std::min<Clock::duration>(now - std::exchange(asked_, now), tick);
    return left_.count() <= 0;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::duration left_;
  Clock::time_point asked_ = Clock::now();
};

}  // namespace zeropar::detail
