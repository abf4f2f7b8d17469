#pragma once

#include "gpu/scenario.hpp"

namespace test {

/// A Llama that cuDNN can serve. Unless `kernels` says otherwise, any other path is an error.
inline Scenario cudnn_scenario(Layout layout, Index sequence,
                               zp::AttentionKernels kernels = zp::AttentionKernels::cudnn) {
  layout.launch.attention = kernels;
  Scenario scenario{
      .layout = layout, .batches = text_batches({2, sequence}, 37), .precision = Precision::bf16};
  scenario.config.layers = layout.mesh.pp;
  scenario.config.head_size = 32;
  scenario.config.init_deviation = 0.1F;
  return scenario;
}

inline Run checked_against_cpu(const Scenario& scenario) {
  INFO(scenario.layout.name());
  const Run reference = llama_on_cpu({.config = scenario.config, .batches = scenario.batches});
  Run run = llama_on_gpu(scenario);
  check_curves(run, reference, 0.05);
  check_gradients(run.gradients, reference.gradients, 0.05, 0.001);
  return run;
}

}  // namespace test
