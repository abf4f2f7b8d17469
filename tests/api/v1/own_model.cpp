// A model, an operation and an optimizer of the user's own, under a plan. It learns.

#include <cmath>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

template <zp::Real T>
struct Doubling : zp::PerItem {
  T* y;
  const T* x;
  zp::Index count;

  zp::Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(zp::Index i) const {
    y[i] = zp::from_float<T>(2 * zp::to_float(x[i]));
  }
};

template <zp::Backend B, zp::Real T, zp::PlacementTag P>
zp::Tensor<B, T, P> doubled(const zp::Tensor<B, T, P>& x) {
  zp::Context<B>& context = x.context();
  zp::Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  const zp::Index count = x.size();
  context.run(Doubling<T>{{}, y.data(), x.data(), count});
  context.on_backward(y.node(), [&context, input = x.node(), count](const zp::Buffer& dy) {
    const zp::Buffer dx = context.template allocate<T>(count);
    context.run(Doubling<T>{{}, dx.data<T>(), dy.data<T>(), count});
    context.template add_gradient<T>(*input, dx, count);
  });
  return y;
}

struct SignDescent {
  static constexpr int states = 1;
  ZEROPAR_HOST_DEVICE void operator()(const zp::UpdateStep& step, float gradient, float& weight,
                                      float* state) const {
    state[0] = (0.5F * state[0]) + gradient;
    weight -= step.lr * copysignf(1.0F, state[0]);
  }
};

using Plan =
    zp::Plan<zp::Rule<"qkv", zp::ColWise>, zp::Rule<"out", zp::RowWise>,
             zp::Rule<"*norm", zp::KeepFp32>, zp::Rule<"absent", zp::Replicate, zp::Optional>>;

struct Block {
  zp::Planned<Plan, "norm", zp::RmsNorm> norm;
  zp::Planned<Plan, "qkv", zp::FusedLinear<3>> qkv;
  zp::Planned<Plan, "out", zp::Linear> out;
  zp::Parameter gain;

  explicit Block(const zp::Scope& s)
      : norm(s / "norm", 8),
        qkv(s / "qkv", 8, 8),
        out(s / "out", 8, 8),
        gain(s.parameter("gain", {}, zp::Init::constant(1.0F))) {}

  auto operator()(const auto& x, const zp::Documents& packed) const {
    const auto [q, k, v] = qkv(norm(x));
    const zp::RotaryOptions turn{.head_size = 4};
    const auto mixed = zp::attention(zp::rotary(q, turn, packed), zp::rotary(k, turn, packed), v,
                                     {.head_size = 4}, packed);
    return x +
           zp::scale(
               zp::dropout(out(doubled((zp::sigmoid(v) * zp::tanh(mixed)) - (mixed / 4.0F))), 0.1F),
               gain);
  }
};

struct Model {
  zp::Parallel<zp::RowWise, zp::Embedding> embed;
  zp::Blocks<Block> blocks;
  zp::Recomputed<zp::LayerNorm> norm;
  zp::Parallel<zp::ColWise, zp::Linear> head;

  explicit Model(const zp::Scope& s)
      : embed(s / "embed", 9, 8),
        blocks(s / "blocks", 2),
        norm(s / "norm", 8),
        head(s / "head", 8, 9, {.tied_to = embed.weight()}) {}

  auto operator()(const auto& tokens) const {
    return norm(blocks(embed(tokens), zp::documents(tokens, 8)));
  }
};

template <class Tokens, class Labels>
struct Lesson {
  Tokens tokens;
  Labels labels;
};

int main() {
  using Ids = zp::HostTensor<zp::Token>;
  Lesson<Ids, Ids> all{Ids({4, 4}), Ids({4, 4})};
  for (int i = 0; i < all.tokens.size(); ++i) all.labels[i] = (all.tokens[i] = i % 8) + 1;
  const auto loss = [](auto& model, auto& micro) {
    const auto state = model(micro.tokens);
    return (zp::head_loss(model.head, state, micro.labels) +
            (0.01F * zp::mean_loss(zp::relu(state))))
        .with("pooled", zp::mean_loss(zp::sum(zp::concatenate(state, state), zp::seq)))
        .with("state", zp::sum_loss(zp::sum(state), 1.0F));
  };
  bool learned = false;
  zp::launch<zp::Cpu>({.dp = 2, .tp = 2, .pp = 2}, {.threads = 1}, [&](zp::Rank<zp::Cpu>& rank) {
    using Policy = zp::Policy<zp::Zero<3>, zp::Accumulate<2>, zp::ZeroBubble, zp::Recompute<>>;
    auto engine = zp::parallelize_optimizer(zp::parallelize_model<Policy, Model>(rank),
                                            zp::CustomOptimizer<SignDescent>{});
    engine.set_lr(0.03F);
    const auto mine = zp::own_rows(rank, all);
    const zp::Averages before = engine.evaluate(mine, loss);
    for (int step = 0; step < 20; ++step) engine.step(mine, loss);
    const zp::StepReport report = engine.step(mine, loss);
    engine.assign("blocks.0.gain", engine.weights("blocks.0.gain"));
    const bool shaped =
        engine.gradient("embed.weight").shape() == zp::Shape{9, 8} &&
        engine.predict(mine, [](auto& model, auto& b) { return model(b.tokens); }).shape().dims() ==
            3 &&
        engine.parameter("embed.weight").placement(zp::Axis::tp) == zp::Shard<0>::placement;
    if (rank.index() > 0) return;
    learned = shaped && report.loss() < 0.5F * before.loss() && report.grad_norm() > 0 &&
              !report.skipped() && before.statistics().contains("state") &&
              rank.memory().peak()[zp::Use::activations] > 0;
  });
  return learned ? 0 : 1;
}
