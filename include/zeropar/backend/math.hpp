#pragma once

// These element-wise functions are written once for all back ends. `F` is a back end's vector of
// floats, which supplies arithmetic, comparisons and the functions that docs/operations.md lists.

#include <cmath>

#include "zeropar/core/attributes.hpp"

#define ZEROPAR_MATH ZEROPAR_HOST_DEVICE ZEROPAR_INLINE inline

namespace zeropar {

/// The derivatives of a function with respect to each of its two or three arguments.
template <class First, class Second, class Third = float>
struct Slopes {
  First first;
  Second second;
  Third third{};
};

template <class... Each>
Slopes(Each...) -> Slopes<Each...>;

namespace detail::math {

ZEROPAR_MATH float exponential(float x) { return expf(x); }
ZEROPAR_MATH float square_root(float x) { return sqrtf(x); }

template <class F>
ZEROPAR_MATH F sigmoid(const F& x) {
  return 1.0F / (1.0F + exponential(-x));
}

/// The series serves near zero, where the other form would lose the result's leading digits.
template <class F>
ZEROPAR_MATH F tanh(const F& x) {
  const F s = x * x;
  const F series = (((((0.0218694885F * s) - 0.0539682540F) * s) + 0.1333333333F) * s) - (1 / 3.0F);
  return where(s < 0.09F, x + (x * s * series), (2.0F * sigmoid(2.0F * x)) - 1.0F);
}

/// x^order for a vector of magnitudes. Small whole orders are multiplied out, which is far faster.
template <class F>
ZEROPAR_MATH F power(const F& x, float order) {
  F result = x;
  if (const int whole = order <= 8.0F ? static_cast<int>(order) : 0;
      static_cast<float>(whole) == order) {
    for (int factors = 1; factors < whole; ++factors) result = result * x;
  } else {
    for (int i = 0; i < F::lanes; ++i) result.set_lane(i, powf(x.lane(i), order));
  }
  return result;
}

/// log(1 + exp(x)). The quotient restores what adding 1 has rounded away.
template <class F>
ZEROPAR_MATH F softplus(const F& x) {
  const F small = exponential(-magnitude(x));
  const F sum = 1.0F + small;
  return maximum(0.0F, x) + where(sum > 1.0F, logarithm(sum) * small / (sum - 1.0F), small);
}

/// How the softmax over two sets of keys weighs the results of each.
struct SoftmaxShares {
  float first, second;
  float log_sum_exp;
};

/// From the log-sum-exp of each set, which is -inf for an empty one.
ZEROPAR_MATH SoftmaxShares merge_softmax(float first, float second) {
  if (first == -INFINITY && second == -INFINITY) return {0.0F, 0.0F, -INFINITY};
  const float ratio = expf(-fabsf(first - second));
  const float larger = 1.0F / (1.0F + ratio);
  const float total = fmaxf(first, second) + log1pf(ratio);
  return first >= second ? SoftmaxShares{larger, ratio * larger, total}
                         : SoftmaxShares{ratio * larger, larger, total};
}

}  // namespace detail::math
}  // namespace zeropar
