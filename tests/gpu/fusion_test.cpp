// A GPU's joint products of q, k and v, and of gate and up, against the CPU's separate ones.

#include "gpu/scenario.hpp"

namespace test::fusion_test {

using zp::Region;
using zp::ScheduleKind;

namespace {

/// Every share of a weight or a bias is a multiple of 8, so that ZeRO stores them with no gap.
Scenario joinable() {
  Scenario scenario{.batches = with_short_documents(text_batches({4, 8}, 37, 2), 9)};
  zp::LlamaConfig& config = scenario.config;
  config.head_size = 8;
  config.intermediate = 48;
  config.mlp_bias = true;
  config.end_of_document = 9;
  return scenario;
}

void check_against_cpu(Layout layout, bool sequence_parallel = false) {
  INFO(layout.name());
  Scenario scenario = joinable();
  scenario.layout.options.lora = layout.options.lora;
  const Run reference = llama_on_cpu(scenario);
  layout.launch.share_device = true;
  scenario.layout = layout;
  scenario.sequence_parallel = sequence_parallel;
  const Run run = llama_on_gpu(scenario);
  check_agrees(run, reference);
  check_updates(run, reference);
}

}  // namespace

TEST_SUITE_BEGIN("training");

TEST_CASE("joint products give the CPU's gradients on every axis") {
  check_against_cpu({{}, 0, 2});
  check_against_cpu({{.dp = 2, .tp = 2}, 3, 2}, true);
  check_against_cpu({{.tp = 2, .pp = 2}, 1, 2, {.pipeline = {ScheduleKind::zero_bubble}}});
  check_against_cpu({{.pp = 2, .cp = 2}, 2, 2, {.recompute = {Region::full}}});
  check_against_cpu({{.dp = 2}, 2, 1, {.recompute = {Region::full_attn}}});
}

TEST_CASE("layers that cannot share a product take their own") {
  // Only q is large enough to be gathered, so it lies apart from k and v.
  check_against_cpu({{.dp = 2}, 3, 1, {.zero = {.persistence_threshold = 500}}});
  // An adapter keeps q apart, while gate and up are frozen and only their biases train.
  check_against_cpu({{},
                     0,
                     1,
                     {.lora = zp::LoraOptions{
                          .rank = 2, .targets = {"*.q_proj"}, .trainable = {"*.mlp.*.bias"}}}});
}

TEST_CASE("a joint product adds to a gradient that exists, and gives none to an unused output") {
  const Run reference = projections_on_cpu({});
  check_agrees(projections_on_gpu({}), reference);
  check_agrees(projections_on_gpu({{}, 2, 2}), reference);
}

}  // namespace test::fusion_test
