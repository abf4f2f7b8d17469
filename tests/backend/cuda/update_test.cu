// The kernels that end a step: norms, the step's scalars and the update rules.

#include <doctest/doctest.h>

#include "backend/custom_rules.hpp"
#include "harness.hpp"
#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/cpu/optimizer.hpp"
#include "zeropar/backend/cpu/portable.hpp"
#include "zeropar/backend/cpu/reduce.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/optimizer.hpp"
#include "zeropar/backend/cuda/reduce.hpp"
#include "zeropar/backend/cuda/serial.hpp"
#include "zeropar/backend/portable/stochastic_rounding.hpp"

namespace zeropar::kernel_test::update_test {
namespace {

namespace rules = detail::rules;

/// Nothing, less than a pack, and several blocks with a tail.
constexpr Index counts[] = {0, 3, 8192 + 1037};

TEST_CASE_TEMPLATE("CUDA NormPart", T, float, BFloat16, Float16) {
  Harness harness;
  for (const float order : {0.5F, 1.0F, 2.0F, 3.0F, infinity}) {
    CAPTURE(order);
    const auto part = [order](Index n, const Values& values, float before) {
      return [=]<class S>(Arrays<S, T>& a) {
        return kernels::NormPart<S>{a.floats(1, constant(before)), a.input(n, values), n, order,
                                    a.floats(1, constant(4.0F))};
      };
    };
    const Match match = order == infinity ? Match::exact : Match::close;
    for (const Index n : counts) {
      CAPTURE(n);
      harness.compare<T>(match, part(n, planted(uniform(1), n / 2, -9.0F), 0.25F));
      for (const float before : {7.0F, not_a_number}) {
        harness.compare<T>(Alignment::aligned, match, part(n, uniform(1), before));
      }
      for (const auto& [at, bad] :
           {std::pair{n / 2, -infinity}, {0, not_a_number}, {n - 1, not_a_number}}) {
        harness.compare<T>(Alignment::shifted, match, part(n, planted(uniform(1), at, bad), 1.0F));
      }
    }
  }
}

/// `make_rule(memory)` may place arrays of its own.
template <class T, class MakeRule>
void check_update(Harness& harness, const MakeRule& make_rule) {
  enum class Variant : std::uint8_t { plain, skipped, no_gradient, not_rounded, last_state_apart };
  for (const Index n : counts) {
    for (const Variant variant : {Variant::plain, Variant::skipped, Variant::no_gradient,
                                  Variant::not_rounded, Variant::last_state_apart}) {
      INFO(n, " elements, variant ", static_cast<int>(variant));
      kernels::StepState step{};
      step.applied_updates = 3;
      step.learning_rate = 0.1F;
      step.clip_factors[2] = 0.7F;
      step.loss_scale = 2.0F;
      step.inverse_bias1 = 3.69F;
      step.inverse_bias2 = 2.65F;
      step.skipped = variant == Variant::skipped ? 1 : 0;
      const auto make = [&](Memory& memory) {
        using Rule = decltype(make_rule(memory));
        kernels::Update<Rule, T> k{{memory.floats(n, uniform(1)),
                                    {},
                                    nullptr,
                                    n,
                                    memory.copy_of(std::vector{step}),
                                    0.5F,
                                    0.1F,
                                    2},
                                   nullptr,
                                   make_rule(memory)};
        // The first element has never had a gradient: only epsilon is left in a denominator.
        for (int s = 0; s < Rule::states; ++s) {
          const Index shift = variant == Variant::last_state_apart && s == Rule::states - 1 ? 1 : 0;
          const Values values = uniform(to_size(2 + s), s == 1 ? 0.5F : -2.0F);
          k.arrays.states[s] = memory.floats(n + shift, planted(values, shift, 0.0F)) + shift;
        }
        if (variant != Variant::no_gradient) {
          k.arrays.gradient = memory.floats(n, planted(uniform(6), 0, 0.0F));
        }
        if (variant != Variant::not_rounded) k.rounded = memory.reals<T>(n, uniform(7));
        return k;
      };
      if (variant == Variant::plain) {
        harness.compare<T>(Match::close, make);
      } else {
        harness.compare<T>(Alignment::aligned, step.skipped != 0 ? Match::exact : Match::close,
                           make);
      }
    }
  }
}

TEST_CASE_TEMPLATE("CUDA Update with each built-in rule", T, BFloat16, Float16) {
  Harness harness;
  const auto moments = rules::Moments::of(0.9, 0.95, 1e-8F);
  for (const bool flag : {false, true}) {
    CAPTURE(flag);
    check_update<T>(harness, [&](Memory&) { return rules::Adam{moments, flag}; });
    check_update<T>(harness, [&](Memory&) { return rules::Sgd<1>{0.9F, 0.2F, flag}; });
    check_update<T>(
        harness, [&](Memory&) { return rules::Lamb<true>{moments, flag, 0.1F, 10.0F, nullptr}; });
    check_update<T>(harness, [&](Memory& memory) {
      return rules::Lamb<false>{moments, flag, 0.1F, 10.0F,
                                memory.floats(2, uniform(8, 1.0F, 9.0F))};
    });
  }
  check_update<T>(harness, [](Memory&) { return rules::Sgd<0>{}; });
  check_update<T>(harness, [](Memory&) { return rules::MuonMomentum{0.9F, 0.8F}; });
  check_update<T>(harness, [](Memory&) { return rules::Descend{}; });
}

TEST_CASE_TEMPLATE("CUDA Normalize and Blend", T, float, BFloat16) {
  Harness harness;
  for (const Index n : counts) {
    for (const float squares : {0.0F, 9.0F}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::Normalize<S>{a.input(n, uniform(1)), a.floats(1, constant(squares)), n};
      });
    }
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Blend<S>{a.input(n, uniform(1)), a.floats(n, uniform(2)), n, 3.0F, -2.0F};
    });
  }
}

TEST_CASE("CUDA rounds stochastically with the CPU's draws") {
  Harness harness;
  kernels::StepState step{};
  step.applied_updates = 3;
  for (const Index n : counts) {
    harness.compare<BFloat16>(Match::exact, [&](Memory& memory) {
      return kernels::RoundStochastically{{},
                                          memory.reals<BFloat16>(n, uniform(1)),
                                          memory.floats(n, planted(uniform(2), n / 2, infinity)),
                                          n,
                                          5,
                                          {7, 20, 3},
                                          11,
                                          memory.copy_of(std::vector{step})};
    });
  }
}

TEST_CASE("CUDA Update with a user's rule") {
  Harness harness;
  check_update<BFloat16>(harness, [](Memory&) { return rules::Lanewise<test::Lion>{}; });
  check_update<Float16>(harness, [](Memory&) { return rules::Lanewise<test::Delayed>{}; });
}

// The step's structs are compared as floats: their integers are small, so as floats they are
// subnormal, and only `Match::exact` tells them apart.
template <class Struct>
Struct* as_floats(Memory& memory, const Struct& value) {
  std::vector<float> words(sizeof value / sizeof(float));
  std::memcpy(words.data(), &value, sizeof value);
  return reinterpret_cast<Struct*>(
      memory.floats(static_cast<Index>(words.size()), [&](Index i) { return words[to_size(i)]; }));
}

kernels::StepState fifth_update() {
  kernels::StepState state{};
  state.applied_updates = 4;
  state.attempted_steps = 6;
  state.next_loss_scale = 2.0F;
  state.clean_steps = 3;
  return state;
}

TEST_CASE("CUDA SeedLoss, AddToTally, FinishLoss, LocateSamples and LargestParts") {
  Harness harness;
  const kernels::StepState state = fifth_update();
  const auto compare = [&](const auto& make) {
    harness.compare<float>(Alignment::aligned, Match::exact, make);
  };
  for (const float weight : {0.0F, 12.0F}) {
    compare([&](Memory& memory) {
      return kernels::SeedLoss{
          {}, memory.floats(1), memory.floats(1, constant(weight)), 0.5F, as_floats(memory, state)};
    });
  }
  const kernels::StepTotals totals{
      {12.0F, 0.0F, 3.0F}, {{1.0F, 2.0F}, {3.0F, 4.0F}}, {5.0F, 6.0F}, {30.0F, 5.0F, 2.0F}, {}};
  for (const bool has_sum : {false, true}) {
    compare([&](Memory& memory) {
      return kernels::AddToTally{{},
                                 as_floats(memory, kernels::Tally{1.0F, 2.0F}),
                                 has_sum ? memory.floats(1, constant(7.0F)) : nullptr,
                                 memory.floats(1, constant(3.0F)),
                                 {0.5F, 1}};
    });
  }
  compare([&](Memory& memory) {
    return kernels::FinishLoss{
        {}, as_floats(memory, state), as_floats(memory, totals), 3, {1.0F, 2.0F, 0.25F}};
  });
  compare([&](Memory& memory) {
    return kernels::LocateSamples{
        {}, as_floats(memory, state), memory.floats(4, constant(5.0F)), 3};
  });
  compare([&](Memory& memory) {
    constexpr Index sets = kernels::max_clip_sets;
    return kernels::LargestParts{
        {},
        memory.floats(sets, constant(0.0F)),
        memory.floats(3 * sets, planted(uniform(1, 0.0F), sets + 2, not_a_number)),
        3};
  });
}

TEST_CASE("CUDA PlanUpdate") {
  Harness harness;
  const kernels::StepState state = fifth_update();
  const kernels::RateTable rates{3, 3, {0.1F, 0.2F, 0.3F}};
  for (const float order : {1.0F, 2.0F, 3.0F, infinity}) {
    for (const float part : {0.25F, 9.0F, infinity, not_a_number}) {
      INFO("order ", order, ", part ", part);
      const kernels::StepTotals totals{{}, {}, {}, {}, {part, 16.0F, 1.0F}};
      // Two libraries may round a cube root differently.
      harness.compare<float>(Alignment::aligned, order == 3.0F ? Match::close : Match::exact,
                             [&](Memory& memory) {
                               return kernels::PlanUpdate{{},
                                                          as_floats(memory, state),
                                                          as_floats(memory, totals),
                                                          as_floats(memory, rates),
                                                          {1.0F, 0.5F},
                                                          order,
                                                          0.9,
                                                          0.95,
                                                          {.window = 3, .hysteresis = 1}};
                             });
    }
  }
}

}  // namespace
}  // namespace zeropar::kernel_test::update_test
