#include "backends.hpp"
#include "loop.hpp"

void train::train_on_cpu(const Job& job) { train_on<zeropar::Cpu>(job); }
