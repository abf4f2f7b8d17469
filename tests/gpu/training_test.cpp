// Training on the CUDA back end against the CPU. The suite "nccl" needs four GPUs, the other one.

#include "gpu/scenario.hpp"

namespace test::training_test {

namespace {

Layout on_one_gpu(Layout layout) {
  layout.launch.share_device = true;
  return layout;
}

void check_against_cpu(const Scenario& scenario) {
  INFO(scenario.layout.name());
  static const Run reference = llama_on_cpu({});
  const Run run = llama_on_gpu(scenario);
  check_agrees(run, reference);
  check_updates(run, reference);
}

/// bf16, with sequences of more than one attention tile.
void check_bf16(const Layout& layout) {
  Scenario scenario{.batches = text_batches({2, 140}, 37, 3)};
  scenario.config.layers = 1;
  scenario.config.heads = 2;
  scenario.config.head_size = 64;
  scenario.config.init_deviation = 0.1F;
  const Run reference = llama_on_cpu(scenario);
  scenario.layout = layout;
  scenario.precision = Precision::bf16;
  const Run run = llama_on_gpu(scenario);
  check_curves(run, reference, 0.05);
  check_gradients(run.gradients, reference.gradients, 0.05, 0.001);
}

}  // namespace

TEST_SUITE_BEGIN("training");

TEST_CASE("one GPU agrees with the CPU, in fp32 and in bf16") {
  check_against_cpu({});
  check_bf16({});
}

TEST_CASE("ranks that share one GPU agree with the CPU at every stage") {
  for (int stage = 0; stage <= 3; ++stage)
    check_against_cpu({on_one_gpu({{.dp = 2, .tp = 2}, stage, 2})});
  check_agrees(detours_on_gpu(on_one_gpu({{.dp = 2, .tp = 3}, 3})), detours_on_cpu({}));
}

TEST_CASE("a captured step agrees with the CPU, and has the bits of a step that is not captured") {
  const Layout layout{.micro_batches = 2};
  check_against_cpu({.layout = layout, .captures = 1});
  const Run plain = llama_on_gpu({.layout = layout, .precision = Precision::bf16});
  CHECK(llama_on_gpu(
            {.layout = layout, .precision = Precision::bf16, .captures = 1, .evaluates = true})
            .same_bits_as(plain));
}

TEST_CASE("two captured steps can take turns on one engine") {
  Scenario scenario{.batches = text_batches({2, 5}, 37, 9)};
  const Run plain = llama_on_gpu(scenario);
  scenario.captures = 2;
  CHECK(llama_on_gpu(scenario).same_bits_as(plain));
}

TEST_CASE("a replay still refuses a bad id, and a batch of another shape") {
  Scenario scenario{.captures = 1};
  scenario.batches[4].x[2] = 37;
  check_mentions(error_of([&] { llama_on_gpu(scenario); }), {"token id 37", "position 2"});
  scenario.batches[3] = text_batches({4, 9}, 37)[0];
  check_mentions(error_of([&] { llama_on_gpu(scenario); }), {"[5, 9]", "[4, 9]", "engine.step"});
}

TEST_CASE("capture is refused, with the reason, for ranks that share a GPU") {
  check_mentions(error_of([] { llama_on_gpu({.layout = on_one_gpu({{.dp = 2}}), .captures = 1}); }),
                 {"cannot be captured", "share a device"});
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("dp 2 x tp 2 through NCCL agrees with the CPU at every stage, with overlap on") {
  for (int stage = 0; stage <= 3; ++stage) check_against_cpu({{{.dp = 2, .tp = 2}, stage, 2}});
  check_bf16({{.dp = 2, .tp = 2}, 3});
}

TEST_CASE("NCCL serves an axis that spans the job, idle ranks, all-to-all, and no overlap") {
  check_against_cpu({{{.dp = 4}, 3, 2}});
  check_against_cpu({{{.dp = 2}, 2, 1, {.zero = {.overlap = false}}}});
  check_agrees(detours_on_gpu({{.dp = 2, .tp = 2}, 3}), detours_on_cpu({}));
}

TEST_CASE("capture is refused, with the reason, for NCCL ranks that are threads") {
  check_mentions(error_of([] { llama_on_gpu({.layout = {{.dp = 2}}, .captures = 1}); }),
                 {"cannot be captured", "one process per GPU"});
}

TEST_CASE("an exception on one rank aborts the collectives of the others") {
  const auto stumble = [](int rank, int step) {
    if (rank == 2 && step == 2) throw std::runtime_error("planted");
  };
  CHECK(error_of([&] {
          llama_on_gpu({.layout = {{.dp = 2, .tp = 2}, 3}, .before_step = stumble});
        }) == "planted");
}

}  // namespace test::training_test
