#include "backends.hpp"
#include "engines.hpp"

bool train::cpu_prefers_bf16() { return zeropar::Cpu::prefers_bf16(); }

int train::train_on_cpu(const Job& job) { return train_on<zeropar::Cpu>(job); }

std::string train::decide_on_cpu(int ranks, const zeropar::LaunchOptions& options,
                                 const Decision& decide) {
  return decide_on<zeropar::Cpu>(ranks, options, decide);
}
