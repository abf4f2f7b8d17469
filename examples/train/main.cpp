#include <cstdio>
#include <exception>
#include <string_view>

#include "backends.hpp"
#include "job.hpp"

int main(int argc, char** argv) {
  try {
    const auto flags = train::parse_flags(argc, argv);
    if (!flags) return 0;
    const train::Job job(*flags);
    if (flags->backend.empty() ? train::has_gpu() : flags->backend == "cuda") {
      train::train_on_cuda(job);
    } else {
      train::train_on_cpu(job);
    }
    return 0;
  } catch (const std::exception& error) {
    constexpr std::string_view library = "zeropar: ";
    const char* message = error.what();
    if (std::string_view(message).starts_with(library)) message += library.size();
    std::fflush(stdout);
    std::fprintf(stderr, "train: error: %s\n", message);
    return 1;
  }
}
