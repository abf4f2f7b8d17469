#include "support/cpu.hpp"
#include "support/expressions.hpp"

namespace test::values_test {

TEST_SUITE_BEGIN("algebra");

TEST_CASE("each operation has PyTorch's values and gradients") { check_expressions<zp::Cpu>(); }

TEST_CASE("functions are right at the ends of their ranges") {
  constexpr float inf = INFINITY;
  const Floats x({1, 9}, {0.0F, -2.0F, 1e-42F, 1e-20F, 1.0F, 88.5F, 3e38F, inf, -inf});
  const auto body = [&](auto&, auto& engine) {
    const auto check = [&](const auto& ours, double (*exact)(double)) {
      const Floats found =
          engine.predict(zp::Batch{x, x}, [&](auto&, auto& b) { return ours(b.x); });
      for (Index i = 0; i < x.size(); ++i) {
        const auto expected = static_cast<float>(exact(x[i]));
        INFO(x[i], " gives ", found[i], ", not ", expected);
        CHECK((found[i] == expected || (std::isnan(found[i]) && std::isnan(expected)) ||
               std::abs(found[i] - expected) <= 1e-5F * std::abs(expected)));
      }
    };
    check([](auto& v) { return zp::exp(v); }, [](double v) { return std::exp(v); });
    check([](auto& v) { return zp::log(v); }, [](double v) { return std::log(v); });
    check([](auto& v) { return zp::pow(v, -3); }, [](double v) { return std::pow(v, -3); });
    check([](auto& v) { return zp::softplus(v); },
          [](double v) { return std::max(v, 0.0) + std::log1p(std::exp(-std::abs(v))); });

    const Floats masked({1, 2, 3}, {-inf, 1e4F, 1e4F, NAN, 1, 2});
    const auto value = [&](const auto& of) {
      return engine.predict(zp::Batch{masked, masked}, [&](auto&, auto& b) { return of(b.x); });
    };
    const Floats shares = value([](auto& v) { return zp::softmax(v, -1); });
    CHECK((shares[0] == 0.0F && shares[1] == 0.5F && std::isnan(shares[4])));
    CHECK(std::isnan(value([](auto& v) { return zp::max(v, -1); })[1]));
    CHECK(std::isnan(value([](auto& v) { return zp::max(v, 1); })[0]));
  };
  with_engine<Bag>({}, {}, body, Bag::Items{{"unused", {1}}});
}

}  // namespace test::values_test
