#pragma once

#include "../../examples/capabilities/own_operations.hpp"
#include "support/runs.hpp"

namespace test {

/// The example's model, with a softmax and a maximum over a dimension that tp splits.
template <class B>
Run own_operations_on(const Layout& layout) {
  const auto loss = [](const outside::Mixer& model, const auto& micro) {
    const auto wide = model.up(micro.x);
    return zp::mse(model(micro.x), micro.y) + zp::mean_loss(zp::max(zp::softmax(wide, -1), -1));
  };
  return run_on<outside::Mixer, zp::Fp32, B>(layout, {}, [&](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({3, 4, 8}, {3, 4, 8}, 2), loss);
  });
}

Run own_operations_on_cpu();

}  // namespace test
