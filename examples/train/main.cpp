#include <cstdio>
#include <exception>
#include <string>

#include "backends.hpp"
#include "console.hpp"
#include "job.hpp"

int main(int argc, char** argv) {
  try {
    const auto command = train::read_command(argc, argv, train::count_gpus);
    if (!command) return 0;
    const train::Flags& flags = command->flags;
    const std::string& backend = flags.machine.backend;
    const bool cuda = backend.empty() ? train::count_gpus() > 0 : backend == "cuda";
    const bool bf16 = cuda || train::cpu_prefers_bf16();
    const train::Job job(*command, bf16 ? zeropar::DType::bf16 : zeropar::DType::fp32);
    if (train::is_first_process()) {
      for (const std::string& warning : job.warnings)
        std::fprintf(stderr, "train: warning: %s\n", warning.c_str());
    }
    if (flags.print_config) {
      if (train::is_first_process()) train::print(job.settings.json);
    } else if (flags.check) {
      cuda ? train::check_cuda(job) : train::check_cpu(job);
    } else {
      return cuda ? train::train_on_cuda(job) : train::train_on_cpu(job);
    }
    return 0;
  } catch (const std::exception& error) {
    return train::report_error("train", error);
  }
}
