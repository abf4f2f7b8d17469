#pragma once

// Asks NCCL to start the launches of all communicators on a GPU in the order of their issue. They
// then cannot deadlock, and need no events between them.

#include <dlfcn.h>
#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <mutex>
#include <optional>
#include <string>

#include "zeropar/backend/cuda/device.hpp"
#include "zeropar/comm/nccl_version.hpp"

namespace zeropar::detail {

inline constexpr const char* launch_order_variable = "NCCL_LAUNCH_ORDER_IMPLICIT";

/// What the user has set, in the environment or in one of NCCL's configuration files.
inline std::optional<std::string> configured_launch_order() {
  if (const char* value = std::getenv(launch_order_variable)) return value;
  std::string own_file;
  if (const char* path = std::getenv("NCCL_CONF_FILE"); path != nullptr && *path != '\0') {
    own_file = path;
  } else if (const passwd* user = getpwuid(getuid())) {
    own_file = concat(user->pw_dir, "/.nccl.conf");
  }
  const std::string key = concat(launch_order_variable, "=");
  for (const char* path : {own_file.c_str(), "/etc/nccl.conf"}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(key)) return line.substr(key.size());
    }
  }
  return std::nullopt;
}

/// Whether this process has opened a context on any GPU, or the driver cannot say. Asking the
/// runtime would open one.
inline bool has_used_a_gpu() {
  const int devices = cuda::take_inventory().devices;
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto get_state = reinterpret_cast<int (*)(int, unsigned*, int*)>(
      dlsym(driver != nullptr ? driver : RTLD_DEFAULT, "cuDevicePrimaryCtxGetState"));
  bool used = get_state == nullptr;
  for (int device = 0; device < devices && !used; ++device) {
    unsigned flags = 0;
    int active = 0;
    used = get_state(device, &flags, &active) != 0 || active != 0;
  }
  if (driver != nullptr) dlclose(driver);
  return used;
}

/// Returns whether NCCL will order this process's launches and let them overlap. It may set a
/// variable, so it must be called before the job starts any thread.
inline bool request_launch_order() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (cuda::take_inventory().devices == 0) return false;  // the rank's device will say why
  int driver = 0;
  cuda::check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  // With a driver older than CUDA 12.3, NCCL would only run the launches one after another.
  if (!NcclVersion().can_order_launches() || driver < 12030) return false;
  if (std::getenv("NCCL_ENV_PLUGIN") != nullptr) return false;  // it may override any variable
  if (const std::optional<std::string> value = configured_launch_order())
    return std::strtoll(value->c_str(), nullptr, 0) != 0;
  // NCCL reads the variable once, at its first launch. That may have happened if a GPU is in use.
  return !has_used_a_gpu() && setenv(launch_order_variable, "1", 0) == 0;
}

}  // namespace zeropar::detail
