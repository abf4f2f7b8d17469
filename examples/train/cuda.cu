#include "backends.hpp"
#include "engines.hpp"

int train::count_gpus() { return zeropar::Cuda::device_count(); }

int train::train_on_cuda(const Job& job) { return train_on<zeropar::Cuda>(job); }

std::string train::decide_on_cuda(int ranks, const zeropar::LaunchOptions& options,
                                  const Decision& decide) {
  return decide_on<zeropar::Cuda>(ranks, options, decide);
}
