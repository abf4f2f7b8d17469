// Puts a group's operations for one device on their streams.
#pragma once

#include "nccl/operation.hpp"

namespace gpusim::nccl {

/// The operations advance together, and wait for and hold all of their streams. A device runs its
/// launches one at a time in the order of issue, which is all that hardware promises.
void submit_launch(Machine& machine, std::vector<Operation> operations);

}  // namespace gpusim::nccl
