#pragma once

#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/layer_norm.hpp"

namespace zeropar {

/// Normalises each row of x[..., size] to a mean of zero and a variance of one, then applies a
/// learned gain and bias. See `layer_norm` for placements and errors.
class LayerNorm {
 public:
  LayerNorm(const Scope& scope, Index size, float epsilon = 1e-5F)
      : weight_(scope.parameter("weight", {size}, Init::constant(1.0F))),
        bias_(scope.parameter("bias", {size}, Init::constant(0.0F))),
        epsilon_(epsilon) {}

  Parameter weight() const { return weight_; }
  Parameter bias() const { return bias_; }

  auto operator()(const auto& x) const { return layer_norm(x, weight_, bias_, epsilon_); }

 private:
  Parameter weight_, bias_;
  float epsilon_;
};

}  // namespace zeropar
