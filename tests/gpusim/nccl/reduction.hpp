// NCCL's element types and reductions.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <span>

namespace gpusim::nccl {

/// Rejects a type that the simulator does not have.
std::size_t element_bytes(ncclDataType_t type);

/// Combines the ranks' elements as a ring does: starting at rank `first`, and rounding to the
/// element type after each hop.
void reduce(ncclDataType_t type, ncclRedOp_t operation, std::span<const std::byte* const> inputs,
            std::size_t first, std::size_t begin, std::size_t end, std::byte* output);

}  // namespace gpusim::nccl
