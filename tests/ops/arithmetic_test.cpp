#include "support/cpu.hpp"
#include "support/scorer.hpp"

namespace test::arithmetic_test {

TEST_SUITE_BEGIN("ops");

TEST_CASE("arithmetic, sums, concatenate and binary_cross_entropy have the values worked by hand") {
  const Regression batch{Floats({1, 2, 2}, {1, 2, 3, 4}), Floats({1, 2, 2}, {1, 0, 0.25F, 1})};
  const auto body = [&](auto&, auto& engine) {
    const auto value = [&](const auto& of) {
      return engine.predict(batch, [&](auto&, auto& b) { return of(b.x, b.y); });
    };
    CHECK(value([](auto& x, auto& y) { return (x * y) - (-x / 2.0F); }) ==
          Floats({1, 2, 2}, {1.5F, 1, 2.25F, 6}));
    CHECK(value([](auto& x, auto&) { return zp::sum(x, zp::seq); }) == Floats({1, 2}, {4, 6}));
    CHECK(value([](auto& x, auto&) { return zp::sum(x, zp::feature); }) == Floats({1, 2}, {3, 7}));
    CHECK(value([](auto& x, auto& y) { return zp::concatenate(x, y); }) ==
          Floats({1, 2, 4}, {1, 2, 1, 0, 3, 4, 0.25F, 1}));
    check_mentions(error_of([&] { value([](auto& x, auto&) { return zp::sum(x, 0); }); }),
                   {"dimension 0", "samples"});

    const auto loss = [](auto&, auto& b) { return zp::binary_cross_entropy(b.x, b.y); };
    const auto log_p = [](double z) { return -std::log1p(std::exp(-z)); };
    const double expected =
        -(log_p(1) + log_p(-2) + (0.25 * log_p(3)) + (0.75 * log_p(-3)) + log_p(4)) / 4;
    CHECK(engine.evaluate(batch, loss).loss() == doctest::Approx(expected).epsilon(1e-6));
    const Regression extreme{Floats({1, 2}, {-200, 200}), Floats({1, 2}, {1, 1})};
    CHECK(engine.evaluate(extreme, loss).loss() == 100.0F);
  };
  with_engine<Bag>({}, {}, body, Bag::Items{{"unused", {1}}});
}

TEST_CASE("whatever is not linear refuses a Scalar, which is only one rank's share") {
  const Regression batch{Floats({1, 2}, {1, 2}), Floats({1, 2}, {3, 4})};
  const auto body = [&](auto&, auto& engine) {
    const auto loss = [](auto& bag, auto& b) {
      const auto s = zp::sum(b.x);
      const auto refuses = [](const std::string& name, const auto& call) {
        check_mentions(error_of(call), {name + " got a Scalar", "sum_loss"});
      };
      refuses("a product", [&] { return s * s; });
      refuses("an activation", [&] { return zp::tanh(s); });
      refuses("swiglu", [&] { return zp::swiglu(s, s); });
      refuses("dropout", [&] { return zp::dropout(s, 0.5F); });
      refuses("add_bias", [&] { return zp::add_bias(s, bag["one"]); });
      refuses("squared_distance", [&] { return zp::squared_distance(s, s); });
      refuses("mse", [&] { return zp::mse(s, s); });
      refuses("mean_loss", [&] { return zp::mean_loss(s); });
      return zp::sum_loss(s + (2.0F * s), 3.0F);
    };
    CHECK(engine.evaluate(batch, loss).loss() == 3.0F);
  };
  with_engine<Bag>({}, {}, body, Bag::Items{{"one", {1}}});
}

TEST_CASE("a model made of them agrees with one rank on every axis") {
  const Run reference = scorer_on<zp::Cpu>({});
  for (const Layout& layout :
       {Layout{{.dp = 2, .tp = 2, .pp = 2}, 3, 2}, Layout{{.tp = 3, .cp = 2}, 2},
        Layout{{.dp = 4, .pp = 2},
               1,
               3,
               {.pipeline = {.schedule = zp::ScheduleKind::zero_bubble},
                .recompute = {.region = zp::Region::full}}}}) {
    INFO(layout.name());
    check_agrees(scorer_on<zp::Cpu>(layout), reference);
  }
  check_curves(scorer_on<zp::Cpu, zp::Bf16>({{.dp = 2, .tp = 2}, 3}), reference, 0.05);
}

}  // namespace test::arithmetic_test
