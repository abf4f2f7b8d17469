// The kernels that end a step: norms, the step's scalars and the update rules.

#include <array>
#include <functional>

#include "backend/cpu/arrays.hpp"
#include "backend/custom_rules.hpp"

namespace test::update_test {

namespace rules = zp::detail::rules;

TEST_SUITE_BEGIN("backend");

namespace {

/// Nothing, less than a register, and several tasks with a tail.
constexpr Index counts[] = {0, 3, (2 * cpu::Workers::grain) + 21};
constexpr float orders[] = {0.5F, 1.0F, 2.0F, 2.5F, 3.0F, 8.0F, 9.0F, INFINITY};

template <class T>
float norm_part(cpu::Workers& workers, const T* x, Index n, float order, float before) {
  const float scale = 4.0F;
  cpu::compute(workers, kernels::NormPart<T>{&before, x, n, order, &scale});
  return before;
}

// The third update, with betas of 0.8 and 0.9. The group doubles the rate and has the third clip.
constexpr double lr = 0.2, decay = 0.3, epsilon = 1e-2, bias1 = 1 - 0.512, bias2 = 1 - 0.729;
constexpr double gradient_factor = 0.5 / 8;

kernels::StepState third_update() {
  kernels::StepState state{};
  state.applied_updates = 3;
  state.learning_rate = 0.1F;
  state.clip_factors[2] = 0.5F;
  state.loss_scale = 8.0F;
  state.inverse_bias1 = static_cast<float>(1 / bias1);
  state.inverse_bias2 = static_cast<float>(1 / std::sqrt(bias2));
  return state;
}

rules::Moments moments() { return rules::Moments::of(0.8, 0.9, static_cast<float>(epsilon)); }

struct Element {
  double weight;
  std::array<double, kernels::max_rule_states> state;

  void advance_moments(double g) {
    state[0] = (0.8 * state[0]) + (0.2 * g);
    state[1] = (0.9 * state[1]) + (0.1 * g * g);
  }
  double corrected() const { return state[0] / bias1 / (std::sqrt(state[1] / bias2) + epsilon); }
  double uncorrected() const { return state[0] / (std::sqrt(state[1]) + epsilon); }
};

/// `formula(element, gradient)` is the rule in fp64. It runs with a gradient and with none.
template <class T, class Rule>
void check_update(const Rule& rule, const std::function<void(Element&, double)>& formula,
                  const kernels::StepState& step = third_update()) {
  for (const Index n : counts) {
    const Array<float> start(n, 1);
    Array<float> gradient(n, 2, 16.0F);
    std::vector<Array<float>> first_states{{n, 3}, {n, 4}, {n, 5}, {n, 6}};
    std::for_each_n(first_states[1].data(), n, [](float& v) { v = 0.1F + (v * v); });
    const Array<T> stale(n, 7);
    for (const bool has_gradient : {true, false}) {
      INFO(n, " elements, gradient ", has_gradient);
      std::vector<Element> wanted;
      for (Index i = 0; i < n; ++i) {
        const auto& s = first_states;
        formula(wanted.emplace_back(Element{start[i], {s[0][i], s[1][i], s[2][i], s[3][i]}}),
                has_gradient ? gradient[i] * gradient_factor : 0.0);
      }
      for_each_path([&](cpu::Workers& workers) {
        Array<float> master = start;
        Array<T> rounded = stale;
        auto s = first_states;
        cpu::compute(workers,
                     kernels::Update<Rule, T>{{master.data(),
                                               {s[0].data(), s[1].data(), s[2].data(), s[3].data()},
                                               has_gradient ? gradient.data() : nullptr,
                                               n,
                                               &step,
                                               2.0F,
                                               static_cast<float>(decay),
                                               2},
                                              has_gradient ? rounded.data() : nullptr,
                                              rule});
        master.check([&](Index i) { return wanted[zp::detail::to_size(i)].weight; });
        for (std::size_t k = 0; k < s.size(); ++k) {
          s[k].check([&](Index i) { return wanted[zp::detail::to_size(i)].state[k]; });
        }
        const bool written = has_gradient && step.skipped == 0;
        rounded.check([&](Index i) { return written ? master[i] : stale[i]; }, 0.0);
      });
    }
  }
}

/// Plans the third update, at a loss scale of 8, with limits of 1, none and 100.
kernels::StepState plan(float order, const std::array<float, 3>& parts,
                        const kernels::RateTable& rates = {0, 1, {0.25F}}) {
  kernels::StepState state{};
  state.applied_updates = 2;
  state.attempted_steps = 5;
  state.next_loss_scale = 8.0F;
  const kernels::StepTotals totals{{}, {}, {}, {}, {parts[0], parts[1], parts[2]}};
  kernels::PlanUpdate{{},    &state, &totals, &rates,           {1.0F, 0.0F, 100.0F},
                      order, 0.8,    0.9,     {.hysteresis = 1}}();
  return state;
}

}  // namespace

TEST_CASE_TEMPLATE("NormPart matches fp64 at any order, on any number of threads", T, float,
                   zp::BFloat16, zp::Float16) {
  for (const Index n : counts) {
    Array<T> x(n, 1, 4.0F);
    for (const float order : orders) {
      INFO(n, " elements, order ", order);
      double wanted = 0.25;
      for (Index i = 0; i < n; ++i) {
        const double size = std::abs(x[i]) / 4;
        wanted = std::isinf(order) ? std::max(wanted, size) : wanted + std::pow(size, order);
      }
      for_each_path([&](cpu::Workers& workers) {
        const float part = norm_part(workers, x.data(), n, order, 0.25F);
        CHECK(std::abs(part - wanted) <= (std::isinf(order) ? 0.0 : 2e-6 * wanted));
        cpu::Workers one(1, workers.isa());
        CHECK(part == norm_part(one, x.data(), n, order, 0.25F));
      });
    }
  }
}

TEST_CASE_TEMPLATE("NormPart is not finite if one element is not", T, float, zp::BFloat16,
                   zp::Float16) {
  constexpr Index n = cpu::Workers::grain + 21;
  const Array<T> finite(n, 1);
  for_each_path([&](cpu::Workers& workers) {
    for (const float order : {0.5F, 1.0F, 2.0F, 3.0F, INFINITY}) {
      Array<T> x = finite;
      CHECK(std::isnan(norm_part(workers, x.data(), n, order, NAN)));
      for (const Index at : {Index{0}, Index{37}, n - 1}) {
        for (const float bad : {-INFINITY, NAN, -NAN}) {
          INFO(bad, " at ", at, ", order ", order);
          x = finite;
          x.data()[at] = zp::from_float<T>(bad);
          CHECK(!std::isfinite(norm_part(workers, x.data(), n, order, 1.0F)));
        }
      }
    }
  });
}

TEST_CASE_TEMPLATE("the Adam rule matches its formula", T, zp::BFloat16, zp::Float16) {
  check_update<T>(rules::Adam{moments(), true}, [](Element& e, double g) {
    e.advance_moments(g);
    e.weight -= lr * (e.corrected() + (decay * e.weight));
  });
  check_update<T>(rules::Adam{moments(), false}, [](Element& e, double g) {
    e.advance_moments(g + (decay * e.weight));
    e.weight -= lr * e.corrected();
  });
}

TEST_CASE("a skipped step's update writes nothing") {
  kernels::StepState step = third_update();
  step.skipped = 1;
  check_update<zp::Float16>(rules::Adam{moments(), true}, [](Element&, double) {}, step);
}

TEST_CASE("the SGD rules match their formulas") {
  using T = zp::BFloat16;
  check_update<T>(rules::Sgd<0>{},
                  [](Element& e, double g) { e.weight -= lr * (g + (decay * e.weight)); });
  kernels::StepState step = third_update();
  for (const Index update : {1, 3}) {
    step.applied_updates = update;
    const auto dampened = [update](Element& e, double g) {
      e.state[0] = (0.5 * e.state[0]) + ((update == 1 ? 1.0 : 0.75) * (g + (decay * e.weight)));
      e.weight -= lr * e.state[0];
    };
    check_update<T>(rules::Sgd<1>{0.5F, 0.25F, false}, dampened, step);
  }
  check_update<T>(rules::Sgd<1>{0.5F, 0.0F, true}, [](Element& e, double g) {
    g += decay * e.weight;
    e.state[0] = (0.5 * e.state[0]) + g;
    e.weight -= lr * (g + (0.5 * e.state[0]));
  });
}

TEST_CASE("both passes of LAMB match their formulas") {
  using T = zp::Float16;
  struct Case {
    float squared_norms[2];
    double ratio;  // within [0.5, 3]
  };
  for (const bool of_moments : {true, false}) {
    CAPTURE(of_moments);
    const auto direction = [of_moments](const Element& e) {
      return (of_moments ? e.corrected() : e.uncorrected()) + (decay * e.weight);
    };
    check_update<T>(rules::Lamb<true>{moments(), of_moments, 0.5F, 3.0F, nullptr},
                    [&](Element& e, double g) {
                      e.advance_moments(g);
                      e.state[2] = direction(e);
                    });
    const double rate = of_moments ? lr : lr * std::sqrt(bias2) / bias1;
    for (const Case& c :
         {Case{{8, 2}, 2}, {{1, 100}, 0.5}, {{100, 1}, 3}, {{0, 4}, 1}, {{4, 0}, 1}}) {
      check_update<T>(rules::Lamb<false>{moments(), of_moments, 0.5F, 3.0F, c.squared_norms},
                      [&](Element& e, double) { e.weight -= rate * c.ratio * direction(e); });
    }
  }
}

TEST_CASE("a user's rule runs on each element, with the step and all its states") {
  check_update<zp::BFloat16>(rules::Lanewise<Delayed>{}, [](Element& e, double g) {
    e = {e.weight - (lr * e.state[3] / 3), {g, e.state[0], e.state[1], e.state[2]}};
  });
}

TEST_CASE("PlanUpdate joins the sets' norms, clips each by its own, and counts the update") {
  struct Case {
    float order;
    std::array<float, 3> parts;  // of norms 3, 4 and 12
    double norm;
  };
  for (const Case& c : {Case{1, {3, 4, 12}, 19},
                        {2, {9 * 64, 16 * 64, 144 * 64}, 13},
                        {3, {27, 64, 1728}, std::cbrt(1819)},
                        {INFINITY, {3, 4, 12}, 12}}) {
    CAPTURE(c.order);
    const kernels::StepState state = plan(c.order, c.parts);
    CHECK(state.gradient_norm == doctest::Approx(c.norm));
    CHECK(state.clip_factors[0] == doctest::Approx(1.0 / 3));
    CHECK(state.clip_factors[1] == 1.0F);
    CHECK(state.clip_factors[2] == 1.0F);
    CHECK(state.skipped == 0);
    CHECK(state.applied_updates == 3);
    CHECK(state.attempted_steps == 6);
    CHECK(state.learning_rate == 0.25F);
    CHECK(state.inverse_bias1 == doctest::Approx(1 / bias1));
    CHECK(state.inverse_bias2 == doctest::Approx(1 / std::sqrt(bias2)));
  }
  CHECK(plan(2, {}, {1, 3, {0.1F, 0.2F, 0.3F}}).learning_rate == 0.2F);
}

TEST_CASE("PlanUpdate skips if any set's norm is not finite, and lowers only the next scale") {
  for (const float order : orders) {
    for (const auto& parts :
         {std::array{NAN, 1.0F, 2.0F}, {1.0F, NAN, 0.0F}, {1.0F, 2.0F, INFINITY}}) {
      CAPTURE(order);
      const kernels::StepState state = plan(order, parts);
      CHECK(state.skipped == 1);
      CHECK(state.applied_updates == 2);
      CHECK(state.attempted_steps == 6);
      CHECK(state.loss_scale == 8.0F);
      CHECK(state.next_loss_scale == 4.0F);
    }
  }
}

TEST_CASE("LargestParts takes each set's maximum over the ranks, and keeps a NaN") {
  const float parts[3][kernels::max_clip_sets] = {{1, 5, NAN, 1}, {2, 4, 1, 1}, {0, 3, 2, NAN}};
  float largest[kernels::max_clip_sets] = {};
  kernels::LargestParts{{}, largest, reinterpret_cast<const float*>(parts), 3}();
  CHECK(largest[0] == 2.0F);
  CHECK(largest[1] == 5.0F);
  CHECK(std::isnan(largest[2]));
  CHECK(std::isnan(largest[3]));
  CHECK(largest[4] == 0.0F);
}

TEST_CASE("the loss's seed carries the scale, its report does not, and weights of 0 add nothing") {
  kernels::StepState state{};
  state.next_loss_scale = 0x1p32F;
  const kernels::StepTotals totals{{4.0F, 0.0F, 2.0F}, {}, {}, {6.0F, 5.0F, 1.0F}, {}};
  float seed = NAN;
  kernels::SeedLoss{{}, &seed, &totals.weights[0], 0.5F, &state}();
  CHECK(seed == 0x1p29F);
  kernels::SeedLoss{{}, &seed, &totals.weights[1], 0.5F, &state}();
  CHECK(seed == 0.0F);
  kernels::FinishLoss{{}, &state, &totals, 3, {1.0F, 2.0F, 0.5F}}();
  CHECK(state.loss == 1.75F);
  CHECK(state.terms[0].weight == 4.0F);
}

TEST_CASE("LocateSamples adds up the ranks before this one") {
  kernels::StepState state = some_step;
  const float samples[] = {3, 0, 4, 9};
  kernels::LocateSamples{{}, &state, samples, 3}();
  CHECK(state.first_sample == 7);
}

}  // namespace test::update_test
