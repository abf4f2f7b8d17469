#include "backend/custom_rules.hpp"
#include "optim/references.hpp"
#include "support/tower.hpp"

namespace test::optimizers_test {

TEST_SUITE_BEGIN("optim");

namespace {

/// Under `gradients_are_inputs`, a parameter's gradient is the sum of the rows of its field.
struct WholeAndSplit {
  zp::Parameter whole, split;

  explicit WholeAndSplit(const zp::Scope& s)
      : whole((s / "whole").parameter("w", {4}, zp::Init::constant(1.0F))),
        split((s / "split").parameter("w", {4}, zp::Init::constant(1.0F), zp::Shard<0>{})) {}
};

constexpr auto gradients_are_inputs = [](auto& model, auto& micro) {
  const auto part = zp::scale(zp::redistribute<zp::Shard<zp::feature>>(micro.y), model.split);
  const auto both = zp::scale(micro.x, model.whole) + zp::redistribute<zp::Replicate>(part);
  return zp::sum_loss(both, static_cast<float>(micro.x.shape()[0]));
};

Regression one_row(const std::vector<float>& whole, const std::vector<float>& split) {
  return {Floats({1, 4}, whole), Floats({1, 4}, split)};
}

/// tp splits the layers. It replicates the gain, which is also tied between the first and last
/// stage.
struct FramedTower {
  static constexpr Index size = 6;

  zp::Parameter gain;
  zp::Blocks<Floor> layers;

  explicit FramedTower(const zp::Scope& s)
      : gain(s.parameter("gain", {size}, zp::Init::constant(1.0F))),
        layers(s / "layers", 3, size, true) {}
  auto operator()(const auto& x) const { return zp::scale(layers(zp::scale(x, gain)), gain); }
};

using EveryOptimizer =
    std::variant<zp::AdamW, zp::Adam, zp::Lamb, zp::Sgd, zp::CustomOptimizer<Lion>>;

std::vector<Layout> layouts() {
  return {{},
          {{.dp = 2}, 0, 2, {.loss_scale = zp::fixed_loss_scale(1024.0F)}},
          {{.dp = 4}, 1},
          {{.dp = 3}, 2, 1, {.zero = {.sub_group = 1}}},
          {{.dp = 4}, 3, 2},
          {{.tp = 3}, 0},
          {{.pp = 3}, 0, 4},
          {{.dp = 4}, 3, 1, {.zero = {.shard_size = 2}}},
          {{.dp = 2, .tp = 2, .pp = 2},
           1,
           2,
           {.loss_scale = zp::LossScale{.initial = 0x1p32F, .window = 2}}}};
}

/// On every layout, each step has the reference's gradient norm, and each parameter moves as it
/// does there, to 1e-4 of how far it moved. Any two references are at least 1e-2 apart.
void check_against(const std::string& name, const EveryOptimizer& optimizer, float clip = 0.0F,
                   float order = 2.0F) {
  const std::vector<Regression> batches = recorded_batches();
  const Floats norms = reference(name + "/norms");
  const auto body = [&](auto& rank, auto& engine) {
    engine.load(references());
    return train(rank, engine, batches, regression_loss);
  };
  for (Layout layout : layouts()) {
    INFO(name, " on ", layout.name());
    layout.options.pipeline.shared = {"gain"};
    layout.options.clip = clip;
    layout.options.clip_order = order;
    const Run run = run_on<FramedTower>(layout, optimizer, body);
    for (Index step = 0; step < norms.size(); ++step) {
      CHECK(std::abs(run.norms[zp::detail::to_size(step)] - norms[step]) <= 1e-5F * norms[step]);
    }
    for (const auto& entry : run.final) {
      CAPTURE(entry.first);
      const Floats wanted = reference(concat(name, "/", entry.first));
      CHECK(distance(entry.second, wanted) <= 1e-4 * distance(wanted, reference(entry.first)));
    }
  }
}

/// With the references' settings.
template <class Optimizer>
Optimizer with_moments() {
  return {.lr = 0.02F, .beta1 = 0.8, .beta2 = 0.9, .epsilon = 1e-2F, .weight_decay = 0.3F};
}

}  // namespace

TEST_CASE("AdamW and Adam train as PyTorch's do, and without bias correction as DeepSpeed's do") {
  check_against("adamw_defaults", zp::AdamW{});
  auto adamw = with_moments<zp::AdamW>();
  auto adam = with_moments<zp::Adam>();
  check_against("adamw", adamw);
  check_against("adam", adam);
  adamw.bias_correction = adam.bias_correction = false;
  check_against("adamw_uncorrected", adamw);
  check_against("adam_uncorrected", adam);
}

TEST_CASE("SGD trains as PyTorch's does") {
  check_against("sgd", zp::Sgd{.lr = 0.02F, .weight_decay = 0.3F});
  check_against("sgd_momentum", zp::Sgd{.lr = 0.02F, .momentum = 0.9F, .weight_decay = 0.3F});
  check_against("sgd_dampening",
                zp::Sgd{.lr = 0.02F, .momentum = 0.9F, .dampening = 0.4F, .weight_decay = 0.3F});
  check_against("sgd_nesterov",
                zp::Sgd{.lr = 0.02F, .momentum = 0.9F, .nesterov = true, .weight_decay = 0.3F});
}

TEST_CASE("LAMB trains as timm's does, and in DeepSpeed's form, with norms over whole tensors") {
  auto lamb = with_moments<zp::Lamb>();
  check_against("lamb", lamb);
  lamb.bias_correction = zp::Lamb::BiasCorrection::none;
  check_against("lamb_uncorrected", lamb);
  lamb.bias_correction = zp::Lamb::BiasCorrection::rate;
  check_against("lamb_corrected_rate", lamb);
  lamb.min_ratio = 0.2F;
  lamb.max_ratio = 0.4F;
  check_against("lamb_deepspeed", lamb);
}

TEST_CASE("a user's Lion trains as timm's does") {
  check_against("lion", zp::CustomOptimizer<Lion>{.lr = 0.02F, .weight_decay = 0.3F});
}

TEST_CASE("clipping by any norm is PyTorch's") {
  for (const float order : {1.0F, 2.0F, 2.5F, 3.0F, INFINITY}) {
    check_against(concat("clip_", order), zp::Sgd{.lr = 0.02F, .momentum = 0.9F}, 0.2F, order);
  }
}

TEST_CASE("groups have their own decay, rate and clipping") {
  auto adamw = with_moments<zp::AdamW>();
  auto lamb = with_moments<zp::Lamb>();
  zp::Sgd sgd{.lr = 0.02F, .momentum = 0.9F, .weight_decay = 0.3F};
  adamw.groups = lamb.groups =
      sgd.groups = {{.pattern = "layers.0.linear.bias", .weight_decay = 0.5F},
                    {.pattern = "layers.0.*", .lr_multiplier = 0.5F, .clip = 0.1F},
                    {.pattern = "layers.1.linear.weight",
                     .lr_multiplier = 2.0F,
                     .weight_decay = 0.0F,
                     .clip = 0.0F}};
  check_against("groups", adamw, 0.2F);
  check_against("groups_lamb", lamb, 0.2F);
  check_against("groups_clip_inf", sgd, 0.2F, INFINITY);
}

TEST_CASE("a replicated gradient of norm 3 and a split one of norm 4 clip as 5, at every stage") {
  for (int stage = 0; stage <= 3; ++stage) {
    const auto body = [](auto&, auto& engine) {
      const zp::StepReport report =
          engine.step(one_row({2, 1, 2, 0}, {2, 2, 2, 2}), gradients_are_inputs);
      CHECK(report.grad_norm() == 5.0F);
      CHECK(report.clip_factor() == doctest::Approx(0.2));
      // With epsilon 1, the first update is g / (|g| + 1), which shows the scaled gradient.
      CHECK(engine.weights("split.w")[3] == doctest::Approx(1 - (0.4 / 1.4)));
      CHECK(engine.weights("whole.w")[1] == doctest::Approx(1 - (0.2 / 1.2)));
    };
    with_engine<WholeAndSplit>({{.dp = 2, .tp = 2}, stage, 1, {.clip = 1.0F}},
                               {.lr = 1.0F, .epsilon = 1.0F}, body);
  }
}

TEST_CASE("a gradient that is not finite on one rank skips the update on all") {
  const auto body = [](bool poisoned) {
    return [poisoned](auto& rank, auto& engine) {
      const Regression good = one_row({1, 2, 3, 4}, {4, 3, 2, 1});
      CHECK_FALSE(engine.step(good, gradients_are_inputs).skipped());
      if (poisoned) {
        const float last = rank.index(zp::Axis::dp) == 1 ? INFINITY : 1.0F;
        CHECK(engine.step(one_row({9, 9, 9, 9}, {9, 9, 9, last}), gradients_are_inputs).skipped());
      }
      return train(rank, engine, regression_batches({2, 4}, {2, 4}), gradients_are_inputs);
    };
  };
  const zp::AnyOptimizer optimizers[] = {zp::AdamW{}, zp::Lamb{}, zp::Sgd{.momentum = 0.9F}};
  for (const zp::AnyOptimizer& optimizer : optimizers) {
    for (const float order : {2.0F, 3.0F, INFINITY}) {
      INFO("optimizer ", optimizer.index(), ", order ", order);
      const Layout layout{{.dp = 2, .tp = 2}, 2, 1, {.clip_order = order}};
      CHECK(run_on<WholeAndSplit>(layout, optimizer, body(true))
                .same_bits_as(run_on<WholeAndSplit>(layout, optimizer, body(false))));
    }
  }
}

TEST_CASE("decay follows the filter, then the groups, and the rate can change") {
  const Bag::Items items{{"matrix", {2, 2}, zp::Init::constant(1.0F)},
                         {"vector", {2}, zp::Init::constant(1.0F)},
                         {"special", {2}, zp::Init::constant(1.0F)}};
  const auto after_decay = [&](const zp::AdamW& optimizer) {
    std::vector<float> values;
    const auto body = [&](auto&, auto& engine) {
      engine.set_lr(0.5F);
      CHECK(engine
                .step(one_row({1, 1, 1, 1}, {1, 1, 1, 1}),
                      [](auto&, auto& m) { return zp::mean_loss(m.x); })
                .lr() == 0.5F);
      for (const Bag::Item& item : items) values.push_back(engine.weights(item.name)[0]);
    };
    with_engine<Bag>({}, optimizer, body, items);
    return values;
  };
  CHECK(after_decay({.weight_decay = 0.5F}) == std::vector{0.75F, 1.0F, 1.0F});
  CHECK(after_decay({.weight_decay = 0.5F, .decay_filter = nullptr}) ==
        std::vector{0.75F, 0.75F, 0.75F});
  CHECK(after_decay({.weight_decay = 0.5F,
                     .decay_filter = [](const auto& p) { return p.name == "vector"; },
                     .groups = {{"spec*", 1.0F, 1.0F}, {"*", 0.5F}}}) ==
        std::vector{1.0F, 0.875F, 0.5F});
}

TEST_CASE("settings that cannot be meant are refused by name") {
  const auto refusal = [](const zp::AnyOptimizer& optimizer,
                          const zp::EngineOptions& options = {}) {
    return error_of(
        [&] { with_engine<WholeAndSplit>({.options = options}, optimizer, [](auto&, auto&) {}); });
  };
  check_mentions(refusal(zp::AdamW{.lr = -1.0F}), {"lr", "-1"});
  check_mentions(refusal(zp::AdamW{.beta2 = 1.0}), {"beta", "1"});
  check_mentions(refusal(zp::AdamW{.epsilon = 0.0F}), {"epsilon"});
  check_mentions(refusal(zp::AdamW{.groups = {{"whole"}}}),
                 {"group \"whole\" matches no parameter"});
  check_mentions(refusal(zp::AdamW{.groups = {{.pattern = "*", .clip = -1.0F}}}),
                 {"group's clip", "-1"});
  check_mentions(refusal(zp::AdamW{
                     .groups = std::vector(8, zp::ParameterGroup{.pattern = "*", .clip = 1.0F})}),
                 {"at most 7 groups"});
  check_mentions(refusal(zp::Lamb{.min_ratio = 3.0F, .max_ratio = 2.0F}), {"Lamb", "3 and 2"});
  check_mentions(refusal(zp::Sgd{.momentum = -0.5F}), {"momentum", "-0.5"});
  check_mentions(refusal(zp::Sgd{.nesterov = true}), {"nesterov needs a momentum"});
  check_mentions(refusal({}, {.clip_order = 0.0F}), {"clip_order", "0"});
  check_mentions(refusal({}, {.clip = NAN}), {"clip", "nan"});
  check_mentions(refusal({}, {.frozen = {"hole.*"}}), {"frozen pattern \"hole.*\""});
}

}  // namespace test::optimizers_test
