#include "zeropar/backend/step_state.hpp"

#include <algorithm>

#include "optim/references.hpp"

namespace test::loss_scale_test {

TEST_SUITE_BEGIN("optim");

namespace {

/// The scale after each step of overflows[runs, steps], negated where it is exhausted.
Floats scales_after(const zp::LossScale& rule, const Floats& overflows) {
  Floats scales(overflows.shape());
  zp::detail::kernels::StepState state{};
  for (Index i = 0; i < overflows.size(); ++i) {
    if (i % overflows.shape()[1] == 0) {
      state = {};
      state.next_loss_scale = rule.initial;
    }
    state.skipped = overflows[i] != 0.0F ? 1 : 0;
    zp::detail::kernels::advance_scale(rule, state);
    scales[i] = state.scale_exhausted != 0 ? -state.next_loss_scale : state.next_loss_scale;
  }
  return scales;
}

}  // namespace

TEST_CASE("the loss scale moves as DeepSpeed's does, and is exhausted where that gives up") {
  for (const Index window : {1, 4}) {
    for (const int hysteresis : {1, 2, 3}) {
      for (const bool consecutive : {false, true}) {
        const std::string name =
            concat("scales/deepspeed_", window, "_", hysteresis, consecutive ? "_1" : "_0");
        CAPTURE(name);
        const zp::LossScale rule{.initial = 0x1p32F,
                                 .window = window,
                                 .hysteresis = hysteresis,
                                 .consecutive_hysteresis = consecutive,
                                 .minimum = 0x3p20F};
        const Floats wanted = reference(name);
        CHECK(std::ranges::min(wanted) == -rule.minimum);
        CHECK(same_bits(scales_after(rule, reference("overflows")), wanted));
      }
    }
  }
}

TEST_CASE("with no hysteresis and no late growth, the loss scale moves as PyTorch's does") {
  const zp::LossScale rule{.initial = 0x1p80F,
                           .window = 3,
                           .hysteresis = 1,
                           .factor = 4.0F,
                           .minimum = 0x1p-126F,
                           .grows_late = false};
  CHECK(same_bits(scales_after(rule, reference("overflows")), reference("scales/pytorch")));
}

TEST_CASE("a fixed loss scale never moves and is never exhausted") {
  const Floats scales = scales_after(zp::fixed_loss_scale(1.0F), reference("overflows"));
  CHECK(std::ranges::count(scales, 1.0F) == scales.size());
}

TEST_CASE("the loss scale stops growing before it is infinite") {
  const Floats scales = scales_after({.window = 1}, Floats({1, 200}));
  CHECK(scales[199] == 0x1p127F);
}

TEST_CASE("a loss scale that cannot be meant is refused by name") {
  const auto refusal = [](const zp::LossScale& scale) {
    return error_of([&] { zp::detail::validate(scale); });
  };
  CHECK(refusal({.initial = 0x1p32F}).empty());
  CHECK(refusal(zp::fixed_loss_scale(0.5F)).empty());
  check_mentions(refusal(zp::fixed_loss_scale(0.0F)), {"positive", "0"});
  check_mentions(refusal({.initial = INFINITY}), {"finite", "inf"});
  check_mentions(refusal({.window = 0}), {"window", "0"});
  check_mentions(refusal({.hysteresis = -1}), {"hysteresis", "-1"});
  check_mentions(refusal({.factor = 1.0F}), {"factor", "1"});
  check_mentions(refusal({.initial = 4.0F, .minimum = 8.0F}), {"minimum", "4", "8"});
}

}  // namespace test::loss_scale_test
