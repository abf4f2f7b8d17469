#include <cmath>
#include <cstdio>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

struct Mlp {
  zp::Parallel<zp::ColWise, zp::Linear> gate, up;
  zp::Parallel<zp::RowWise, zp::Linear> down;

  Mlp(const zp::Scope& s, int hidden, int inner)
      : gate(s / "gate", hidden, inner),
        up(s / "up", hidden, inner),
        down(s / "down", inner, hidden) {}

  auto operator()(const auto& x) const { return down(zp::swiglu(gate(x), up(x))); }
};

using Policy = zp::Policy<zp::Zero<3>, zp::Bf16, zp::Accumulate<4>>;

int main() {
  zp::launch<zp::Cpu>({.dp = 2, .tp = 2}, [](auto& rank) {
    auto engine = zp::parallelize<Policy, Mlp>(rank, zp::AdamW{.lr = 3e-3F}, 32, 128);

    zp::Batch batch{zp::HostTensor<float>({16, 32}), zp::HostTensor<float>({16, 32})};
    for (int i = 0; i < batch.x.size(); ++i) {  // each data-parallel rank has its own samples
      batch.x[i] = std::sin(static_cast<float>((i * i) + rank.index(zp::Axis::dp)));
      batch.y[i] = std::abs(batch.x[i]);
    }
    for (int step = 0; step <= 200; ++step) {
      const auto report =
          engine.step(batch, [](auto& mlp, auto& micro) { return zp::mse(mlp(micro.x), micro.y); });
      if (rank.index() == 0 && step % 50 == 0) std::printf("loss %.5f\n", report.loss());
    }
  });
}
