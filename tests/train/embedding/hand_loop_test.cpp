// forward, backward and step, against `engine.step`.

#include "support/tower.hpp"

namespace test::hand_loop_test {

TEST_SUITE_BEGIN("embedding");

namespace {

using Llama = zp::Llama<zp::LlamaTensorParallel>;

const zp::LlamaConfig config{.vocabulary = 19,
                             .hidden = 8,
                             .intermediate = 12,
                             .layers = 2,
                             .heads = 2,
                             .kv_heads = 2,
                             .head_size = 4,
                             .init_deviation = 0.3F};

/// With 0 `passes`, by `engine.step`.
Run run_llama_in(int passes, const Layout& layout, const zp::LlamaConfig& model = config) {
  const auto body = [&](auto& rank, auto& engine) {
    return train_by(rank, engine, text_batches({5, 8}, 19), [&](const Text& mine) {
      for (int pass = 0; pass < passes; ++pass) {
        engine.forward(zp::detail::rows_of(mine, zp::share_of(mine.x.shape()[0], passes, pass)),
                       text_loss);
        engine.backward();
      }
      return passes > 0 ? engine.step() : engine.step(mine, text_loss);
    });
  };
  return run_on<Llama>(layout, {.epsilon = 1e-5F}, body, model);
}

}  // namespace

TEST_CASE("a loop by hand gives the global mean, with uneven counts and a short window") {
  const Run reference = run_llama_in(0, {});
  check_agrees(run_llama_in(1, {}), reference);
  for (int stage = 0; stage <= 3; ++stage) {
    CAPTURE(stage);
    check_agrees(run_llama_in(3, {{.dp = 2, .tp = 2}, stage, 3}), reference);
    check_agrees(run_llama_in(2, {{.dp = 2, .cp = 2}, stage, 4, {.recompute = {zp::Region::full}}}),
                 reference);
  }
}

TEST_CASE(
    "by hand, dropout follows the layout no more than otherwise, and differs between passes") {
  zp::LlamaConfig dropping = config;
  dropping.attention_dropout = 0.3F;
  check_agrees(run_llama_in(1, {{.dp = 2, .tp = 2}, 3}, dropping), run_llama_in(0, {}, dropping));
  with_engine<Llama>(
      {{}, 0, 2}, zp::AdamW{.lr = 0.0F},
      [](auto&, auto& engine) {
        const Text batch = text_batches({2, 8}, 19)[0];
        const auto first_step_of = [&](int passes) {
          zp::detail::kernels::StepState first{};
          first.next_loss_scale = 1.0F;
          zp::detail::StateAccess::of(engine).resume(first, 0);
          for (int pass = 0; pass < passes; ++pass) {
            engine.forward(batch, text_loss);
            engine.backward();
          }
          return engine.step().loss();
        };
        CHECK(first_step_of(1) == first_step_of(1));
        CHECK(first_step_of(1) != doctest::Approx(first_step_of(2)));
      },
      dropping);
}

TEST_CASE("by hand, a second term counts where the first has no weight, or else is refused") {
  const auto batches = regression_batches({2, 4}, {2, 4});
  const auto loss = [](auto& model, auto& micro) {
    const auto y = model(micro.x);
    return zp::sum_loss(y, 0.0F) + zp::mse(y, micro.y);
  };
  const auto by_hand = [&](auto& rank, auto& engine) {
    return train_by(rank, engine, batches, [&](const Regression& mine) {
      engine.forward(mine, loss);
      engine.backward();
      return engine.step();
    });
  };
  check_agrees(run_on<Tower>({{.dp = 2}, 2}, {.lr = 0.01F}, by_hand, Index{2}, Index{4}, true),
               run_tower({}, batches, 2));
  check_mentions(
      error_of([&] { run_on<Tower>({{}, 0, 2}, {}, by_hand, Index{2}, Index{4}, true); }),
      {"2 terms cannot be accumulated by hand"});
}

TEST_CASE("a loop by hand refuses calls out of order, and a pipeline") {
  const Regression batch = regression_batches({2, 4}, {2, 4})[0];
  with_engine<Tower>(
      {}, zp::AdamW{},
      [&](auto&, auto& engine) {
        const auto forward = [&] { engine.forward(batch, regression_loss); };
        const float expected = engine.evaluate(batch, regression_loss).loss();
        check_mentions(error_of([&] { engine.backward(); }), {"needs a forward pass"});
        check_mentions(error_of([&] { engine.step(); }), {"no gradients"});
        CHECK(!error_of([&] {
                 engine.forward(regression_batches({2, 5}, {2, 4})[0], regression_loss);
               }).empty());
        forward();
        check_mentions(error_of(forward), {"called twice"});
        check_mentions(error_of([&] { engine.step(); }), {"call backward"});
        check_mentions(error_of([&] { engine.evaluate(batch, regression_loss); }),
                       {"call step first"});
        engine.backward();
        check_mentions(error_of(forward), {"has had its 1 micro-batches"});
        CHECK(engine.step().loss() == expected);
        CHECK(engine.step(batch, regression_loss).loss() < expected);
      },
      2, 4);
  with_engine<Tower>(
      {{.pp = 2}}, zp::AdamW{},
      [&](auto&, auto& engine) {
        check_mentions(error_of([&] { engine.forward(batch, regression_loss); }), {"a pipeline"});
      },
      2, 4);
}

}  // namespace test::hand_loop_test
