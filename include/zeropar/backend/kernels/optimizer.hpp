#pragma once

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/kernels/sweeps.hpp"
#include "zeropar/backend/math.hpp"
#include "zeropar/backend/step_state.hpp"
#include "zeropar/backend/update_rules.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// *total += the sum of |x / *scale|^order. With an infinite order it is their maximum with *total,
/// which keeps a NaN.
template <Real T>
struct NormPart {
  float* total;
  const T* x;
  Index count;
  float order;
  const float* scale;

  KernelCost cost() const { return passes<T>(count, 1); }
};

/// x /= the square root of *squares, or 1e-7 if that is less.
template <Real T>
struct Normalize {
  T* x;
  const float* squares;
  Index count;

  auto arrays() const { return std::tuple(x); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(x, lanes.load(x) * (1.0F / fmaxf(sqrtf(*squares), 1e-7F)));
  }

  KernelCost cost() const { return passes<T>(count, 2); }
};

/// x = of_x * x + of_product * product
template <Real T>
struct Blend {
  T* x;
  const float* product;
  Index count;
  float of_x, of_product;

  auto arrays() const { return std::tuple(x, product); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(x, (lanes.load(x) * of_x) + (lanes.load(product) * of_product));
  }

  KernelCost cost() const { return {times(count, (2 * sizeof(T)) + sizeof(float))}; }
};

inline constexpr int max_rule_states = 4;

/// A run of elements with equal settings.
struct UpdateArrays {
  float* master;
  float* states[max_rule_states];
  const float* gradient;  // scaled and unclipped; null counts as zeros
  Index count;
  const StepState* step;
  float rate_multiplier, weight_decay;
  int clip_set;
};

/// Unscales, clips, applies one of update_rules.hpp and rounds, in one pass. It does nothing if the
/// step is skipped.
template <class Rule, Real T>
struct Update {
  UpdateArrays arrays;
  T* rounded;  // receives the new weights, unless it is null
  Rule rule;

  struct Prepared {
    typename Rule::Prepared rule;
    float gradient_factor;
  };

  ZEROPAR_HOST_DEVICE Prepared prepare() const {
    const StepState& s = *arrays.step;
    return {rule.prepare({s.applied_updates, s.learning_rate * arrays.rate_multiplier,
                          arrays.weight_decay, s.inverse_bias1, s.inverse_bias2}),
            s.clip_factors[arrays.clip_set] / s.loss_scale};
  }

  /// `lanes` loads and stores one vector of each array, on either back end.
  template <class Lanes>
  ZEROPAR_MATH void apply(const Prepared& prepared, const Lanes& lanes) const {
    auto weight = lanes.load(arrays.master);
    decltype(weight) gradient;
    if (arrays.gradient != nullptr)
      gradient = lanes.load(arrays.gradient) * prepared.gradient_factor;
    decltype(weight) state[Rule::states + 1];
    if constexpr (Rule::states > 0) {
      for (int s = 0; s < Rule::states; ++s) state[s] = lanes.load(arrays.states[s]);
    }
    Rule::apply(prepared.rule, gradient, weight, &state[0]);
    if constexpr (!rules::KeepsWeight<Rule>) lanes.store(arrays.master, weight);
    if constexpr (Rule::states > 0 && !rules::KeepsStates<Rule>) {
      for (int s = 0; s < Rule::states; ++s) lanes.store(arrays.states[s], state[s]);
    }
    if (rounded != nullptr) lanes.store(rounded, weight);
  }

  KernelCost cost() const {
    return {times(arrays.count, (4 * (3 + (2 * Rule::states))) + (rounded != nullptr ? 2 : 0))};
  }
};

}  // namespace zeropar::detail::kernels
