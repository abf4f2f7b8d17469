// Checks the operations of own_operations.hpp, and trains through them on two ranks.

#include <cmath>
#include <cstdio>

#include "own_operations.hpp"

namespace zp = zeropar;

int main() {
  zp::Batch batch{zp::HostTensor<float>({16, 8}), zp::HostTensor<float>({16, 8})};
  for (int i = 0; i < batch.x.size(); ++i) {
    batch.x[i] = std::sin(static_cast<float>(i * i));
    batch.y[i] = batch.x[i] * batch.x[i] / 2;
  }
  const auto loss = [](auto& model, auto& micro) { return zp::mse(model(micro.x), micro.y); };
  zp::check_model<outside::Mixer>(batch, loss,
                                  {.layouts = {{.mesh = {.dp = 2, .tp = 4}, .zero_stage = 3}}});

  zp::launch<zp::Cpu>({.tp = 2}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<>, outside::Mixer>(rank, zp::AdamW{.lr = 0.01F});
    const float before = engine.evaluate(batch, loss).loss();
    for (int step = 0; step < 100; ++step) engine.step(batch, loss);
    const float after = engine.evaluate(batch, loss).loss();
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
