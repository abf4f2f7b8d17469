#pragma once

#include "zeropar/tensor/recompute.hpp"

namespace zeropar {

/// Wraps `Layer` so that the backward pass always recomputes it, whatever the policy says. The
/// forward pass saves only the layer's arguments.
template <class Layer>
class Recomputed : public Layer {
 public:
  using Layer::Layer;

  template <class... X>
  auto operator()(const X&... x) const {
    const Layer* layer = this;
    return recompute([layer](const X&... same) { return (*layer)(same...); }, x...);
  }
};

}  // namespace zeropar
