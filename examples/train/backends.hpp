#pragma once

// Each back end is compiled in a unit of its own, by the compiler that it needs.

namespace train {

struct Job;

void train_on_cpu(const Job& job);

}  // namespace train
