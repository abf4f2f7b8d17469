#include "backends.hpp"
#include "engines.hpp"

bool train::cpu_prefers_bf16() { return zeropar::Cpu::prefers_bf16(); }

int train::train_on_cpu(const Job& job) { return train_on<zeropar::Cpu>(job); }
