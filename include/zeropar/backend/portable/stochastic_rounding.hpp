#pragma once

#include <cstdint>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/backend/step_state.hpp"

namespace zeropar::detail::kernels {

/// Rounds up with the probability of the fraction that is lost, so that small changes of a moment
/// add up rather than vanish. The draw depends on the array's `key`, the update's number and the
/// element's place in the whole parameter, and so not on the layout.
struct RoundStochastically : PerItem {
  static constexpr Index grain = 1 << 14;
  BFloat16* to;
  const float* from;
  Index count;
  Index first;  // within the shard
  ShardMap map;
  std::uint64_t key;
  const StepState* step;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    // SplitMix64 (Steele et al., 2014), which costs far less per element than Philox.
    const auto place = static_cast<std::uint64_t>(map.global(first + i));
    const auto update = static_cast<std::uint64_t>(step->applied_updates);
    std::uint64_t noise = key + ((place + (update << 40)) * 0x9E3779B97F4A7C15ULL);
    noise = (noise ^ (noise >> 30)) * 0xBF58476D1CE4E5B9ULL;
    noise = (noise ^ (noise >> 27)) * 0x94D049BB133111EBULL;
    const auto bits = from_bits<std::uint32_t>(from[i]);
    const bool stays_finite = (bits & 0x7fffffffU) < 0x7f7f0000U;
    const std::uint32_t raised =
        bits + (stays_finite ? static_cast<std::uint32_t>(noise >> 48) : 0U);
    to[i] = {static_cast<std::uint16_t>(raised >> 16)};
  }

  KernelCost cost() const { return {times(count, sizeof(float) + sizeof(BFloat16))}; }
};

}  // namespace zeropar::detail::kernels
