#pragma once

#include "gpu/scenario.hpp"
#include "gpusim/control.hpp"

namespace test {

/// Everything that the host asked for during the fourth step.
inline gpusim::Counters counters_of_a_step(Scenario scenario) {
  gpusim::Counters counted;
  scenario.before_step = [&](int, int step) {
    if (step == 3) gpusim::reset_statistics();
    if (step == 4) counted = gpusim::counters();
  };
  llama_on_gpu(scenario);
  return counted;
}

}  // namespace test
