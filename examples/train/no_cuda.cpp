#include <stdexcept>

#include "backends.hpp"

namespace {

[[noreturn]] void refuse_cuda() {
  throw std::runtime_error(
      "--backend cuda needs a build with CUDA, but this one found no CUDA toolkit (12 or newer) "
      "with NCCL; install them, then configure and build again, as examples/run.sh does");
}

}  // namespace

int train::count_gpus() { return 0; }

int train::train_on_cuda(const Job& /*job*/) { refuse_cuda(); }

void train::check_cuda(const Job& /*job*/) { refuse_cuda(); }

std::string train::decide_on_cuda(int /*ranks*/, const zeropar::LaunchOptions& /*options*/,
                                  const Decision& /*decide*/) {
  refuse_cuda();
}
