// Whole runs on a cuDNN whose GPU and defects the simulator chooses.

#include "gpu/counters.hpp"
#include "gpu/cudnn_scenario.hpp"
#include "gpusim/cudnn.hpp"

namespace test::simulated_cudnn_test {
namespace {

/// One head keeps the comparison with the builtin kernels short.
Scenario narrow(const Layout& layout, Index sequence, zp::AttentionKernels kernels) {
  Scenario scenario = cudnn_scenario(layout, sequence, kernels);
  scenario.config.heads = scenario.config.kv_heads = 1;
  return scenario;
}

}  // namespace

TEST_SUITE_BEGIN("simulated cudnn");

TEST_CASE("a captured step takes any number of documents, and a warm one does not wait") {
  const gpusim::ScopedSettings machine({.compute_capability = 100});
  Scenario scenario = narrow({}, 40, zp::AttentionKernels::cudnn);
  scenario.config.end_of_document = 9;
  for (Index i = 0; i < 60; ++i) scenario.batches[3].x[i] = 9;  // more than cuDNN has slots
  const Run plain = checked_against_cpu(scenario);
  const gpusim::Counters step = counters_of_a_step(scenario);
  CHECK(step.host_synchronizations + step.host_queries + step.device_allocations == 0);
  scenario.captures = 1;
  CHECK(llama_on_gpu(scenario).same_bits_as(plain));
}

TEST_CASE("a ring over documents merges cuDNN's results with the builtin kernels'") {
  const gpusim::ScopedSettings machine({.compute_capability = 100});
  const gpusim::ScopedCudnn library({});
  Scenario scenario = narrow({{.cp = 2}, 3}, 512, zp::AttentionKernels::automatic);
  scenario.batches = text_batches({1, 512}, 37, 1);
  scenario.config.end_of_document = 9;
  checked_against_cpu(scenario);
  CHECK(library.calls() == 2 * (4 + 4));  // each rank's trial, and both passes of its two pieces
}

TEST_CASE("a pipeline compares cuDNN while its transfers are pending") {
  checked_against_cpu(narrow({{.dp = 2, .pp = 2}, 3, 2}, 9, zp::AttentionKernels::cudnn));
}

TEST_CASE("batches of many lengths build plans only for whole tiles, and each plan once") {
  const gpusim::ScopedCudnn library({});
  Scenario scenario = narrow({}, 1, zp::AttentionKernels::automatic);
  scenario.batches.clear();
  for (const Index length : {5, 128, 6, 7, 128, 8})
    scenario.batches.push_back(text_batches({1, length}, 37, 1)[0]);
  llama_on_gpu(scenario);
  CHECK(library.plans_built() == 2 + 2);  // with those of the trial
}

TEST_CASE("a disagreement never reaches an update") {
  Scenario scenario = narrow({}, 128, zp::AttentionKernels::builtin);
  scenario.batches.resize(2);
  const Run builtin = llama_on_gpu(scenario);
  scenario.layout.launch.attention = zp::AttentionKernels::automatic;
  CHECK(!llama_on_gpu(scenario).same_bits_as(builtin));

  const gpusim::ScopedCudnn library({.defect = gpusim::CudnnDefect::dk});
  CHECK(llama_on_gpu(scenario).same_bits_as(builtin));
  scenario.layout.launch.attention = zp::AttentionKernels::cudnn;
  int steps_begun = 0;
  scenario.before_step = [&](int, int) { ++steps_begun; };
  check_mentions(error_of([&] { llama_on_gpu(scenario); }),
                 {"(forward", "cuDNN 9.19.0 disagrees", "gradient of k", "--attention auto"});
  CHECK(steps_begun == 1);
}

}  // namespace test::simulated_cudnn_test
