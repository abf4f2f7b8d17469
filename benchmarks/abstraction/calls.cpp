// Fails unless the engine's step and the one by hand make the same calls, and get the same bits.

#include <algorithm>
#include <cstdio>

#include "mlp.hpp"
#include "traced.hpp"

int main() {
  for (const zp::Mesh mesh : {zp::Mesh{.dp = 2}, zp::Mesh{.dp = 4, .tp = 2}}) {
    zp::launch<Traced>(mesh, [&](zp::Rank<Traced>& rank) {
      auto engine =
          zp::parallelize<Policy, Mlp>(rank, zp::AdamW{.lr = learning_rate}, as_on_a_gpu, 32, 128);
      ByHand<Traced> by_hand(engine, 12);
      const Samples batch = samples_of(rank.index(zp::Axis::dp), 12, 32);
      for (int step = 0; step < 4; ++step) {
        std::optional<zp::StepReport> report;
        kernels::StepState state{};
        const auto ours = Traced::of(rank, [&] { report = engine.step(batch, squared_error); });
        const auto theirs = Traced::of(rank, [&] { state = by_hand.step(batch); });
        zp::detail::require(
            report->loss() == state.loss && report->grad_norm() == state.gradient_norm, "step ",
            step, " has the loss ", report->loss(), ", but by hand ", state.loss);
        if (step < 2) continue;  // the engine learns what to prefetch from the step before
        const auto [a, b] = std::ranges::mismatch(ours, theirs);
        zp::detail::require(ours == theirs, "call ", a - ours.begin(), " is ",
                            a != ours.end() ? *a : "absent", ", but by hand ",
                            b != theirs.end() ? *b : "absent");
        if (rank.index() == 0 && step == 3)
          std::printf("%s: the same %zu calls\n", to_string(mesh).c_str(), ours.size());
      }
    });
  }
}
