// A layer and an optimizer on the caller's memory, the loop by hand, and a dry run.

#include <zeropar/planner.hpp>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

/// One step of SGD on y = w x, with x = 2 and dy = 1.
float step_on_own_memory(zp::Rank<zp::Cpu>& rank) {
  float weight = 3.0F;
  float gradient = 0.0F;
  auto layer = zp::standalone<zp::Linear>(rank, 1, 1);
  layer.bind("weight", &weight, &gradient);
  auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<1>>>(
      rank, zp::Sgd{.lr = 0.5F},
      {{.name = "w", .weights = &weight, .shape = {1, 1}, .gradient = &gradient}});

  const std::vector<float> x{2.0F};
  const std::vector<float> dy{optimizer.loss_scale()};
  std::vector<float> y(1);
  zp::SavedPass saved = layer.forward({1, 1}, x, y);
  optimizer.begin_backward(1.0F, y[0]);
  layer.backward(std::move(saved), dy);
  optimizer.ready("w");
  optimizer.end_backward();
  optimizer.step();
  return optimizer.weights("w")[0];
}

template <zp::Backend B>
void step_by_hand(zp::Rank<B>& rank) {
  auto engine = zp::parallelize<zp::Policy<>, zp::Linear>(rank, zp::AdamW{}, 4, 4);
  const zp::Batch batch{zp::HostTensor<float>({2, 4}), zp::HostTensor<float>({2, 4})};
  const auto loss = [](auto& line, auto& micro) { return zp::mse(line(micro.x), micro.y); };
  if constexpr (std::is_same_v<B, zp::Meta>) {
    engine.step(batch, loss);
  } else {
    engine.forward(batch, loss);
    engine.backward();
    engine.step();
  }
}

int main() {
  float weight = 0.0F;
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    const float own = step_on_own_memory(rank);
    if (rank.index(zp::Axis::dp) == 0) weight = own;
    step_by_hand(rank);
  });
  const zp::DryRun run = zp::dry_run({.dp = 2}, [](auto& rank) { step_by_hand(rank); });
  return weight == 2.0F && run.fullest().peak[zp::Use::parameters] > 0 &&
                 zp::estimate(run, zp::h100_cluster()).seconds > 0
             ? 0
             : 1;
}
