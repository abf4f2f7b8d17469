// Limits that depend on the simulated architecture.
#pragma once

namespace gpusim {

constexpr int default_shared_limit = 48 * 1024;

/// The most shared memory that a block can opt in to.
inline int shared_ceiling(int compute_capability) {
  if (compute_capability < 80) return 64 * 1024;
  if (compute_capability == 80 || compute_capability == 87) return 163 * 1024;
  return (compute_capability < 90 || compute_capability >= 120 ? 99 : 227) * 1024;
}

}  // namespace gpusim
