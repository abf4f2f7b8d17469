#include "backends.hpp"
#include "engines.hpp"

bool train::has_gpu() { return zeropar::Cuda::device_count() > 0; }

int train::train_on_cuda(const Job& job) { return train_on<zeropar::Cuda>(job); }
