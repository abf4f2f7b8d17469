#pragma once

#include <memory>
#include <vector>

#include "zeropar/comm/recorder.hpp"

namespace zeropar {

/// What one rank did in a dry run.
struct RankRun {
  int rank = 0;
  /// The peak device memory of each use, and the peak of their total.
  MemoryUsage peak{};
  /// What offloading keeps on the host, and on the disk.
  MemoryUsage on_host{}, on_disk{};
  /// The FLOPs of the last step's matrix products and attention, including recomputation.
  double flops = 0.0;
  /// True if some sizes depend on the data, so that their worst case was assumed. The fullest
  /// rank's peak is then an upper bound for all ranks.
  bool upper_bound = false;

  /// Returns the last step's launches of collectives, in order.
  std::vector<const RecordedLaunch*> launches() const {
    std::vector<const RecordedLaunch*> all;
    for (Index i = step_launches.begin; i < step_launches.end; ++i) all.push_back(&(*log)[i]);
    return all;
  }

  // The remaining members serve the deadlock check and `estimate`.
  std::shared_ptr<detail::LaunchLog> log = std::make_shared<detail::LaunchLog>();
  Range step_launches{};
  std::vector<detail::meta::Operation> operations{};  // of the first rank of each stage
};

}  // namespace zeropar
