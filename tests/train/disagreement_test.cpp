// Ranks that do different things get an error, on every rank and at once.

#include "support/llamas.hpp"
#include "support/tower.hpp"

namespace test::disagreement_test {

TEST_SUITE_BEGIN("train");

namespace {

using Rank = zp::Rank<zp::Cpu>;

/// The deadline is far away, so a test that relied on it would time out.
void check_all_are_told(const zp::Mesh& mesh, const std::function<void(Rank&)>& body,
                        std::initializer_list<std::string> parts) {
  std::vector<std::string> errors(zp::detail::to_size(mesh.size()));
  error_of([&] {
    zp::launch<zp::Cpu>(mesh, {.threads = 1, .deadline = std::chrono::hours(1)}, [&](Rank& rank) {
      errors[zp::detail::to_size(rank.index())] = error_of([&] { body(rank); });
    });
  });
  for (const std::string& error : errors) check_mentions(error, parts);
}

auto tower_on(Rank& rank, const Layout& layout, Index layers = 3, Index size = 4,
              const zp::AdamW& optimizer = {}) {
  return zp::parallelize<AnyLayout<>, Tower>(rank, optimizer, layout.engine_options(), layers,
                                             size);
}

}  // namespace

TEST_CASE("ranks that start with different models or settings are told which") {
  const auto check = [](const Layout& odd, Index layers, Index size, const zp::AdamW& optimizer,
                        std::initializer_list<std::string> parts) {
    const auto body = [&](Rank& rank) {
      rank.index() == 2 ? tower_on(rank, odd, layers, size, optimizer) : tower_on(rank, {});
    };
    check_all_are_told({.dp = 2, .pp = 2}, body, parts);
  };
  check({}, 3, 5, {},
        {"rank 0 has the parameter layers.0.linear.weight [4, 4]", "rank 2", "[5, 5]"});
  check({}, 4, 4, {}, {"rank 2 has the parameter layers.3.linear.weight"});
  check({.stage = 3}, 3, 4, {}, {"ZeRO stage 0", "ZeRO stage 3"});
  check({.options = {.seed = 7}}, 3, 4, {}, {"seed 0", "seed 7"});
  check({.options = {.clip = 2.0F}}, 3, 4, {}, {"clipping at 0", "clipping at 2"});
  check({.options = {.frozen = {"*.1.*"}}}, 3, 4, {}, {"frozen parameter layers.1"});
  check({.options = {.pipeline = {.split_after = {"layers.0"}}}}, 3, 4, {},
        {"in chunk 0", "in chunk 1"});
  check({}, 3, 4, {.lr = 0.5F}, {"lr 0.001", "lr 0.5"});
}

TEST_CASE("so are ranks whose Llamas differ in a setting that no parameter shows") {
  const auto check = [](void (*change)(zp::LlamaConfig&), const std::string& name) {
    const auto body = [&](Rank& rank) {
      zp::LlamaConfig config = LlamaJob().config;
      if (rank.index() == 1) change(config);
      zp::parallelize_model<AnyLayout<>, SplitLlama>(rank, Layout().engine_options(), config);
    };
    check_all_are_told({.dp = 2}, body, {name});
  };
  check([](auto& c) { c.padding_id = 2; }, "padding_id = 2");
  check([](auto& c) { c.rope_scaling.kind = zp::RotaryScaling::Kind::linear; }, "rope_scaling");
  check([](auto& c) { c.attention_dropout = 0.5F; }, "attention_dropout = 0.5");
  check([](auto& c) { c.end_of_document = 9; }, "end_of_document = 9");
}

TEST_CASE("three micro-batches on one rank and two on the other") {
  const auto batches = regression_batches({5, 4}, {5, 4}, 2);
  const auto evaluated = [&](const Layout& layout) {
    const auto body = [&](auto& rank, auto& engine) {
      Run run = train(rank, engine, batches, regression_loss);
      run.losses.push_back(engine.evaluate(my_share(batches[0], rank), regression_loss).loss());
      run.norms.push_back(1.0F);
      return run;
    };
    return run_on<Tower>(layout, {}, body, 3, 4);
  };
  check_agrees(evaluated({{.dp = 2}, 3, 3}), evaluated({}));

  const auto uneven = [](Rank& rank) { tower_on(rank, {{}, 3, 3 - rank.index()}); };
  check_all_are_told({.dp = 2}, uneven,
                     {"rank 0 has 3 micro-batches", "rank 1 has 2 micro-batches"});
}

TEST_CASE("a layer that runs on one rank only is named, whether or not gathers run ahead") {
  const Regression batch = regression_batches({2, 4}, {2, 4})[0];
  // For each step, the ranks that run layer 1: neither is 0, and both are 3.
  for (const std::vector<int>& steps : {std::vector{1}, {0, 2}, {3, 3, 0, 2}, {3, 3, 1}}) {
    const auto body = [&](Rank& rank) {
      auto engine = tower_on(rank, {.stage = 3}, 5);
      for (const int runners : steps) {
        engine.step(batch, [&](auto& tower, auto& micro) {
          auto x = tower.layers.run(0, micro.x);
          if (((runners >> rank.index()) & 1) != 0) x = tower.layers.run(1, x);
          for (const Index i : {2, 3, 4}) x = tower.layers.run(i, x);
          return zp::mse(x, micro.y);
        });
      }
    };
    CAPTURE(steps.size());
    check_all_are_told({.dp = 2}, body, {"layers.1", "rank 0", "rank 1"});
  }
}

TEST_CASE("stages that are given different batches are told so") {
  const auto body = [](Rank& rank) {
    const zp::Shape shape{2 + rank.index(), 4};
    tower_on(rank, {}).step(regression_batches(shape, shape)[0], regression_loss);
  };
  check_all_are_told({.pp = 2}, body, {"of 8 fp32", "of 12 fp32", "between pipeline stages"});
}

TEST_CASE("parallelising in two calls gives the bits of one call") {
  const auto batches = regression_batches({6, 4}, {6, 4}, 2);
  const Layout layout{{.dp = 2, .pp = 2}, 3, 2};
  const Run reference = run_tower(layout, batches, 3);
  zp::launch<zp::Cpu>(layout.mesh, layout.launch, [&](Rank& rank) {
    auto model =
        zp::parallelize_model<AnyLayout<>, Tower>(rank, layout.engine_options(), 3, 4, true);
    CHECK(rank.memory().live()[zp::Use::optimizer] == 0);
    CHECK(model.evaluate(my_share(batches[0], rank), regression_loss).loss() ==
          reference.losses[0]);
    auto engine = zp::parallelize_optimizer(std::move(model), {.lr = 0.01F});
    CHECK(train(rank, engine, batches, regression_loss).same_bits_as(reference));
  });
}

}  // namespace test::disagreement_test
