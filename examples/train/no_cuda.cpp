#include <stdexcept>

#include "backends.hpp"

int train::count_gpus() { return 0; }

int train::train_on_cuda(const Job& /*job*/) {
  throw std::runtime_error(
      "--backend cuda needs a build with CUDA, but this one found no CUDA toolkit (12 or newer) "
      "with NCCL; install them, then configure and build again, as examples/run.sh does");
}

void train::check_cuda(const Job& job) { train_on_cuda(job); }
