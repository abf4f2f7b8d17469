#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "zeropar/core/error.hpp"

namespace zeropar::detail {

inline std::chrono::milliseconds checked_deadline(std::chrono::milliseconds deadline,
                                                  const char* caller) {
  require(deadline.count() > 0 && deadline <= std::chrono::years(1), caller,
          ": the deadline must be between 1 ms and a year, not ", deadline.count(), " ms");
  return deadline;
}

/// A time limit that must be polled at least once per `tick`. A longer gap counts as one tick, so a
/// job that was suspended, or held in a debugger, does not time out when it resumes.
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

/// A time limit that restarts whenever progress is made, such as a move to the next numbered call.
class Standstill {
 public:
  using Place = std::optional<std::uint64_t>;  // nothing while there is nothing to wait for

  explicit Standstill(std::chrono::milliseconds limit) : limit_(limit), deadline_(limit) {}

  bool expired(Place place) {
    if (std::exchange(place_, place) != place) deadline_ = Deadline(limit_);
    return place && deadline_.expired();
  }

 private:
  std::chrono::milliseconds limit_;
  Deadline deadline_;
  Place place_;
};

}  // namespace zeropar::detail
