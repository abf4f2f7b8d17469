#include <cstdio>
#include <exception>
#include <string>

#include "backends.hpp"
#include "console.hpp"
#include "job.hpp"

int main(int argc, char** argv) {
  try {
    const auto flags = train::parse_flags(argc, argv);
    if (!flags) return 0;
    const bool cuda = flags->backend.empty() ? train::has_gpu() : flags->backend == "cuda";
    const bool bf16 = cuda || train::cpu_prefers_bf16();
    const train::Job job(*flags, bf16 ? zeropar::DType::bf16 : zeropar::DType::fp32);
    if (train::is_first_process()) {
      for (const std::string& warning : job.warnings)
        std::fprintf(stderr, "train: warning: %s\n", warning.c_str());
    }
    if (flags->print_config) {
      if (train::is_first_process()) train::print(job.settings.json);
    } else if (flags->check) {
      cuda ? train::check_cuda(job) : train::check_cpu(job);
    } else {
      return cuda ? train::train_on_cuda(job) : train::train_on_cpu(job);
    }
    return 0;
  } catch (const std::exception& error) {
    return train::report_error("train", error);
  }
}
