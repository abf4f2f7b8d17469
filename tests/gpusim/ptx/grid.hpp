// Runs one launch of a decoded kernel.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "gpusim/control.hpp"
#include "memory/access.hpp"
#include "ptx/program.hpp"

namespace gpusim::ptx {

using Dimensions = std::array<std::uint32_t, 3>;

struct Launch {
  Dimensions grid;
  Dimensions block;
  std::uint32_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
};

/// Blocks run one at a time, and warps from barrier to barrier, in orders drawn from `seed`.
KernelStatistics run_grid(const Program& program, const Launch& launch, Access& global,
                          std::uint64_t seed);

}  // namespace gpusim::ptx
