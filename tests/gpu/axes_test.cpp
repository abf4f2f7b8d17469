// Pipelines, sequence and context parallelism, hybrid sharding, recomputation and dropout on the
// CUDA back end, against one CPU rank.

#include <cstdlib>

#include "gpu/scenario.hpp"

namespace test::axes_test {

using zp::ContextMode;
using zp::Region;
using zp::ScheduleKind;

namespace {

Scenario with_every_option(const Layout& layout = {}) {
  Scenario scenario{.layout = layout, .batches = text_batches({5, 8}, 37, 2)};
  zp::LlamaConfig& config = scenario.config;
  config.layers = config.kv_heads = 4;
  config.max_positions = 8;
  config.attention_dropout = config.residual_dropout = 0.2F;
  config.learned_positions = config.global_layer = true;
  return scenario;
}

void check_against_cpu(const Layout& layout, bool sequence_parallel = false) {
  INFO(layout.name());
  Scenario scenario = with_every_option();
  if (layout.mesh.cp > 1) scenario.config.layers = 2;  // a ring is slow to simulate
  const Run reference = llama_on_cpu(scenario);
  scenario.layout = layout;
  scenario.sequence_parallel = sequence_parallel;
  check_agrees(llama_on_gpu(scenario), reference);
}

}  // namespace

TEST_SUITE_BEGIN("training");

TEST_CASE("all four axes on one GPU agree with the CPU") {
  Layout layout{{2, 2, 2, 2}, 3, 2, {.recompute = {Region::full}}};
  layout.launch.share_device = true;
  check_against_cpu(layout, true);
}

TEST_CASE("a captured step draws new masks in each replay, and recomputes") {
  Scenario scenario = with_every_option({{}, 0, 2});
  scenario.batches = text_batches({2, 8}, 37, 5);
  const Run plain = llama_on_gpu(scenario);
  scenario.captures = 1;
  scenario.layout.options.recompute.region = Region::full;
  CHECK(llama_on_gpu(scenario).same_bits_as(plain));
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("each pipeline schedule through NCCL, each with another ZeRO stage") {
  check_against_cpu({{.pp = 4}, 0, 3, {.pipeline = {ScheduleKind::gpipe}}});
  check_against_cpu({{.dp = 2, .pp = 2}, 1, 3, {.pipeline = {ScheduleKind::one_f_one_b}}});
  check_against_cpu({{.dp = 2, .pp = 2}, 2, 3, {.pipeline = {ScheduleKind::interleaved}}});
  check_against_cpu({{.dp = 2, .pp = 2}, 3, 3, {.pipeline = {ScheduleKind::zero_bubble}}});
}

TEST_CASE("sequence and context parallelism through NCCL, with recomputation") {
  check_against_cpu({{.tp = 2, .pp = 2}, 0, 2, {.recompute = {Region::full_attn}}}, true);
  check_against_cpu({{.cp = 4}, 3, 1, {.recompute = {Region::core_attn}}});
  check_against_cpu({{.pp = 2, .cp = 2}, 2, 2});
  check_against_cpu({{.tp = 2, .cp = 2}, 1, 1, {.context = ContextMode::all_to_all}}, true);
}

TEST_CASE("hybrid sharding and the secondary partition through NCCL") {
  check_against_cpu({{.dp = 4}, 2, 2, {.zero = {.shard_size = 2}}});
  check_against_cpu({{.dp = 2, .cp = 2}, 3, 2, {.zero = {.secondary_size = 2}}});
}

TEST_CASE("a ring of flash attention with dropout stays within bf16's tolerance") {
  Scenario scenario{.batches = text_batches({1, 140}, 37, 2)};
  scenario.config.layers = 1;
  scenario.config.heads = 2;
  scenario.config.head_size = 64;
  scenario.config.init_deviation = 0.1F;
  scenario.config.attention_dropout = 0.2F;
  const Run reference = llama_on_cpu(scenario);
  scenario.layout = {{.cp = 2}};
  scenario.precision = Precision::bf16;
  const Run run = llama_on_gpu(scenario);
  check_curves(run, reference, 0.05);
  check_gradients(run.gradients, reference.gradients, 0.05, 0.001);
}

// Run by two_processes.sh, which gives each process its RANK.
TEST_SUITE_BEGIN("processes" * doctest::skip());

TEST_CASE("a captured step under cp finds the documents of each new batch") {
  Scenario scenario = with_every_option();
  scenario.config.layers = 1;
  scenario.config.end_of_document = 9;
  scenario.batches = with_short_documents(text_batches({3, 8}, 37, 5), 9);
  const Run reference = llama_on_cpu(scenario);
  setenv("WORLD_SIZE", "2", 1);  // only now, because the reference is one rank
  scenario.captures = 1;
  for (const ContextMode mode : {ContextMode::ring, ContextMode::all_to_all}) {
    scenario.layout = {{.cp = 2}, 1, 2, {.context = mode, .recompute = {Region::full_attn}}};
    scenario.layout.launch.rendezvous = to_string(mode);
    check_agrees(llama_on_gpu(scenario), reference);
  }
  unsetenv("WORLD_SIZE");
}

}  // namespace test::axes_test
