#include "backends.hpp"
#include "engines.hpp"

int train::count_gpus() { return zeropar::Cuda::device_count(); }

int train::train_on_cuda(const Job& job) { return train_on<zeropar::Cuda>(job); }
