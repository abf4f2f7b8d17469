#pragma once

#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/norm.hpp"

namespace zeropar {

/// Normalises each row of x[..., size] to a root mean square of one, then multiplies it by a
/// learned weight. See `rms_norm` for placements and errors.
class RmsNorm {
 public:
  static constexpr float default_epsilon = 1e-6F;

  RmsNorm(const Scope& scope, Index size, float epsilon = default_epsilon,
          NormGain gain = NormGain::weight)
      : RmsNorm(scope, size, epsilon, gain, Replicate{}) {}

  Parameter weight() const { return weight_; }

  auto operator()(const auto& x) const { return rms_norm(x, weight_, epsilon_, gain_); }

  /// Returns `{a + b, norm(a + b)}` from one kernel: a residual connection and the norm after it.
  auto operator()(const auto& a, const auto& b) const {
    return add_rms_norm(a, b, weight_, epsilon_, gain_);
  }

 protected:
  template <PlacementTag P>
  RmsNorm(const Scope& scope, Index size, float epsilon, NormGain gain, P placement)
      : weight_(scope.parameter("weight", {size},
                                Init::constant(gain == NormGain::weight ? 1.0F : 0.0F), placement)),
        epsilon_(epsilon),
        gain_(gain) {}

 private:
  Parameter weight_;
  float epsilon_;
  NormGain gain_;
};

}  // namespace zeropar
