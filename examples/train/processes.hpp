#pragma once

// What follows from the processes that a launcher has started.

#include "flags.hpp"

namespace train {

/// Unless --mesh names dp, it takes the processes that the other axes leave.
void spread_over_processes(Flags& flags);

/// torchrun serves no MPI, which the CPU's processes need. On one host, its first process can run
/// all ranks as threads instead.
bool first_process_runs_all(const Flags& flags);

/// It makes the save folder if the processes are to meet there.
zeropar::LaunchOptions launch_options(const Flags& flags);

}  // namespace train
