// Checkpoints between the CPU and the CUDA back end.

#include "gpu/scenario.hpp"
#include "support/temp_folder.hpp"

namespace test::checkpoint_test {

TEST_SUITE_BEGIN("training");

namespace {

const zp::ZeroOptions all_on_host{.offload_optimizer = true, .offload_parameters = true};

/// Steps [first, last) of one run with dropout. Only the first part has the run's seed.
Scenario part(Layout layout, int first, int last, const std::string& folder) {
  const std::vector<Text> all = text_batches({4, 5}, 37, 6);
  layout.options.seed = first == 0 ? 5 : 6;
  layout.launch.share_device = layout.mesh.size() > 1;
  Scenario scenario{.layout = layout, .batches = {all.begin() + first, all.begin() + last}};
  scenario.config.layers = 1;
  scenario.config.residual_dropout = 0.1F;
  if (first > 0) scenario.load_from = folder;
  scenario.save_into = folder;
  return scenario;
}

std::vector<float> from_step(const std::vector<float>& values, int first) {
  return {values.begin() + first, values.end()};
}

}  // namespace

TEST_CASE("a run goes from the CPU to the GPU and back, with and without offloading") {
  const TempFolder start, middle;
  const Run first = llama_on_cpu(part({{.dp = 2}, 3}, 0, 2, start.path()));
  llama_on_cpu(part({}, 0, 2, middle.path()));
  const Run second = llama_on_cpu(part({}, 2, 4, middle.path()));
  const Run third = llama_on_cpu(part({}, 4, 6, middle.path()));
  for (const Layout& layout :
       {Layout{}, Layout{{.dp = 2, .tp = 2}, 1}, Layout{{}, 3, 1, {.zero = all_on_host}},
        Layout{{.dp = 2}, 2, 1, {.zero = {.offload_optimizer = true}}}}) {
    INFO(layout.name());
    const TempFolder folder;
    Scenario away = part(layout, 2, 4, folder.path());
    away.load_from = start.path();
    away.saves_in_background = layout.mesh.size() > 1;
    const Run on_gpu = llama_on_gpu(away);
    CHECK(same_bits(on_gpu.initial, first.final));
    check_curves(on_gpu, second, 1e-4);
    check_updates(on_gpu, second);
    const Run back = llama_on_cpu(part({{.tp = 2}}, 4, 6, folder.path()));
    CHECK(same_bits(back.initial, on_gpu.final));
    check_curves(back, third, 1e-4);
    check_updates(back, third);
  }
}

TEST_CASE(
    "in bf16 the GPU resumes with the same bits, also offloaded or in a step already captured") {
  for (const bool offloads : {false, true}) {
    const Layout layout = offloads ? Layout{{}, 3, 1, {.zero = all_on_host}} : Layout{};
    const auto run = [&](int first, int last, const TempFolder& folder) {
      Scenario scenario = part(layout, first, last, folder.path());
      scenario.precision = Precision::bf16;
      scenario.captures = offloads ? 0 : 1;
      scenario.steps_before_loading = first > 0 ? 4 : 0;
      return llama_on_gpu(scenario);
    };
    const TempFolder other, folder;
    const Run unbroken = run(0, 6, other);
    run(0, 4, folder);
    const Run resumed = run(4, 6, folder);
    CHECK(resumed.losses == from_step(unbroken.losses, 4));
    CHECK(resumed.norms == from_step(unbroken.norms, 4));
    CHECK(same_bits(resumed.final, unbroken.final));
  }
}

}  // namespace test::checkpoint_test
