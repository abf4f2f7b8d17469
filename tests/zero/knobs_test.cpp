// Each of ZeRO's knobs changes the recorded collectives or the memory, and never the results.

#include "support/tower.hpp"

namespace test::knobs_test {

using Kind = zp::Collective::Kind;
using zp::Use;

TEST_SUITE_BEGIN("zero");

namespace {

constexpr Index layers = 8, size = 16, matrix = size * size, unit = matrix + size,
                psi = layers * unit;

/// A warm step on the first of two ranks.
struct Effect {
  std::map<Kind, Traffic> units;
  zp::DType reduced_in = zp::DType::fp32;
  zp::MemoryUsage peak;

  /// In whole elements.
  Index gathered() { return 2 * units[Kind::all_gather].elements; }
};

Effect effect_of(int stage, const zp::ZeroOptions& zero) {
  const auto batches = regression_batches({4, size}, {4, size}, 3);
  Effect effect;
  const auto body = [&](auto& rank, auto& engine) {
    for (int warm = 0; warm < 2; ++warm) engine.step(my_share(batches[0], rank), regression_loss);
    const auto seen =
        launches_of(rank, [&] { engine.step(my_share(batches[1], rank), regression_loss); });
    if (rank.index() != 0) return;
    effect.peak = rank.memory().peak();
    for (const Kind kind : {Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce}) {
      effect.units[kind] = traffic(seen, zp::Axis::dp, kind, "the unit of");
    }
    for (const Launch& launch : seen) {
      if (launch.calls[0].kind == Kind::reduce_scatter) effect.reduced_in = launch.calls[0].dtype;
    }
  };
  const Layout layout{{.dp = 2}, stage, 1, {.zero = zero}};
  with_engine<Tower>(layout, {}, body, layers, size, true);
  if (zero.gradient_dtype == zp::DType::fp32 && zero.reduce_dtype == zp::DType::fp32) {
    static const Run reference = run_tower({}, batches, layers);
    const Run run = run_tower(layout, batches, layers);
    check_agrees(run, reference);
    check_updates(run, reference);
  }
  return effect;
}

}  // namespace

TEST_CASE("gather_bucket groups the gathers of updated weights") {
  for (const int stage : {1, 2}) {
    CHECK(effect_of(stage, {}).units[Kind::all_gather].launches == layers);
    CHECK(effect_of(stage, {.gather_bucket = 3 * unit}).units[Kind::all_gather].launches == 3);
    CHECK(effect_of(stage, {.gather_bucket = 500'000'000}).units[Kind::all_gather].launches == 1);
  }
}

TEST_CASE("buckets of 5e8 take no more memory than the model has elements") {
  constexpr Index huge = 500'000'000;
  const zp::ZeroOptions zero{.reduce_bucket = huge,
                             .prefetch = huge,
                             .gather_bucket = huge,
                             .sub_group = huge,
                             .live_limit = huge,
                             .reuse_distance = huge};
  CHECK(effect_of(1, zero).peak[Use::buffers] <= step_scalars);
  CHECK(effect_of(2, zero).peak[Use::buffers] <= (4 * psi) + step_scalars);
  CHECK(effect_of(3, zero).peak[Use::buffers] <= (8 * psi) + step_scalars);
}

TEST_CASE("without reduce_scatter, gradients are all-reduced") {
  for (const int stage : {1, 2, 3}) {
    Effect effect = effect_of(stage, {.reduce_scatter = false});
    CHECK(effect.units[Kind::reduce_scatter].calls == 0);
    CHECK(effect.units[Kind::all_reduce].elements == psi);
  }
}

TEST_CASE("the reduction's dtype is apart from the accumulation's") {
  using enum zp::DType;
  const Effect narrow_wire = effect_of(2, {.reduce_dtype = bf16});
  CHECK(narrow_wire.reduced_in == bf16);
  CHECK(narrow_wire.peak[Use::gradients] == 4 * psi / 2);
  const Effect narrow_store = effect_of(2, {.gradient_dtype = bf16});
  CHECK(narrow_store.reduced_in == fp32);
  CHECK(narrow_store.peak[Use::gradients] == 2 * psi / 2);
}

TEST_CASE("sub_group bounds the update's working memory") {
  const auto working = [](Index sub_group) {
    Index bytes = 0;
    Named weights;
    const auto body = [&](auto& rank, auto& engine) {
      engine.step(regression_batches({2, 64}, {2, 64})[0], regression_loss);
      bytes = rank.memory().peak()[Use::buffers];
      weights = all_weights(engine);
    };
    with_engine<Tower>({.options = {.zero = {.sub_group = sub_group}}}, zp::Lamb{}, body, 1, 64);
    return std::pair(bytes, weights.begin()->second);
  };
  const auto [whole, reference] = working(1'000'000'000);
  const auto [pieces, weights] = working(100);
  CHECK(whole - pieces == 4 * ((64 * 64) - 104));
  CHECK(distance(weights, reference) <= 1e-7 * norm(reference));
}

TEST_CASE("small tensors stay gathered, up to a limit") {
  const Index plain = effect_of(3, {}).peak[Use::parameters];
  Effect biases = effect_of(3, {.persistence_threshold = size});
  CHECK(biases.peak[Use::parameters] == plain + (4 * layers * size / 2));
  CHECK(effect_of(3, {.persistence_threshold = size, .persistence_limit = 3 * size})
            .peak[Use::parameters] == plain + (4 * size * 3 / 2));
  Effect all = effect_of(3, {.persistence_threshold = matrix});
  CHECK(all.gathered() == psi);
  CHECK(all.gathered() < biases.gathered());
}

TEST_CASE("units stay gathered within the reuse distance, and within the live limit") {
  // Backward needs the weights of layers 7 to 1; the last two are there in any case.
  CHECK(effect_of(3, {}).gathered() == psi + (5 * unit));
  CHECK(effect_of(3, {.reuse_distance = 1'000'000'000}).gathered() == psi);
  const Index near = effect_of(3, {.reuse_distance = 6 * unit}).gathered();
  CHECK(near > psi);
  CHECK(near < psi + (5 * unit));

  const Index gradients = effect_of(2, {}).peak[Use::buffers];
  for (const Index live : {0, 3, 5}) {
    Effect limited =
        effect_of(3, {.prefetch = psi, .live_limit = live * unit, .reuse_distance = 1'000'000'000});
    CHECK(limited.peak[Use::buffers] == gradients + (4 * std::max<Index>(live, 1) * unit));
  }
}

TEST_CASE("on the CPU, offloading is accepted and changes nothing") {
  Effect plain = effect_of(3, {});
  Effect offloaded = effect_of(3, {.offload_optimizer = true, .offload_parameters = true});
  CHECK(offloaded.peak.bytes == plain.peak.bytes);
  CHECK(offloaded.gathered() == plain.gathered());
}

TEST_CASE("a knob that cannot apply is refused") {
  const auto refusal = [](int stage, const zp::ZeroOptions& zero) {
    return error_of([&] { effect_of(stage, zero); });
  };
  check_mentions(refusal(0, {.offload_optimizer = true}), {"optimizer needs ZeRO stage 1"});
  check_mentions(refusal(2, {.offload_parameters = true}), {"parameters needs ZeRO stage 3"});
  check_mentions(refusal(3, {.live_limit = -1}), {"live_limit", "-1"});
  check_mentions(refusal(3, {.sub_group = 0}), {"sub_group"});
  check_mentions(refusal(1, {.gradient_dtype = zp::DType::bf16, .reduce_dtype = zp::DType::fp16}),
                 {"bf16", "fp16"});
  using Policy = zp::Policy<zp::Zero<2>, zp::OffloadOptimizer, zp::OffloadParameters>;
  check_mentions(error_of([] {
                   zp::launch<zp::Cpu>({}, [](auto& rank) {
                     zp::parallelize_model<Policy, zp::Linear>(rank, 2, 2);
                   });
                 }),
                 {"parameters needs ZeRO stage 3"});
}

TEST_CASE("stages that share a layer agree on which of its tensors persist") {
  const auto batches = regression_batches({4, 4}, {4, 4}, 2);
  const Run reference = run_tower({}, batches, 4);
  for (const Index limit : {16, 20, 36, 40}) {
    const zp::EngineOptions options{
        .zero = {.persistence_threshold = 100, .persistence_limit = limit},
        .pipeline = {.shared = {"layers.1.*"}}};
    check_agrees(run_tower({{.dp = 2, .pp = 2}, 3, 1, options}, batches, 4), reference);
  }
}

TEST_CASE("by default the CPU neither overlaps nor gathers ahead") {
  const auto batch = regression_batches({4, size}, {4, size}, 1)[0];
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    const zp::EngineOptions options{.zero_stage = 3, .micro_batches = 1};
    auto engine = zp::parallelize<AnyLayout<>, Tower>(rank, {}, options, layers, size, true);
    const auto step = [&] { engine.step(my_share(batch, rank), regression_loss); };
    step();
    CHECK(std::ranges::none_of(launches_of(rank, step), &Launch::on_side_stream));
    CHECK(rank.memory().peak()[Use::buffers] <= (8 * unit) + step_scalars);  // weights and gradient
  });
}

TEST_CASE("without accumulation, sharded gradients exist only from backward on") {
  const auto batch = regression_batches({4, size}, {4, size}, 1)[0];
  for (const int micro_batches : {1, 2}) {
    const auto body = [&](auto& rank, auto& engine) {
      Index in_forward = -1;
      const auto loss = [&](auto& model, auto& micro) {
        in_forward = rank.memory().live()[Use::gradients];
        return regression_loss(model, micro);
      };
      for (int step = 0; step < 2; ++step) engine.step(my_share(batch, rank), loss);
      CHECK(in_forward == (micro_batches == 1 ? 0 : 4 * psi / 2));
      CHECK(rank.memory().live()[Use::gradients] == 4 * psi / 2);
    };
    with_engine<Tower>({{.dp = 2}, 2, micro_batches}, {}, body, layers, size, true);
  }
}

}  // namespace test::knobs_test
