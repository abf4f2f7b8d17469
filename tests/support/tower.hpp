#pragma once

#include "support/cpu.hpp"

namespace test {

struct Floor {
  zp::Parallel<zp::ColWise, zp::Linear, zp::GatherOutput> linear;

  Floor(const zp::Scope& s, Index size, bool bias)
      : linear(s / "linear", size, size, {.bias = bias}) {}
  auto operator()(const auto& x) const { return x + zp::silu(linear(x)); }
};

/// Equal square layers and nothing else, so that memory and traffic follow simple formulas.
struct Tower {
  zp::Blocks<Floor> layers;

  Tower(const zp::Scope& s, Index count, Index size, bool bias = false)
      : layers(s / "layers", count, size, bias) {}
  auto operator()(const auto& x) const { return layers(x); }
};

/// The bytes of an engine's own few buffers, and of the digests that four ranks compare.
inline constexpr Index step_scalars = sizeof(zp::detail::kernels::StepState) +
                                      sizeof(zp::detail::kernels::StepTotals) +
                                      sizeof(zp::detail::kernels::RateTable) + 64;

inline Run run_tower(const Layout& layout, const std::vector<Regression>& batches, Index count) {
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, batches, regression_loss);
  };
  return run_on<Tower>(layout, {.lr = 0.01F}, body, count, batches[0].x.shape()[zp::feature], true);
}

}  // namespace test
