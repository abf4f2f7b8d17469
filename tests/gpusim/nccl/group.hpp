// The calling thread's open group. A call outside any group is a group of its own.
#pragma once

#include "nccl/communicator.hpp"

namespace gpusim::nccl {

/// Finishes a communicator's pending init, split or finalisation: now, or when the open group ends.
void finish_setup(Machine& machine, const CommunicatorPtr& communicator);

}  // namespace gpusim::nccl
