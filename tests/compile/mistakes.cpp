// Each MISTAKE must fail with one error, whose text is in the comment above it. Without one, the
// file compiles.

#include "zeropar/training.hpp"

// The precompiled header must come first.
#include "zeropar/backend/meta/meta.hpp"

namespace zp = zeropar;
using zp::ColWise;
using zp::Linear;
using zp::Parallel;
using zp::RowWise;

template <class P>
using Tensor = zp::Tensor<zp::Cpu, float, P>;

struct Widening {
  Parallel<ColWise, Linear> layer;
  auto operator()(const auto& x) const { return layer(x); }
};

struct Mutating {
  zp::Embedding layer;
  explicit Mutating(const zp::Scope& s) : layer(s, 2, 2) {}
  auto operator()(const auto& x) { return layer(x); }
};

struct Given {
  Tensor<zp::Replicate> whole;
  Tensor<zp::Shard<zp::feature>> split;
  Tensor<zp::Shard<zp::seq>> positions;
  Tensor<zp::Partial> partial;
  zp::Ids<zp::Cpu, float> labels;
  Linear plain;
  Parallel<ColWise, Linear> columns;
  Parallel<RowWise, Linear> rows;
  zp::RmsNorm norm;
  zp::Blocks<Widening> blocks;
  zp::Engine<zp::Policy<>, zp::Cpu, Linear> engine;
  zp::TokenBatch batch;
  zp::Blocks<Mutating> mutating;
  Parallel<RowWise, zp::Conv1d> convolution;
  zp::Meta::Stream* planned;
};

void compose([[maybe_unused]] Given& g) {
#if MISTAKE == 1
  // a RowWise Linear needs an input that is split on features, but got a whole one; put a ColWise
  // layer before it, or add SplitInput
  g.rows(g.whole);
#elif MISTAKE == 2
  // an activation got a Partial input, and a function of a part of a sum is not a part of the
  // result; redistribute<Replicate> it first
  zp::gelu(g.partial);
#elif MISTAKE == 3
  // this Policy has two precisions; keep one of Fp32, Bf16, Fp16, Fp8 and Autocast
  zp::Policy<zp::Bf16, zp::Zero<1>, zp::Fp32>{};
#elif MISTAKE == 4
  // a ColWise Linear needs whole features, but its input is split on them; make this layer RowWise,
  // or add GatherOutput to the layer before it
  g.columns(g.split);
#elif MISTAKE == 5
  // a replicated Linear got an input that is split on features; make the layer RowWise, or add
  // GatherOutput to the layer before it
  g.plain(g.split);
#elif MISTAKE == 6
  // a Linear got a Partial input, which is only a part of a sum; redistribute<Replicate> it first
  g.plain(g.partial);
#elif MISTAKE == 7
  // the two sides of a sum have different placements; redistribute one of them
  g.whole + g.split;
#elif MISTAKE == 8
  // a norm needs whole rows, but its input is Partial or split on features;
  // redistribute<Replicate> it first
  g.norm(g.split);
#elif MISTAKE == 9
  // the two inputs of swiglu have different placements; give their layers the same style
  zp::swiglu(g.split, g.whole);
#elif MISTAKE == 10
  // q, k and v have different placements; give their three projections the same style
  zp::attention(g.split, g.whole, g.split, {});
#elif MISTAKE == 11
  // this loss needs a Replicate input; redistribute<Replicate> it first
  zp::mse(g.split, g.split);
#elif MISTAKE == 12
  // cross_entropy needs logits that are Replicate or split on the vocabulary
  zp::cross_entropy(g.partial, g.labels);
#elif MISTAKE == 13
  // a block must return the placement that it takes; end it with a RowWise layer
  g.blocks(g.whole);
#elif MISTAKE == 14
  // there is no such ZeRO stage; use Zero<0> to Zero<3>, or Zero<dynamic>
  zp::Policy<zp::Zero<4>>{};
#elif MISTAKE == 15
  // the options of a ColWise layer are GatherOutput
  static_assert(sizeof(Parallel<ColWise, Linear, zp::SplitInput>) > 0);
#elif MISTAKE == 16
  // Parallel takes ColWise or RowWise, then Linear or Embedding, then options
  static_assert(sizeof(Parallel<Linear, ColWise>) > 0);
#elif MISTAKE == 17
  // a loss function must return a Loss; end it with mse, cross_entropy, mean_loss or sum_loss
  g.engine.step(g.batch, [&](auto&, auto&) { return g.whole; });
#elif MISTAKE == 18
  // this is not a batch; use zeropar::Batch{x, y}
  g.engine.step(std::vector<float>(), [](auto&, auto& micro) { return zp::mean_loss(micro.x); });
#elif MISTAKE == 19
  // the two sides of a product need one placement, which is not Partial; redistribute them first
  g.partial* g.partial;
#elif MISTAKE == 20
  // cross_entropy got float labels; make that field a HostTensor<Token>
  g.engine.step(zp::Batch{zp::HostTensor<float>(), zp::HostTensor<float>()},
                [](auto&, auto& micro) { return zp::cross_entropy(micro.x, micro.y); });
#elif MISTAKE == 21
  // a field of this batch has another element type; use HostTensor<float>, or HostTensor<Token>
  g.engine.step(zp::Batch{zp::HostTensor<double>(), zp::HostTensor<float>()},
                [](auto&, auto& micro) { return zp::mean_loss(micro.x); });
#elif MISTAKE == 22
  // the model has no constructor for these arguments; it gets a Scope
  zp::parallelize<zp::Policy<>, Linear>(g.engine.rank(), zp::AdamW{}, 8);
#elif MISTAKE == 23
  // concatenate needs two inputs of one placement that are not split on features
  zp::concatenate(g.split, g.split);
#elif MISTAKE == 24
  // an operation that is not linear got a Partial input
  zp::softmax(g.partial, zp::feature);
#elif MISTAKE == 25
  // the first template argument must be a Policy; write parallelize<Policy<...>, Model>
  zp::parallelize<Linear, zp::Policy<>>(g.engine.rank(), zp::AdamW{}, 8, 8);
#elif MISTAKE == 26
  // matmul takes two whole operands of one placement
  zp::matmul(g.split, g.whole);
#elif MISTAKE == 27
  // flatten would interleave the shards of its inner dimension
  zp::flatten<-2>(g.split);
#elif MISTAKE == 28
  // the operands of an element-wise function have different placements
  zp::where(g.whole, g.split, 0);
#elif MISTAKE == 29
  // a forward pass may run several times, so it must be const
  zp::parallelize<zp::Policy<>, Mutating>(g.engine.rank(), zp::AdamW{})
      .step(g.batch, [](auto& model, auto& micro) { return zp::mean_loss(model(micro.x)); });
#elif MISTAKE == 30
  // a forward pass may run several times, so it must be const
  g.mutating(g.whole);
#elif MISTAKE == 31
  // a RowWise convolution needs an input that is split on channels
  g.convolution(g.whole);
#elif MISTAKE == 32
  // the operands have different dtypes; cast one of them
  g.whole + zp::cast<zp::BFloat16>(g.whole);
#elif MISTAKE == 33
  // the two sides of a sum have different placements
  g.partial + 1;
#elif MISTAKE == 34
  // the planner cannot guess what this kernel costs
  g.planned->run(zp::PerItem{});
#else
  zp::cross_entropy(g.columns(g.norm(g.rows(zp::gelu(g.columns(g.positions))))), g.labels);
#endif
}
