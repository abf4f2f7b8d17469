// Whole runs whose attention is cuDNN's.

#include "gpu/cudnn_scenario.hpp"

namespace test::cudnn_test {
namespace {

/// False, with a message, if this GPU or its cuDNN rules the scenario out. The simulated tests make
/// sure that the simulator does not.
bool can_run(Scenario scenario) {
  scenario.layout = {.launch = scenario.layout.launch};
  scenario.batches.resize(1);
  scenario.config.heads = scenario.config.kv_heads = 1;
  try {
    llama_on_gpu(scenario);
  } catch (const zp::Error& error) {
    const std::string message = error.what();
    const auto says = [&](const char* part) { return message.find(part) != std::string::npos; };
    if (!says("has no cuDNN") && !says("or newer, but") && !says("no deterministic")) throw;
    MESSAGE("skipped, because ", message);
    return false;
  }
  return true;
}

}  // namespace

TEST_SUITE_BEGIN("cudnn");

TEST_CASE("training on cuDNN agrees with the CPU, and a captured step has the same bits") {
  Scenario scenario = cudnn_scenario({}, 20);
  if (!can_run(scenario)) return;
  const Run plain = checked_against_cpu(scenario);
  scenario.captures = 1;
  CHECK(llama_on_gpu(scenario).same_bits_as(plain));
}

TEST_CASE("cuDNN serves both kinds of context parallelism") {
  if (!can_run(cudnn_scenario({}, 16))) return;
  for (const zp::ContextMode mode : {zp::ContextMode::ring, zp::ContextMode::all_to_all}) {
    Scenario scenario = cudnn_scenario({{.cp = 2}, 1, 1, {.context = mode}}, 16);
    scenario.layout.launch.share_device = true;
    scenario.config.heads = 2;
    checked_against_cpu(scenario);
  }
}

}  // namespace test::cudnn_test
