// What only the simulator can arrange or count.

#include <thread>

#include "gpu/counters.hpp"
#include "support/drawn_layouts.hpp"

namespace test::simulated_test {

TEST_SUITE_BEGIN("simulated");

namespace {

std::string error_on(const gpusim::Settings& machine, const Scenario& scenario = {}) {
  const gpusim::ScopedSettings scope(machine);
  return error_of([&] { llama_on_gpu(scenario); });
}

}  // namespace

TEST_CASE("FP8 stays near fp32, in a graph and on a mesh too, and an older GPU refuses it") {
  Scenario scenario{
      .layout = {.options = {.fp8 = true}},
      .config = {.vocabulary = 37, .hidden = 32, .intermediate = 32, .layers = 1, .heads = 2},
      .batches = text_batches({3, 7}, 37, 3),
      .precision = Precision::bf16};
  check_mentions(error_on({}, scenario), {"FP8", "sm_89", "sm_80"});
  const gpusim::ScopedSettings hopper({.compute_capability = 90});
  Scenario exact = scenario;
  exact.layout = {};
  exact.precision = Precision::fp32;
  const Run reference = llama_on_cpu(exact), run = llama_on_gpu(scenario);
  // A gradient in e5m2 is up to an eighth off, and passes through several such roundings.
  check_curves(run, reference, 0.05);
  check_gradients(run.gradients, reference.gradients, 0.25, 0.002);
  scenario.captures = 1;
  CHECK(same_bits(llama_on_gpu(scenario).final, run.final));
  scenario.captures = 0;
  scenario.layout = {{.dp = 2}, 3, 2, {.fp8 = true}};
  check_gradients(llama_on_gpu(scenario).gradients, run.gradients, 0.01, 0.001);
}

TEST_CASE("in FP8, norms and gates find the scales of the products that follow them") {
  const gpusim::ScopedSettings hopper({.compute_capability = 90});
  for (const zp::Activation activation : {zp::Activation::silu, zp::Activation::gelu}) {
    Scenario scenario{
        .layout = {.options = {.fp8 = true}},
        .config = {.vocabulary = 37, .hidden = 32, .intermediate = 32, .layers = 1, .heads = 2},
        .batches = text_batches({1, 7}, 37, 1),
        .precision = Precision::bf16};
    scenario.config.activation = activation;
    gpusim::reset_statistics();
    llama_on_gpu(scenario);
    // A layer has four products, each with a weight, an input and a gradient. Only the weights,
    // and attention's result and gradient, need a pass of their own.
    CHECK(gpusim::kernel_statistics("quantize_kernel").launches == 12);
    CHECK(gpusim::kernel_statistics("find_largest_kernel").launches == 6);
  }
}

TEST_CASE("a machine that cannot run the job says what was needed and what was found") {
  check_mentions(error_on({.has_driver = false}), {"needs a GPU", "no NVIDIA driver"});
  check_mentions(error_on({.devices = 0}), {"needs a GPU", "found none"});
  check_mentions(error_on({.devices = 3}, {{{.dp = 2, .tp = 2}}}),
                 {"need 4 GPUs", "found 3", "share"});
  check_mentions(error_on({.compute_capability = 75}), {"sm_80 or newer", "sm_75"});

  Scenario large;
  large.config.intermediate = 100000;
  check_mentions(error_on({.memory_bytes = 64 << 20}, large), {"needs 219 MiB", "64 MiB"});
  Scenario long_batch{.batches = text_batches({4000, 512}, 37, 1)};
  check_mentions(error_on({.memory_bytes = 64 << 20}, long_batch),
                 {"out of memory", "more bytes are needed", "64 MiB", "of activations"});
}

TEST_CASE("a warm step neither waits for the device nor allocates on it") {
  const gpusim::Counters plain = counters_of_a_step({});
  const gpusim::Counters replayed = counters_of_a_step({.captures = 1});
  for (const gpusim::Counters& step : {plain, replayed}) {
    CHECK(step.host_synchronizations == 0);
    CHECK(step.host_queries == 0);
    CHECK(step.device_allocations + step.host_allocations == 0);
  }
  CHECK(plain.graph_launches == 0);
  CHECK(replayed.graph_launches == 1);
}

TEST_CASE(
    "with sizes that are multiples of 8, every GEMM's operands are aligned for tensor cores") {
  Scenario scenario{.precision = Precision::bf16};
  CHECK(counters_of_a_step(scenario).misaligned_gemms > 0);
  scenario.config.vocabulary = scenario.config.intermediate = 40;
  scenario.config.head_size = 8;
  CHECK(counters_of_a_step(scenario).misaligned_gemms == 0);
}

TEST_CASE("a layer takes four products in each direction, and its residual sums take no kernel") {
  Scenario scenario{.precision = Precision::bf16};
  scenario.config.head_size = 8;
  // Each linear layer has three products, and so has the head.
  CHECK(counters_of_a_step(scenario).gemms ==
        3 * ((4 * zp::detail::to_size(scenario.config.layers)) + 1));
  CHECK(gpusim::kernel_statistics("functions::SwiGlu").launches > 0);
  CHECK(gpusim::kernel_statistics("kernels::Add<zeropar::BFloat16>").launches == 0);
}

TEST_CASE("pin_memory decides whether offloading takes pinned memory") {
  const auto pinned_allocations = [](const zp::ZeroOptions& zero) {
    gpusim::reset_statistics();
    llama_on_gpu({.layout = {{}, 3, 1, {.zero = zero}}, .batches = text_batches({1, 2}, 37, 1)});
    return gpusim::counters().host_allocations;
  };
  zp::ZeroOptions zero{.offload_optimizer = true, .offload_parameters = true};
  CHECK(pinned_allocations(zero) > pinned_allocations({}));
  zero.pin_memory = false;
  CHECK(pinned_allocations(zero) == pinned_allocations({}));
}

TEST_CASE("no order of the streams changes a bit") {
  const Scenario scenario{.layout = {{.dp = 2, .tp = 2}, 3},
                          .batches = text_batches({4, 5}, 37, 3)};
  const auto run_with = [&](std::uint64_t seed) {
    const gpusim::ScopedSettings scope({.seed = seed});
    return llama_on_gpu(scenario);
  };
  const Run first = run_with(2);
  for (std::uint64_t seed = 3; seed < 6; ++seed) CHECK(run_with(seed).same_bits_as(first));
}

TEST_CASE("groups that overlap give the bits of groups that take turns, with a short queue too") {
  const Scenario scenario{.layout = {{.dp = 2, .tp = 2}, 3},
                          .batches = text_batches({4, 5}, 37, 3)};
  const auto run_on = [&](const gpusim::Settings& machine, bool overlaps) {
    const gpusim::ScopedSettings scope(machine);
    gpusim::reset_statistics();
    Run run = llama_on_gpu(scenario);
    CHECK((gpusim::counters().overlapping_nccl_launches > 0) == overlaps);
    return run;
  };
  const Run in_turns = run_on({.nccl_version = 22105}, false);
  CHECK(run_on({}, true).same_bits_as(in_turns));
  CHECK(run_on({.launch_queue = 16, .nccl_version = 22602}, true).same_bits_as(in_turns));
}

TEST_CASE("no random layout relies on a collective of one group to wait for that of another") {
  gpusim::reset_statistics();
  for (unsigned seed = 0, left = layouts_to_draw(3); left > 0; ++seed) {
    Layout layout = draw(seed).layout;
    if (layout.mesh.size() > 8 || !*layout.options.zero.overlap) continue;
    layout.micro_batches = std::min(layout.micro_batches, 2);
    layout.options.zero.offload_parameters = layout.stage == 3 && seed % 3 == 0;
    const zp::LlamaConfig config{.vocabulary = 11,
                                 .hidden = 4,
                                 .intermediate = 5,
                                 .layers = drawn_layers,
                                 .heads = Index{layout.mesh.tp} * layout.mesh.cp,
                                 .head_size = 2};
    INFO("seed ", seed, ": ", layout.name());
    CHECK(error_of([&] { observe_on_gpu(layout, config); }) == "");
    CHECK(gpusim::take_faults().empty());
    --left;
  }
  CHECK(gpusim::counters().overlapping_nccl_launches > 0);
}

TEST_CASE("an asynchronous NCCL error ends every rank") {
  const auto sever = [](int rank, int step) {
    if (rank == 1 && step == 2) gpusim::inject_nccl_error(1);
  };
  check_mentions(error_on({}, {.layout = {{.dp = 2, .tp = 2}, 3}, .before_step = sever}),
                 {"rank 1", "NCCL failed", "remote"});
}

TEST_CASE("a rank that stalls past the deadline ends the job") {
  Scenario scenario{.layout = {{.dp = 2}, 1}, .batches = text_batches({2, 3}, 37)};
  scenario.layout.launch.deadline = std::chrono::seconds(3);
  scenario.before_step = [](int rank, int step) {
    if (rank == 1 && step == 2) std::this_thread::sleep_for(std::chrono::seconds(6));
  };
  check_mentions(error_on({}, scenario), {"rank 0", "within 3000 ms"});
}

}  // namespace test::simulated_test
