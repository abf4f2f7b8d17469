#pragma once

// A model that is no transformer: gated blocks with a skip, and a score for each position.

#include "support/runs.hpp"

namespace test {

struct GatedBlock {
  zp::Parallel<zp::ColWise, zp::Linear> gate, candidate;
  zp::Parallel<zp::RowWise, zp::Linear> out;

  explicit GatedBlock(const zp::Scope& s)
      : gate(s / "gate", 10, 7), candidate(s / "candidate", 10, 7), out(s / "out", 7, 5) {}

  auto operator()(const auto& state, const auto& input) const {
    const auto both = zp::concatenate(state, input);
    const auto opened = zp::sigmoid(gate(both));
    return state - (out(opened * zp::tanh(candidate(both))) / 2.0F);
  }
};

struct Scorer {
  zp::Linear stem;
  zp::Blocks<GatedBlock> blocks;

  explicit Scorer(const zp::Scope& s) : stem(s / "stem", 3, 5), blocks(s / "blocks", 2) {}

  /// [rows, seq, 3] to [rows, seq]
  auto operator()(const auto& x) const {
    const auto input = stem(x);
    return zp::sum(blocks(input, input) * input, zp::feature);
  }
};

template <class B, class Precision = zp::Fp32>
Run scorer_on(const Layout& layout) {
  std::vector<Regression> batches = regression_batches({6, 4, 3}, {6, 4}, 2);
  for (Regression& batch : batches) {
    for (float& target : batch.y) target = target > 0 ? 1.0F : 0.0F;
  }
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, batches, [](auto& model, auto& micro) {
      return zp::binary_cross_entropy(model(micro.x), micro.y);
    });
  };
  return run_on<Scorer, Precision, B>(layout, {}, body);
}

}  // namespace test
