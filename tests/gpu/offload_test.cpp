// Offloading, the other optimizers and the other precisions on the CUDA back end.

#include "gpu/scenario.hpp"
#include "support/temp_folder.hpp"

namespace test::offload_test {

using zp::Use;

namespace {

const zp::ZeroOptions optimizer_on_host{.sub_group = 500, .offload_optimizer = true};
const zp::ZeroOptions all_on_host{
    .sub_group = 500, .offload_optimizer = true, .offload_parameters = true};

Scenario short_run(const Layout& layout, Precision precision = Precision::fp32) {
  Scenario scenario{
      .layout = layout, .batches = text_batches({8, 3}, 37, 3), .precision = precision};
  scenario.config.layers = 1;
  return scenario;
}

/// The same device kernels give the same gradients; only the update's rounding may differ.
void check_like_resident(Scenario scenario, double tolerance = 1e-5) {
  INFO(scenario.layout.name());
  const Run run = llama_on_gpu(scenario);
  zp::ZeroOptions& zero = scenario.layout.options.zero;
  zero.offload_optimizer = zero.offload_parameters = zero.offload_gradients = false;
  zero.offload_paths = {};
  const Run reference = llama_on_gpu(scenario);
  CHECK(same_bits(run.initial, reference.initial));
  check_gradients(run.gradients, reference.gradients);
  check_curves(run, reference, tolerance);
  if (scenario.precision == Precision::fp32) check_updates(run, reference);
}

}  // namespace

TEST_SUITE_BEGIN("training");

TEST_CASE("one GPU offloads its optimizer, its weights or both, to pinned or pageable memory") {
  check_like_resident(short_run({{}, 3, 2, {.zero = all_on_host}}));
  check_like_resident(short_run({{}, 3, 1, {.zero = {.offload_parameters = true}}}));
  check_like_resident(
      short_run({{}, 3, 1, {.zero = {.offload_parameters = true}}}, Precision::bf16), 0);
  check_like_resident(
      short_run({{}, 3, 1, {.zero = {.offload_parameters = true, .pin_memory = false}}}));
  zp::ZeroOptions pageable = all_on_host;
  pageable.pin_memory = false;
  pageable.persistence_threshold = 100;
  pageable.gradient_dtype = zp::DType::bf16;
  check_like_resident(
      short_run({{}, 3, 1, {.frozen = {"*mlp*"}, .zero = pageable}}, Precision::bf16), 1e-3);
  check_mentions(error_of([] {
                   llama_on_gpu({.layout = {{}, 1, 1, {.zero = optimizer_on_host}}, .captures = 1});
                 }),
                 {"cannot be captured", "offloading"});
}

TEST_CASE("one GPU keeps gradients on the host, any state on a disk, and moments in bf16") {
  const TempFolder disk;
  check_like_resident(short_run({{}, 2, 2, {.zero = {.offload_gradients = true}}}));
  zp::ZeroOptions three_on_host = all_on_host;
  three_on_host.offload_gradients = true;
  check_like_resident(short_run({{}, 3, 2, {.zero = three_on_host}}));
  for (const unsigned kinds : {1U, 6U, 7U})
    check_like_resident(short_run(on_disk({{}, 3, 2}, disk.path(), kinds)));
  Scenario narrow = short_run({{}, 1, 1, {.zero = {.state_dtype = zp::DType::bf16}}});
  const Run reference = llama_on_cpu(narrow);
  check_updates(llama_on_gpu(narrow), reference);
  narrow.layout = on_disk(narrow.layout, disk.path());
  check_updates(llama_on_gpu(narrow), reference);
}

TEST_CASE("every optimizer agrees with the CPU, on the device and offloaded") {
  for (const zp::AnyOptimizer& optimizer : std::initializer_list<zp::AnyOptimizer>{
           zp::Lamb{.weight_decay = 0.1F}, zp::Sgd{.lr = 0.1F},
           zp::Sgd{.lr = 0.1F, .momentum = 0.9F}, zp::Muon{.epsilon = 1e-4F}}) {
    Scenario scenario = short_run({{}, 1, 1, {.clip_order = 3.0F}});
    scenario.config.attention_bias =
        false;  // LAMB would blow up the noise in k's, whose gradient is 0
    scenario.optimizer = optimizer;
    const Run reference = llama_on_cpu(scenario);
    for (const bool offloads : {false, true}) {
      scenario.layout.options.zero.offload_optimizer = offloads;
      const Run run = llama_on_gpu(scenario);
      check_agrees(run, reference);
      check_updates(run, reference);
    }
    scenario.layout.options = {.clip_order = 3.0F, .loss_scale = zp::fixed_loss_scale(64)};
    scenario.precision = Precision::fp16;
    check_curves(llama_on_gpu(scenario), reference, 0.02);
  }
}

TEST_CASE("a user's rule runs on the device and offloaded") {
  const Run reference = own_rule_on_cpu({});
  for (const Layout& layout : {Layout{}, Layout{{}, 1, 1, {.zero = optimizer_on_host}}}) {
    check_updates(own_rule_on_gpu(layout, false), reference);
  }
  check_curves(own_rule_on_gpu({.options = {.loss_scale = zp::fixed_loss_scale(8)}}, true),
               reference, 0.02);
}

TEST_CASE("autocast agrees with fp32") {
  const Run reference = llama_on_cpu(short_run({}));
  check_curves(llama_on_gpu(short_run({}, Precision::bf16_products)), reference, 0.05);
}

TEST_CASE("a falling loss scale and a schedule work alike in a graph, and offloaded") {
  Scenario scenario = short_run({{}, 1}, Precision::fp16);
  scenario.batches = text_batches({2, 3}, 37, 8);
  scenario.layout.options.loss_scale = {.initial = 0x1p32F, .hysteresis = 1, .factor = 32};
  scenario.layout.options.lr_schedule = zp::LinearWarmup{0.01, 4, 0.001};
  // The first steps overflow; what is compared is where the weights end.
  const Run plain = llama_on_gpu(scenario);
  CHECK(!std::isfinite(plain.norms[2]));
  CHECK(std::isfinite(plain.norms[5]));
  CHECK(!same_bits(plain.final, plain.initial));
  scenario.captures = 1;
  CHECK(same_bits(llama_on_gpu(scenario).final, plain.final));
  scenario.captures = 0;
  scenario.layout.options.zero = optimizer_on_host;
  const Run offloaded = llama_on_gpu(scenario);
  CHECK(offloaded.losses.back() == doctest::Approx(plain.losses.back()).epsilon(1e-3));
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("with four micro-batches, offloading changes no step at any stage") {
  check_like_resident(short_run({{.dp = 2}, 1, 4, {.zero = optimizer_on_host}}));
  check_like_resident(short_run({{.dp = 2}, 2, 4, {.zero = optimizer_on_host}}));
  check_like_resident(short_run({{.dp = 2}, 3, 4, {.zero = all_on_host}}));
  Scenario lamb = short_run({{.dp = 2, .tp = 2}, 3, 1, {.zero = optimizer_on_host}});
  lamb.config.attention_bias = false;
  lamb.optimizer = zp::Lamb{};
  check_like_resident(lamb);
  Scenario muon = lamb;
  muon.optimizer = zp::Muon{.epsilon = 1e-4F};
  check_like_resident(muon);
}

TEST_CASE("the maximum norm and 16-bit reductions through NCCL") {
  const zp::EngineOptions options{.clip_order = std::numeric_limits<float>::infinity(),
                                  .zero = {.reduce_dtype = zp::DType::fp16}};
  check_curves(llama_on_gpu(short_run({{.dp = 2, .tp = 2}, 2, 2, options})),
               llama_on_cpu(short_run({.options = {.clip_order = options.clip_order}})), 0.005);
}

TEST_CASE("offloading takes from the device what the formulas say") {
  const auto peak = [](int stage, const zp::ZeroOptions& zero) {
    zp::MemoryUsage usage;
    Scenario scenario = short_run({{.dp = 2}, stage, 1, {.zero = zero}}, Precision::bf16);
    // Every unit then cuts evenly, with no padding.
    scenario.config = {.vocabulary = 16, .hidden = 16, .intermediate = 16, .layers = 1, .heads = 2};
    scenario.batches = text_batches({2, 3}, 16, 2);
    scenario.peak = &usage;
    llama_on_gpu(scenario);
    return usage;
  };
  constexpr Index psi = (9 * 16 * 16) + (3 * 16);
  for (int stage = 1; stage <= 3; ++stage) {
    const zp::MemoryUsage resident = peak(stage, {});
    const zp::MemoryUsage offloaded = peak(stage, optimizer_on_host);
    CHECK(resident[Use::optimizer] == 12 * psi / 2);
    CHECK(offloaded[Use::optimizer] == 0);
    CHECK(resident.total - offloaded.total == 12 * psi / 2);
    if (stage == 3) CHECK(resident.total - peak(3, all_on_host).total == 14 * psi / 2);
  }
}

}  // namespace test::offload_test
