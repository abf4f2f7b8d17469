#pragma once

// What this process may use. In a container that is less than the machine has.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <fstream>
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

/// The control groups of a process, as its file `membership` lists them, and their ancestors. A
/// limit on any of them holds. A container mounts its own group as the top one.
struct ControlGroups {
  std::string mount = "/sys/fs/cgroup", membership = "/proc/self/cgroup";

  /// Lines are "id:controllers:/path". Version 1 has a mount for each list of controllers.
  std::vector<std::string> folders() const {
    std::vector<std::string> all;
    std::ifstream lines(membership);
    for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                            std::getline(lines, controllers, ':') &&
                                            std::getline(lines, path);) {
      path += '/';
      for (std::size_t end = 0; end != std::string::npos; end = path.find('/', end + 1))
        all.push_back(mount + '/' + controllers + path.substr(0, end + 1));
    }
    return all;
  }
};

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

/// How many cores' time the control groups allow to all of their processes together.
inline int core_quota(const ControlGroups& groups = {}) {
  Index cores = std::numeric_limits<int>::max();
  for (const std::string& folder : groups.folders()) {
    const std::array<Index, 2> version_1{read_limits(folder + "cpu.cfs_quota_us")[0],
                                         read_limits(folder + "cpu.cfs_period_us")[0]};
    for (const auto& [quota, period] : {read_limits(folder + "cpu.max"), version_1}) {
      if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
    }
  }
  return static_cast<int>(cores);
}

inline int available_cores(const ControlGroups& groups = {}) {
  return std::max(std::min(static_cast<int>(allowed_cores().size()), core_quota(groups)), 1);
}

inline Index host_memory_bytes(const ControlGroups& groups = {}) {
  Index bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& folder : groups.folders()) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (const Index limit = read_limits(folder + file)[0]; limit > 0)
        bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace zeropar::detail
