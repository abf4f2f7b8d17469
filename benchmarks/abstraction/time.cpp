// The engine's step against the same calls by hand. They take turns, and each pair gives a ratio.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "mlp.hpp"

namespace {

double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double quantile(std::vector<double> values, std::size_t quarters) {
  std::sort(values.begin(), values.end());
  return values[values.size() * quarters / 4];
}

void compare(const zp::Mesh& mesh, Index hidden, Index inner, Index rows, int pairs) {
  zp::launch<zp::Cpu>(mesh, {.threads = 1}, [&](zp::Rank<zp::Cpu>& rank) {
    auto engine = zp::parallelize<Policy, Mlp>(rank, zp::AdamW{.lr = learning_rate}, as_on_a_gpu,
                                               hidden, inner);
    ByHand<zp::Cpu> by_hand(engine, rows);
    const Samples batch = samples_of(rank.index(zp::Axis::dp), rows, hidden);
    std::vector<double> times;
    std::vector<double> ratios;
    for (int pair = -3; pair < pairs; ++pair) {
      std::array<double, 2> taken{};  // by the engine, and by hand
      for (const bool of_engine : {pair % 2 == 0, pair % 2 != 0}) {
        taken[of_engine ? 0 : 1] = seconds_of([&] {
          of_engine ? void(engine.step(batch, squared_error)) : void(by_hand.step(batch));
        });
      }
      if (pair < 0) continue;
      times.push_back(taken[1]);
      ratios.push_back(taken[0] / taken[1]);
    }
    if (rank.index() != 0) return;
    std::printf("| %s | %ld, %ld | %ld | %.2f ms | %.3f | %.3f to %.3f |\n",
                to_string(mesh).c_str(), hidden, inner, rows, 1e3 * quantile(times, 2),
                quantile(ratios, 2), quantile(ratios, 1), quantile(ratios, 3));
  });
}

}  // namespace

int main() {
  std::puts(
      "| Mesh | Sizes | Rows per rank | By hand | Engine / by hand | Quartiles "
      "|\n|---|---|--:|--:|--:|---|");
  compare({.dp = 2}, 512, 2048, 512, 100);
  compare({.dp = 2, .tp = 2}, 512, 2048, 512, 100);
  compare({.dp = 2}, 32, 128, 16, 2000);
}
