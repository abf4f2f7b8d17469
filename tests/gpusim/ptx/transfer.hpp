// One warp-wide memory access: finds each lane's bytes in whichever space, checks and counts them.
#pragma once

#include <array>
#include <cstddef>

#include "ptx/warp.hpp"

namespace gpusim::ptx {

enum class Intent { Read, Write, Atomic, AsyncWrite };

using LaneAddresses = std::array<Bits, warp_size>;
using LanePointers = std::array<std::byte*, warp_size>;

/// The generic addresses in the instruction's input `operand`, which points into `space`.
LaneAddresses addresses_of(const Warp& warp, const Instruction& instruction, int operand,
                           Space space);

/// Rejects a lane whose address is no multiple of `bytes`.
void require_aligned(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes,
                     LaneMask lanes);

/// Where `bytes` at each address lie. A lane that reads uninitialised shared memory gets null.
LanePointers locate(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes, LaneMask lanes,
                    Intent intent);

/// Adds the access to the kernel's statistics.
void measure(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes, LaneMask lanes,
             Intent intent);

/// All three of the above.
inline LanePointers transfer(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes,
                             LaneMask lanes, Intent intent) {
  require_aligned(warp, addresses, bytes, lanes);
  measure(warp, addresses, bytes, lanes, intent);
  return locate(warp, addresses, bytes, lanes, intent);
}

}  // namespace gpusim::ptx
