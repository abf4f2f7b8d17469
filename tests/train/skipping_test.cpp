// Loss scales, skipped steps and rate schedules, in the engine.

#include <limits>

#include "support/tower.hpp"

namespace test::skipping_test {

TEST_SUITE_BEGIN("train");

namespace {

/// The regression loss. With `spoil`, one element of the last layer's gradient becomes infinite.
auto loss_that(bool spoil) {
  return [spoil](auto& tower, auto& micro) {
    const auto y = tower(micro.x);
    auto& context = y.context();
    const zp::Parameter weight = tower.layers[tower.layers.size() - 1].linear.weight();
    if (spoil) {
      context.on_weight_backward(y.node(), weight, [&context, weight](const zp::Buffer&) {
        const zp::GradientTarget<float> target = context.gradient(weight);
        if (!target.accumulate) std::fill_n(target.data, weight->local_shape().elements(), 0.0F);
        target.data[3] = std::numeric_limits<float>::infinity();
      });
    }
    return zp::mse(y, micro.y);
  };
}

const Regression& small_batch() {
  static const Regression batch = regression_batches({2, 4}, {2, 4})[0];
  return batch;
}

}  // namespace

TEST_CASE("an engine whose gradients stay infinite throws on every rank, and can go on") {
  // The second scale falls to its minimum in three steps, which do not count.
  for (const auto& [scale, limit] : {std::pair{zp::fixed_loss_scale(1.0F), 10},
                                     {zp::LossScale{.initial = 8.0F, .hysteresis = 1}, 13}}) {
    const auto body = [&, limit = limit](auto& rank, auto& engine) {
      const auto step = [&](bool spoil) {
        return engine.step(my_share(small_batch(), rank), loss_that(spoil && rank.index() == 1));
      };
      for (int skipped = 1; skipped < limit; ++skipped) CHECK(step(true).skipped());
      check_mentions(error_of([&] { step(true); }), {"not been finite for 10 steps"});
      CHECK_FALSE(step(false).skipped());
      CHECK(step(true).skipped());
    };
    with_engine<Tower>({{.dp = 2}, 0, 1, {.loss_scale = scale}}, {}, body, Index{2}, Index{4},
                       true);
  }
}

TEST_CASE_TEMPLATE("one infinite element on one rank skips the step on all", Precision, zp::Fp16,
                   zp::Bf16, zp::Fp32) {
  constexpr bool scaled = std::is_same_v<Precision, zp::Fp16>;
  const auto batches = regression_batches({4, 6}, {4, 6}, 4);
  for (const float order : {2.0F, 1.0F, std::numeric_limits<float>::infinity()}) {
    Layout layout{
        {.dp = 2, .pp = 2}, order == 2.0F ? 3 : 1, 2, {.clip = 1.0F, .clip_order = order}};
    layout.options.lr_schedule = zp::LinearWarmup{0.01, 8, 0.001};
    const auto run = [&](bool with_third) {
      // Either way the fourth step has a scale of 128.
      if (scaled)
        layout.options.loss_scale = {.initial = with_third ? 256.0F : 128.0F, .hysteresis = 1};
      const auto body = [&](auto& rank, auto& engine) {
        const auto step = [&](std::size_t i, bool spoil) {
          return engine.step(my_share(batches[i], rank), loss_that(spoil));
        };
        step(0, false);
        CHECK(!step(1, false).skipped());
        const Named before = all_weights(engine);
        if (with_third) {
          const zp::StepReport third = step(2, rank.index() == 3);
          CHECK(third.skipped());
          CHECK(third.loss_scale() == (scaled ? 256 : 1));
          CHECK(same_bits(all_weights(engine), before));
        }
        const zp::StepReport fourth = step(3, false);
        CHECK(!fourth.skipped());
        CHECK(fourth.loss_scale() == (scaled ? 128 : 1));
        return Run{{fourth.loss(), fourth.lr()}, {}, {}, before, all_weights(engine)};
      };
      return run_on<Tower, Precision>(layout, {}, body, 2, 6);
    };
    // So the moments, Adam's count and the schedule were left alone too.
    CHECK(run(true).same_bits_as(run(false)));
  }
}

TEST_CASE("a first scale of 2^32 comes down until steps succeed, with fp32's gradients") {
  Named reference;
  with_engine<Tower>(
      {}, {},
      [&](auto&, auto& engine) {
        engine.step(small_batch(), regression_loss);
        reference = all_gradients(engine);
      },
      2, 4);
  const auto body = [&](auto&, auto& engine) {
    float expected = 0x1p32F;
    for (int step = 0;; ++step) {
      const zp::StepReport report = engine.step(small_batch(), regression_loss);
      CHECK(report.loss_scale() == expected);
      CHECK(std::isfinite(report.loss()));
      if (!report.skipped()) break;
      REQUIRE(step < 20);
      if (step > 0) expected /= 2;  // the default hysteresis forgives one overflow
    }
    CHECK(expected < 0x1p20F);
    check_gradients(all_gradients(engine), reference, 0.02);
  };
  with_engine<Tower, zp::Fp16>({{.dp = 2}, 2, 1, {.loss_scale = {{.initial = 0x1p32F}}}}, {}, body,
                               2, 4);
}

TEST_CASE("the scale saves gradients that fp16 would flush to zero") {
  const auto gradient_norm = [](const zp::LossScale& scale) {
    float result = -1.0F;
    with_engine<Tower, zp::Fp16>(
        {.options = {.loss_scale = scale}}, {},
        [&](auto&, auto& engine) {
          result = engine
                       .step(small_batch(),
                             [](auto& tower, auto& micro) {
                               return 1e-9F * regression_loss(tower, micro);
                             })
                       .grad_norm();
        },
        2, 4);
    return result;
  };
  CHECK(gradient_norm(zp::fixed_loss_scale(1)) == 0.0F);
  CHECK(gradient_norm({}) > 1e-10F);
}

TEST_CASE("an overflow at the least scale is reported, and bad settings are refused") {
  const auto run = [](const zp::LossScale& scale) {
    std::vector<bool> exhausted;
    with_engine<Tower>(
        {.options = {.loss_scale = scale}}, {},
        [&](auto&, auto& engine) {
          for (int step = 0; step < 3; ++step)
            exhausted.push_back(engine.step(small_batch(), loss_that(true)).scale_exhausted());
        },
        1, 4);
    return exhausted;
  };
  CHECK(run({.initial = 4, .hysteresis = 1}) == std::vector{false, false, true});
  check_mentions(error_of([&] { run({.window = 0}); }), {"window"});
  check_mentions(error_of([&] { run({.factor = 1}); }), {"factor"});
  check_mentions(error_of([&] { run({.minimum = 0}); }), {"minimum"});
  check_mentions(error_of([&] { run(zp::fixed_loss_scale(-1)); }), {"-1"});
}

TEST_CASE(
    "a warm-up starts from its own rate, moves once per update, and reports what it applied") {
  const Layout layout{{}, 0, 4, {.lr_schedule = zp::LinearWarmup{1e-3, 10}}};
  with_engine<Tower>(
      layout, zp::Sgd{.lr = 1e-3F},
      [](auto&, auto& engine) {
        const char* name = "layers.0.linear.weight";
        for (int update = 0; update < 12; ++update) {
          Floats expected = engine.weights(name);
          const float lr = engine.step(small_batch(), regression_loss).lr();
          CHECK(lr == static_cast<float>(1e-3 * std::min(update, 10) / 10));
          const Floats gradient = engine.gradient(name);
          for (Index i = 0; i < expected.size(); ++i) expected[i] -= lr * gradient[i];
          CHECK(distance(engine.weights(name), expected) <= 1e-7 * norm(expected));
        }
        engine.set_lr(0.5F);
        CHECK(engine.step(small_batch(), regression_loss).lr() == 0.5F);
      },
      1, 4);
}

TEST_CASE("any callable is a schedule: skips do not move it, and it may end with the run") {
  constexpr Index updates = 600;
  const auto schedule = [](Index done) {
    return done < updates ? 1e-6 * static_cast<double>(done + 1) : -1.0;
  };
  with_engine<Tower>(
      {.options = {.lr_schedule = schedule}}, {},
      [&](auto&, auto& engine) {
        for (Index step = 0, done = 0; done < updates; ++step) {
          const bool spoil = step % 7 == 3;
          REQUIRE(engine.step(small_batch(), loss_that(spoil)).lr() ==
                  static_cast<float>(schedule(done)));
          done += spoil ? 0 : 1;
        }
        check_mentions(error_of([&] { engine.step(small_batch(), regression_loss); }),
                       {"gives -1 after 600 updates"});
      },
      1, 4);
}

TEST_CASE("a norm of a high order neither overflows nor vanishes") {
  for (const float size : {1e-12F, 1.0F, 1e12F}) {
    const auto body = [&](auto&, auto& engine) {
      const zp::StepReport report = engine.step(small_batch(), [&](auto& tower, auto& micro) {
        return size * regression_loss(tower, micro);
      });
      double sum = 0.0;
      for (const auto& entry : all_gradients(engine)) {
        for (const float gradient : entry.second) sum += std::pow(gradient / size, 40);
      }
      CHECK(report.grad_norm() / size == doctest::Approx(std::pow(sum, 1.0 / 40)).epsilon(1e-5));
    };
    const zp::Sgd grouped{.groups = {{.pattern = "*.0.*", .clip = 1.0F}}};
    with_engine<Tower>({{.dp = 2, .pp = 2}, 2, 1, {.clip_order = 40}}, grouped, body, 2, 4);
  }
}

}  // namespace test::skipping_test
