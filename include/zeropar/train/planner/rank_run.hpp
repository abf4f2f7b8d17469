#pragma once

#include <memory>
#include <vector>

#include "zeropar/comm/recorder.hpp"

namespace zeropar {

/// What one rank did in a dry run.
struct RankRun {
  int rank = 0;
  /// The most of each use, and of their total, that the device held at any time.
  MemoryUsage peak{};
  /// What offloading keeps on the host, and on the disk.
  MemoryUsage on_host{}, on_disk{};
  /// Of the last step's matrix products and attention, recomputation included.
  double flops = 0.0;
  /// Some sizes depend on the data, and are taken at their worst: the fullest rank then bounds all.
  bool upper_bound = false;

  /// Of the last step, in order.
  std::vector<const RecordedLaunch*> launches() const {
    std::vector<const RecordedLaunch*> all;
    for (Index i = step_launches.begin; i < step_launches.end; ++i) all.push_back(&(*log)[i]);
    return all;
  }

  // For the schedule check and for estimates.
  std::shared_ptr<detail::LaunchLog> log = std::make_shared<detail::LaunchLog>();
  Range step_launches{};
  std::vector<detail::meta::Operation> operations{};  // of the first rank of each stage
};

}  // namespace zeropar
