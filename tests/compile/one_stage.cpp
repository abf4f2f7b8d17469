// A user's program with one fixed policy, whose code must have no other stage.

#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

struct Mlp {
  zp::Parallel<zp::ColWise, zp::Linear> gate, up;
  zp::Parallel<zp::RowWise, zp::Linear> down;

  // NOLINTNEXTLINE(performance-unnecessary-value-param): users may take the scope by value
  Mlp(zp::Scope s, int hidden, int inner)
      : gate(s / "gate_proj", hidden, inner),
        up(s / "up_proj", hidden, inner),
        down(s / "down_proj", inner, hidden) {}

  auto operator()(const auto& x) const { return down(zp::swiglu(gate(x), up(x))); }
};

using Policy = zp::Policy<zp::Zero<1>, zp::Bf16, zp::Accumulate<4>>;

auto batches(auto& /*rank*/) {
  return std::vector(1,
                     zp::Batch{zp::HostTensor<float>({4, 512}), zp::HostTensor<float>({4, 512})});
}

int main() {
  zp::launch<zp::Cpu>({.dp = 4, .tp = 2}, [](auto& rank) {
    auto engine = zp::parallelize<Policy, Mlp>(rank, zp::AdamW{.lr = 3e-4F}, 512, 2048);
    for (auto& batch : batches(rank))
      engine.step(batch, [](auto& mlp, auto& micro) { return zp::mse(mlp(micro.x), micro.y); });
  });
}
