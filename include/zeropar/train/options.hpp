#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/zero/partition.hpp"

namespace zeropar {

/// The run-time settings of an engine. Every rank must pass the same.
struct EngineOptions {
  /// Of the initial weights.
  std::uint64_t seed = 0;
  /// The limit on the norm of all gradients together; 0 is off.
  float clip = 0.0F;
  /// Globs over whole parameter names. Frozen parameters have no gradient or optimizer state.
  std::vector<std::string> frozen{};
  /// For `Zero<dynamic>` and `Accumulate<dynamic>`. A fixed policy checks them against its own.
  std::optional<int> zero_stage{};
  std::optional<int> micro_batches{};
  ZeroOptions zero{};
};

}  // namespace zeropar
