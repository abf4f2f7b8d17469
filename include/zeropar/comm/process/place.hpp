#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// Where the launcher put this process. `process` becomes its rank only if the launcher numbered
/// the processes host by host.
struct ProcessPlace {
  int process, size;
  std::optional<int> local_rank;  // Not every launcher tells it.
  bool serves_mpi;                // The launcher can connect its processes through MPI.
  bool on_one_host = false;       // The launcher says so.
  std::string job{};              // It differs between jobs that run at once. It may be empty.
  bool by_torch = false;          // The launcher is torchrun, or imitates it.
};

inline bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

inline bool has_value(const char* variable, int value) {
  const char* text = std::getenv(variable);
  return text != nullptr && text == std::to_string(value);
}

inline int launcher_variable(const char* name) {
  const char* text = std::getenv(name);
  require(text != nullptr, "the launcher's variable ", name, " is not set");
  const std::string_view digits(text);
  int value = -1;
  require(std::from_chars(digits.begin(), digits.end(), value).ptr == digits.end() && value >= 0,
          "the launcher's variable ", name, " is \"", digits, "\", not a number");
  return value;
}

/// MPI_Init ends a process that srun started without a PMI, and torchrun's children inherit the
/// variables of whatever started torchrun.
inline bool launcher_serves_mpi(int process) {
  return !is_set("TORCHELASTIC_RUN_ID") &&
         std::ranges::any_of(std::array{"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"},
                             [&](const char* name) { return has_value(name, process); });
}

/// Whether this process was typed into the shell of `srun --pty bash`, whose step it is no part of.
/// The steps that such a shell starts inherit SLURM_PTY_PORT, but their tasks have no terminal.
inline bool is_typed_into_slurm_shell() {
  if (!is_set("SLURM_PTY_PORT") || !has_value("SLURM_PROCID", 0)) return false;
  if (!is_set("SLURM_TASK_PID")) return true;
  const int task = launcher_variable("SLURM_TASK_PID");
  std::error_code hidden;
  const auto input = std::filesystem::read_symlink(concat("/proc/", task, "/fd/0"), hidden);
  return task != getpid() && input.parent_path() == "/dev/pts";
}

/// If srun is the innermost launcher, any PMI variables are its own, or were left by the shell that
/// started it. Only Flux is known to run within a step of several tasks.
inline bool srun_is_innermost() {
  return is_set("SLURM_STEP_NUM_TASKS") && !has_value("SLURM_STEP_NUM_TASKS", 1) &&
         !is_set("FLUX_JOB_ID");
}

struct LauncherVariables {
  const char *present, *process, *size;
  const char* local_rank;  // null if it has none
  bool is_torchs = false;  // They are torchrun's, or those of a launcher that imitates it.
};

/// The launchers are listed innermost first. srun may have started mpirun's daemons, either may
/// have started torchrun, and all may run in a pod that has a RANK of its own.
inline constexpr std::array<LauncherVariables, 6> launchers{
    {{"LOCAL_RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", true},
     {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
      "OMPI_COMM_WORLD_LOCAL_RANK"},
     {"MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
     {"PMI_SIZE", "PMI_RANK", "PMI_SIZE", nullptr},
     {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
     {"WORLD_SIZE", "RANK", "WORLD_SIZE", nullptr, true}}};

inline ProcessPlace place_by(const LauncherVariables& names, int size) {
  const int process = launcher_variable(names.process);
  require(process < size, names.process, " is ", process, ", but ", names.size, " is ", size);
  ProcessPlace place{process, size, std::nullopt, launcher_serves_mpi(process)};
  place.by_torch = names.is_torchs;
  if (names.local_rank != nullptr) place.local_rank = launcher_variable(names.local_rank);
  if (names.is_torchs && is_set("MASTER_PORT")) {
    place.job = concat("port-", launcher_variable("MASTER_PORT"));
    place.on_one_host = has_value("LOCAL_WORLD_SIZE", size) || has_value("LOCAL_SIZE", size);
  } else if (has_value("SLURM_STEP_NUM_TASKS", size) && is_set("SLURM_STEP_ID")) {
    place.job =
        concat("slurm-", launcher_variable("SLURM_JOB_ID"), "-", std::getenv("SLURM_STEP_ID"));
    place.on_one_host = has_value("SLURM_STEP_NUM_NODES", 1);
  }
  return place;
}

/// Reads this process's place from the variables of torchrun, mpirun, srun or another launcher with
/// a PMI. Returns nothing if the process runs alone.
inline std::optional<ProcessPlace> process_place() {
  for (const LauncherVariables& names : launchers) {
    if (!is_set(names.present) || !is_set(names.process) ||
        (names.is_torchs && !is_set(names.size)))
      continue;
    const int size = launcher_variable(names.size);
    // A WORLD_SIZE of 1 that torchrun did not set is a leftover, and must not hide mpirun or srun.
    if (size == 1 && names.is_torchs && !is_set("TORCHELASTIC_RUN_ID")) continue;
    const std::string_view kind = names.present;
    if (kind == "PMI_SIZE" && (size == 1 || srun_is_innermost())) continue;
    if (size == 1 || (kind == "SLURM_STEP_NUM_TASKS" && is_typed_into_slurm_shell())) break;
    return place_by(names, size);
  }
  return std::nullopt;
}

}  // namespace zeropar::detail
