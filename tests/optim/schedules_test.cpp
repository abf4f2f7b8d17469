#include "optim/references.hpp"
#include "zeropar/optim/lr_schedules.hpp"

namespace test::schedules_test {

namespace ds = zp::deepspeed;

TEST_SUITE_BEGIN("optim");

namespace {

/// The references are stored in fp32, as the rates are applied. A rate of 0 must be exact.
void check_rates(const std::string& name, const zp::LrSchedule& schedule) {
  const Floats rates = reference("rates/" + name);
  for (Index updates = 0; updates < rates.size(); ++updates) {
    INFO(name, " after ", updates, " updates");
    CHECK(std::abs(schedule(updates) - rates[updates]) <= 0x1p-23 * rates[updates]);
  }
}

}  // namespace

TEST_CASE("warm-up, stable, decay has the rates of transformers' get_wsd_schedule") {
  const zp::WarmupStableDecay schedule{
      .lr = 1.0, .warmup_steps = 4, .decay_steps = 3, .total_steps = 9, .end_lr = 0.0};
  const std::array rates{0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 2.0 / 3, 1.0 / 3, 0.0, 0.0};
  for (Index updates = 0; updates < std::ssize(rates); ++updates)
    CHECK(schedule(updates) == doctest::Approx(rates[zp::detail::to_size(updates)]));
}

TEST_CASE("decays and the linear warm-up have PyTorch's rates") {
  check_rates("polynomial", zp::PolynomialDecay{.lr = 0.5, .steps = 20, .power = 2.5});
  check_rates("linear_decay", zp::PolynomialDecay{.lr = 0.5, .steps = 20, .end_lr = 0.05});
  check_rates("cosine", zp::CosineDecay{.lr = 0.5, .steps = 35, .end_lr = 0.05});
  check_rates("linear_warmup", zp::LinearWarmup{.lr = 0.5, .steps = 6, .start_lr = 0.125});
  check_rates("warm_then_cosine", zp::LinearWarmup{0.5, 6, 0.125, zp::CosineDecay{0.5, 30}});
}

TEST_CASE("a cosine stays at its end, where PyTorch's would rise again") {
  CHECK(zp::CosineDecay{0.5, 10, 0.125}(17) == 0.125);
}

TEST_CASE("DeepSpeed's schedules have the rates that DeepSpeed applies") {
  check_rates("WarmupLR", ds::WarmupLR{});
  check_rates("WarmupDecayLR", ds::WarmupDecayLR{.total_steps = 2000});
  check_rates("WarmupCosineLR", ds::WarmupCosineLR{.lr = 0.5, .total_steps = 2000});
  for (const bool logarithmic : {true, false}) {
    for (const Index steps : {1, 2, 7, 20, 30}) {  // the last two leave no time to decay
      const ds::Warmup warmup{steps, logarithmic};
      const std::string suffix = concat(logarithmic ? "_log_" : "_linear_", steps);
      check_rates("WarmupLR" + suffix, ds::WarmupLR{0.1, 0.7, warmup});
      check_rates("WarmupDecayLR" + suffix, ds::WarmupDecayLR{20, 0.1, 0.7, warmup});
      check_rates("WarmupCosineLR" + suffix, ds::WarmupCosineLR{0.5, 20, 0.2, 0.1, warmup});
    }
  }
}

TEST_CASE("a warm-up of 0 steps is none") {
  CHECK(zp::LinearWarmup{0.5, 0}(0) == 0.5);
  for (const bool logarithmic : {true, false}) {
    const ds::Warmup none{0, logarithmic};
    CHECK(ds::WarmupLR{0.25, 0.5, none}(0) == 0.5);
    CHECK(ds::WarmupLR{0.25, 0.5, none}(1) == 0.5);
    const ds::WarmupDecayLR linear{4, 0.0, 0.5, none};
    CHECK(std::vector{linear(0), linear(1), linear(2), linear(5)} ==
          std::vector{0.5, 0.5, 0.375, 0.0});
    const ds::WarmupCosineLR cosine{0.5, 4, 0.0, 0.0, none};
    CHECK(cosine(0) == 0.5);
    CHECK(cosine(2) == doctest::Approx(0.25));
    CHECK(cosine(4) == 0.0);
  }
}

}  // namespace test::schedules_test
