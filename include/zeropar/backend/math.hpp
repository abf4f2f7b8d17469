#pragma once

// Element-wise mathematics, written once. `F` is `float` on a GPU and a vector of floats on a CPU;
// a vector type supplies the three primitives below by argument-dependent lookup.

#include <cmath>
#include <cstdint>

#include "zeropar/core/attributes.hpp"

#define ZEROPAR_SHARED_MATH ZEROPAR_HOST_DEVICE ZEROPAR_INLINE inline

namespace zeropar {
namespace detail {

enum class Activation : std::uint8_t { relu, silu, gelu, sigmoid, tanh };

}  // namespace detail

namespace detail::math {

ZEROPAR_SHARED_MATH float exponential(float x) { return expf(x); }
ZEROPAR_SHARED_MATH float square_root(float x) { return sqrtf(x); }

/// Zero where `test <= 0`, and `value` elsewhere, so that a NaN passes.
ZEROPAR_SHARED_MATH float unless_nonpositive(float test, float value) {
  return test <= 0.0F ? 0.0F : value;
}

template <class F>
ZEROPAR_SHARED_MATH F sigmoid(const F& x) {
  return 1.0F / (1.0F + exponential(-x));
}

/// x^order for a vector of magnitudes. Small whole orders are multiplied out, which is far faster.
template <class F>
ZEROPAR_SHARED_MATH F power(const F& x, float order) {
  F result = x;
  if (const int whole = order <= 8.0F ? static_cast<int>(order) : 0;
      static_cast<float>(whole) == order) {
    for (int factors = 1; factors < whole; ++factors) result = result * x;
  } else {
    for (int i = 0; i < F::lanes; ++i) result.set_lane(i, powf(x.lane(i), order));
  }
  return result;
}

template <class F>
struct ValueAndSlope {
  F value;
  F slope;
};

template <Activation Kind, class F>
ZEROPAR_SHARED_MATH ValueAndSlope<F> activate(const F& x) {
  if constexpr (Kind == Activation::relu) {
    return {unless_nonpositive(x, x), unless_nonpositive(x, F(1.0F))};
  } else if constexpr (Kind == Activation::silu) {
    const F gate = sigmoid(x);
    return {x * gate, gate * (1.0F + (x * (1.0F - gate)))};
  } else if constexpr (Kind == Activation::sigmoid) {
    const F gate = sigmoid(x);
    return {gate, gate * (1.0F - gate)};
  } else if constexpr (Kind == Activation::tanh) {
    const F gate = sigmoid(2.0F * x);
    return {(2.0F * gate) - 1.0F, 4.0F * gate * (1.0F - gate)};
  } else {
    // The tanh form, with (1 + tanh u) / 2 = sigmoid(2u).
    constexpr float linear = 1.5957691216F;  // 2 sqrt(2 / pi)
    constexpr float cubic = linear * 0.044715F;
    const F gate = sigmoid(x * (linear + (cubic * x * x)));
    const F inner_slope = linear + (3.0F * cubic * x * x);
    return {x * gate, gate * (1.0F + (x * (1.0F - gate) * inner_slope))};
  }
}

/// How the softmax over two sets of keys weighs the results of each.
struct SoftmaxShares {
  float first, second;
  float log_sum_exp;
};

/// From the log-sum-exp of each set, which is -inf for an empty one.
ZEROPAR_SHARED_MATH SoftmaxShares merge_softmax(float first, float second) {
  if (first == -INFINITY && second == -INFINITY) return {0.0F, 0.0F, -INFINITY};
  const float ratio = expf(-fabsf(first - second));
  const float larger = 1.0F / (1.0F + ratio);
  const float total = fmaxf(first, second) + log1pf(ratio);
  return first >= second ? SoftmaxShares{larger, ratio * larger, total}
                         : SoftmaxShares{ratio * larger, larger, total};
}

}  // namespace detail::math
}  // namespace zeropar
