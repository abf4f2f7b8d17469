#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "auto_mesh.hpp"
#include "backends.hpp"
#include "console.hpp"
#include "job.hpp"

namespace train {
namespace {

std::optional<Resumption> read_for_this_machine(const std::vector<const char*>& arguments) {
  auto command = read_command(static_cast<int>(arguments.size()), arguments.data(), count_gpus);
  if (!command) return std::nullopt;
  const std::string& backend = command->flags.machine.backend;
  command->flags.on_cuda = backend.empty() ? count_gpus() > 0 : backend == "cuda";
  return command;
}

Job job_of(const Resumption& command) {
  const bool bf16 = command.flags.on_cuda || cpu_prefers_bf16();
  return {command, bf16 ? zeropar::DType::bf16 : zeropar::DType::fp32};
}

/// The job of the same command, with the planner's flags after its own.
Job job_with_chosen_layout(const Resumption& command, std::vector<const char*> arguments) {
  const ChosenLayout chosen = choose_layout(command);
  std::string line = "--mesh auto chose:";
  for (const std::string& flag : chosen.flags) {
    arguments.push_back(flag.c_str());
    line += " " + flag;
  }
  if (command.flags.is_first_process() && !command.flags.print_config) print(line + "\n");
  Job job = job_of(read_for_this_machine(arguments).value());
  zeropar::detail::require(job.settings.global_batch == chosen.global_batch &&
                               to_string(job.settings.mesh) == chosen.flags.at(1),
                           "-o undoes the layout of --mesh auto; leave out its keys of the mesh "
                           "and of the micro-batches");
  return job;
}

int run_command(const std::vector<const char*>& arguments) {
  const std::optional<Resumption> command = read_for_this_machine(arguments);
  if (!command) return 0;
  const Flags& flags = command->flags;
  if (first_process_runs_all(flags)) {
    if (!flags.is_first_process()) return 0;
    std::fputs(
        "train: this launcher does not support MPI, so its first process runs all ranks as "
        "threads\n",
        stderr);
  }
  const Job job = flags.plan ? job_with_chosen_layout(*command, arguments) : job_of(*command);
  if (flags.is_first_process()) {
    for (const std::string& warning : job.warnings)
      std::fprintf(stderr, "train: warning: %s\n", warning.c_str());
  }
  if (flags.print_config) {
    if (flags.is_first_process()) print(job.settings.json);
  } else if (flags.check) {
    flags.on_cuda ? check_cuda(job) : check_cpu(job);
  } else {
    return flags.on_cuda ? train_on_cuda(job) : train_on_cpu(job);
  }
  return 0;
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  try {
    return train::run_command({argv, argv + argc});
  } catch (const std::exception& error) {
    return train::report_error("train", error);
  }
}
