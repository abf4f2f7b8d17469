#pragma once

// This header holds the element-wise part of each optimizer, for `kernels::Update`. A rule has:
//
//   states          the number of fp32 arrays that it reads and writes besides the weights
//   prepare(step)   which precomputes everything that is the same for all elements
//   apply(prepared, gradient, weight, state)   which updates vectors of floats
//
// A rule that does not change the weights or the states declares `keeps_weight` or `keeps_states`,
// and they are then not written back.

#include "zeropar/backend/math.hpp"
#include "zeropar/core/dtype.hpp"

namespace zeropar {

/// The values for the current step and parameter that an update rule receives.
struct UpdateStep {
  Index update;         // counts applied updates, from 1
  float lr;             // with the group's multiplier
  float weight_decay;   // 0 for a parameter that does not decay
  float inverse_bias1;  // 1 / (1 - beta1^update), for an optimizer that has betas
  float inverse_bias2;  // 1 / sqrt(1 - beta2^update)
};

namespace detail::rules {

template <class Rule>
concept KeepsWeight = Rule::keeps_weight;
template <class Rule>
concept KeepsStates = Rule::keeps_states;

struct Moments {
  float beta1, one_minus_beta1, beta2, one_minus_beta2, epsilon;

  static Moments of(double beta1, double beta2, float epsilon) {
    return {static_cast<float>(beta1), static_cast<float>(1.0 - beta1), static_cast<float>(beta2),
            static_cast<float>(1.0 - beta2), epsilon};
  }

  template <class F>
  ZEROPAR_MATH void advance(const F& gradient, F* state) const {
    state[0] = (state[0] * beta1) + (gradient * one_minus_beta1);
    state[1] = (state[1] * beta2) + (gradient * gradient * one_minus_beta2);
  }

  /// factor * m / (sqrt(v) * inverse_bias2 + epsilon)
  template <class F>
  ZEROPAR_MATH F direction(const F* state, float factor, float inverse_bias2) const {
    using math::square_root;
    return state[0] * factor / ((square_root(state[1]) * inverse_bias2) + epsilon);
  }
};

struct Adam {
  static constexpr int states = 2;

  Moments moments;
  bool decoupled;

  struct Prepared {
    Moments moments;
    float penalty, retention, step_size, inverse_bias2;
  };

  ZEROPAR_HOST_DEVICE Prepared prepare(const UpdateStep& s) const {
    return {moments, decoupled ? 0.0F : s.weight_decay,
            decoupled ? 1.0F - (s.lr * s.weight_decay) : 1.0F, s.lr * s.inverse_bias1,
            s.inverse_bias2};
  }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, const F& gradient, F& weight, F* state) {
    p.moments.advance(gradient + (weight * p.penalty), state);
    weight = (weight * p.retention) - p.moments.direction(state, p.step_size, p.inverse_bias2);
  }
};

template <int States>
struct Sgd {
  static constexpr int states = States;

  float momentum, dampening;
  bool nesterov;

  struct Prepared {
    float lr, weight_decay, momentum, intake, of_gradient, of_buffer;
  };

  ZEROPAR_HOST_DEVICE Prepared prepare(const UpdateStep& s) const {
    return {s.lr,
            s.weight_decay,
            momentum,
            s.update == 1 ? 1.0F : 1.0F - dampening,
            nesterov ? 1.0F : 0.0F,
            nesterov ? momentum : 1.0F};
  }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, const F& gradient, F& weight,
                                 [[maybe_unused]] F* state) {
    F direction = gradient + (weight * p.weight_decay);
    if constexpr (States > 0) {
      state[0] = (state[0] * p.momentum) + (direction * p.intake);
      direction = (direction * p.of_gradient) + (state[0] * p.of_buffer);
    }
    weight = weight - (direction * p.lr);
  }
};

/// LAMB takes two passes. The first advances the moments and leaves its direction in a third array,
/// to be measured. The second has the two squared norms, and no gradient.
template <bool Measures>
struct Lamb {
  static constexpr int states = Measures ? 3 : 2;
  static constexpr bool keeps_weight = Measures, keeps_states = !Measures;

  Moments moments;
  bool corrects_moments;  // or else the rate
  float min_ratio, max_ratio;
  const float* squared_norms;  // of the whole tensor's weights, and of its direction

  struct Prepared {
    Moments moments;
    float inverse_bias1, inverse_bias2, weight_decay, step_size;
  };

  ZEROPAR_HOST_DEVICE Prepared prepare(const UpdateStep& s) const {
    float step_size = corrects_moments ? s.lr : s.lr * s.inverse_bias1 / s.inverse_bias2;
    if (!Measures && squared_norms[0] != 0.0F && squared_norms[1] != 0.0F) {
      step_size *= fminf(fmaxf(sqrtf(squared_norms[0] / squared_norms[1]), min_ratio), max_ratio);
    }
    return {moments, corrects_moments ? s.inverse_bias1 : 1.0F,
            corrects_moments ? s.inverse_bias2 : 1.0F, s.weight_decay, step_size};
  }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, [[maybe_unused]] const F& gradient, F& weight,
                                 F* state) {
    if constexpr (Measures) p.moments.advance(gradient, state);
    const F direction =
        p.moments.direction(state, p.inverse_bias1, p.inverse_bias2) + (weight * p.weight_decay);
    if constexpr (Measures) {
      state[2] = direction;
    } else {
      weight = weight - (direction * p.step_size);
    }
  }
};

/// Muon's first pass. It advances the momentum, and leaves the direction in a second array.
struct MuonMomentum {
  static constexpr int states = 2;
  static constexpr bool keeps_weight = true;

  float momentum;
  float share;  // of the momentum in the direction

  using Prepared = MuonMomentum;
  ZEROPAR_HOST_DEVICE Prepared prepare(const UpdateStep& /*step*/) const { return *this; }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, const F& gradient, F& /*weight*/, F* state) {
    state[0] = (state[0] * p.momentum) + (gradient * (1.0F - p.momentum));
    state[1] = (state[0] * p.share) + (gradient * (1.0F - p.share));
  }
};

/// Decays the weights, and steps against the direction that its one array holds.
struct Descend {
  static constexpr int states = 1;
  static constexpr bool keeps_states = true;

  struct Prepared {
    float retention, lr;
  };

  ZEROPAR_HOST_DEVICE static Prepared prepare(const UpdateStep& s) {
    return {1.0F - (s.lr * s.weight_decay), s.lr};
  }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, const F& /*gradient*/, F& weight, F* state) {
    weight = (weight * p.retention) - (state[0] * p.lr);
  }
};

/// A user's rule for one element, run on each lane of a vector.
template <class Rule>
struct Lanewise {
  static constexpr int states = Rule::states;

  Rule rule;

  struct Prepared {
    Rule rule;
    UpdateStep step;
  };

  ZEROPAR_HOST_DEVICE Prepared prepare(const UpdateStep& step) const { return {rule, step}; }

  template <class F>
  ZEROPAR_MATH static void apply(const Prepared& p, const F& gradient, F& weight, F* state) {
    for (int lane = 0; lane < F::lanes; ++lane) {
      float own_weight = weight.lane(lane);
      float own_state[states + 1];
      for (int s = 0; s < states; ++s) own_state[s] = state[s].lane(lane);
      p.rule(p.step, gradient.lane(lane), own_weight, &own_state[0]);
      weight.set_lane(lane, own_weight);
      for (int s = 0; s < states; ++s) state[s].set_lane(lane, own_state[s]);
    }
  }
};

}  // namespace detail::rules
}  // namespace zeropar
