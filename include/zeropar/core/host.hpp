#pragma once

// What this process may use. In a container that is less than the machine has.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <limits>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// The first two numbers of a file of the system's. Each is 0 if absent, or if it means "no limit".
inline std::array<Index, 2> read_numbers(const char* path) {
  std::array<char, 64> text{};
  if (std::FILE* file = std::fopen(path, "re")) {
    if (std::fgets(text.data(), text.size(), file) == nullptr) text = {};
    std::fclose(file);
  }
  std::array<Index, 2> numbers{};
  const char* space = std::from_chars(text.data(), &text.back(), numbers[0]).ptr;
  if (*space == ' ') std::from_chars(space + 1, &text.back(), numbers[1]);
  return {std::max<Index>(numbers[0], 0), numbers[1]};
}

inline std::array<Index, 2> read_limits(const std::string& path) {
  return read_numbers(path.c_str());
}

/// The cores that this thread may run on, ascending.
inline std::vector<int> allowed_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const Index candidates = known ? CPU_SETSIZE : sysconf(_SC_NPROCESSORS_ONLN);
  std::vector<int> cores;
  for (int core = 0; core < candidates; ++core) {
    if (!known || CPU_ISSET(to_size(core), &allowed)) cores.push_back(core);
  }
  return cores;
}

/// How many cores' time the control group allows to all of its processes together.
inline int core_quota(const std::string& groups = "/sys/fs/cgroup") {
  Index cores = std::numeric_limits<int>::max();
  const std::array<Index, 2> version_1{read_limits(groups + "/cpu/cpu.cfs_quota_us")[0],
                                       read_limits(groups + "/cpu/cpu.cfs_period_us")[0]};
  for (const auto& [quota, period] : {read_limits(groups + "/cpu.max"), version_1}) {
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return static_cast<int>(cores);
}

inline int available_cores(const std::string& groups = "/sys/fs/cgroup") {
  return std::max(std::min(static_cast<int>(allowed_cores().size()), core_quota(groups)), 1);
}

inline Index host_memory_bytes(const std::string& groups = "/sys/fs/cgroup") {
  Index bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* file : {"/memory.max", "/memory/memory.limit_in_bytes"}) {
    if (const Index limit = read_limits(groups + file)[0]; limit > 0)
      bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace zeropar::detail
