#pragma once

// Each back end is compiled in a unit of its own, by the compiler that it needs. Training returns
// the program's status.

#include "survey.hpp"

namespace train {

struct Job;

bool cpu_prefers_bf16();
int train_on_cpu(const Job& job);
void check_cpu(const Job& job);
std::string decide_on_cpu(int ranks, const zeropar::LaunchOptions& options, const Decision& decide);

// From cuda.cu and check/cuda.cu, or from no_cuda.cpp in a build without the toolkit.
int count_gpus();
int train_on_cuda(const Job& job);
void check_cuda(const Job& job);
std::string decide_on_cuda(int ranks, const zeropar::LaunchOptions& options,
                           const Decision& decide);

}  // namespace train
