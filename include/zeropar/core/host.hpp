#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "zeropar/core/dtype.hpp"

namespace zeropar::detail {

/// The cores that this process may run on.
inline int available_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::max(1L, sysconf(_SC_NPROCESSORS_ONLN)));
}

inline Index host_memory_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

}  // namespace zeropar::detail
