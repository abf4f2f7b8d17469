#pragma once

// The README's model, and its step written out as kernels and collectives.

#include <array>
#include <cmath>
#include <deque>

#include "zeropar/training.hpp"

namespace zp = zeropar;
namespace kernels = zp::detail::kernels;
using zp::Index;

struct Mlp {
  zp::Parallel<zp::ColWise, zp::Linear> gate, up;
  zp::Parallel<zp::RowWise, zp::Linear> down;

  Mlp(const zp::Scope& s, Index hidden, Index inner)
      : gate(s / "gate", hidden, inner),
        up(s / "up", hidden, inner),
        down(s / "down", inner, hidden) {}

  auto operator()(const auto& x) const { return down(zp::swiglu(gate(x), up(x))); }
};

inline constexpr int micro_batches = 4;
inline constexpr float learning_rate = 3e-4F;
using Policy = zp::Policy<zp::Zero<3>, zp::Bf16, zp::Accumulate<micro_batches>>;
inline const zp::EngineOptions as_on_a_gpu{.zero = {.overlap = true}};
using Samples = zp::Batch<zp::HostTensor<float>, zp::HostTensor<float>>;

inline constexpr auto squared_error = [](auto& mlp, auto& micro) {
  return zp::mse(mlp(micro.x), micro.y);
};

inline Samples samples_of(int dp_rank, Index rows, Index hidden) {
  Samples batch{zp::HostTensor<float>({rows, hidden}), zp::HostTensor<float>({rows, hidden})};
  for (Index i = 0; i < batch.x.size(); ++i) {
    batch.x[i] = std::sin(static_cast<float>(((i * i) % 1009) + dp_rank));
    batch.y[i] = std::abs(batch.x[i]);
  }
  return batch;
}

/// Every buffer is made once, and nothing is decided while it runs. It needs dp > 1.
template <zp::Backend B>
class ByHand {
  using Half = zp::BFloat16;
  using Kind = zp::Collective::Kind;

 public:
  /// It starts from the weights of `engine`.
  template <class Engine>
  ByHand(Engine& engine, Index rows)
      : rank_(engine.rank()),
        rows_(rows / micro_batches),
        hidden_(engine.parameter("gate.weight").shape[1]),
        inner_(engine.parameter("gate.weight").split.size()) {
    for (const zp::ParameterRecord& record : engine.parameters()) {
      const Layer& layer = layers_.emplace_back(
          Layer{make<Half>(owned_), make<Half>(hidden_ * inner_), make<float>(hidden_ * inner_),
                make<float>(owned_), make<float>(owned_), make<float>(owned_), make<float>(owned_),
                typename B::Event(rank_.device())});
      const zp::HostTensor<float> all = engine.weights(record.name);
      const zp::Range mine = rank_.share(zp::Axis::dp, hidden_ * inner_);
      record.shard_map().for_each_run(mine, [&](Index at, Index global, Index count) {
        stream_.upload(layer.master + at - mine.begin, all.data() + global, 4 * count);
      });
      stream_.run(kernels::Convert<float, Half>{layer.shard, layer.master, owned_});
    }
    kernels::StepState first{};
    first.next_loss_scale = 1.0F;
    const kernels::RateTable rates{0, 1, {learning_rate}};
    stream_.upload(state_, &first, sizeof first);
    stream_.upload(rates_, &rates, sizeof rates);
  }

  const kernels::StepState& step(const Samples& batch) {
    for (Index m = 0; m < micro_batches; ++m) {
      stage(batch.x, m, 2 * m);
      stage(batch.y, m, (2 * m) + 1);
    }
    stream_.run(kernels::Clear{totals_, sizeof *totals_});
    for (int m = 1; m < micro_batches; ++m) {
      stream_.run(kernels::Fill{weight_, 1, static_cast<float>(size_)});
      add(stream_, &totals_->weights[0], weight_, 1);
    }
    for (Index m = 0; m < micro_batches; ++m) {
      forward(m);
      backward(m);
    }
    update();
    stream_.download(&report_, state_, sizeof report_);
    stream_.record(reported_);
    return report_;
  }

 private:
  struct Layer {
    Half *shard, *whole;
    float *whole_gradient, *gradient, *master, *m, *v;
    typename B::Event arrived;
  };

  template <class T>
  T* make(Index count) {
    return memory_
        .emplace_back(
            zp::detail::allocate_cleared(rank_, count * zp::bytes_of<T>, zp::Use::buffers))
        .template data<T>();
  }

  static void add(typename B::Stream& stream, float* total, const float* x, Index count) {
    stream.run(kernels::Add<float>{total, total, x, count});
  }

  void sum(zp::Axis axis, void* data, Index count, zp::DType dtype = zp::DType::fp32) {
    rank_.communicate(axis, {Kind::all_reduce, data, data, count, dtype});
  }

  void beside(const zp::Collective& call) {
    stream_.record(forked_);
    side_.wait(forked_);
    rank_.communicate(rank_.groups().along(zp::Axis::dp), {&call, 1}, side_);
  }

  void join() {
    side_.record(joined_);
    stream_.wait(joined_);
  }

  void stage(const zp::HostTensor<float>& field, Index micro, Index slot) {
    stream_.upload(exact_ + (slot * size_), field.data() + (micro * size_), 4 * size_);
    stream_.run(
        kernels::Convert<float, Half>{rounded_ + (slot * size_), exact_ + (slot * size_), size_});
  }

  zp::Collective gather_of(const Layer& layer) const {
    return {Kind::all_gather, layer.whole, layer.shard, owned_, zp::DType::bf16};
  }

  void prefetch(Layer& layer) {
    beside(gather_of(layer));
    side_.record(layer.arrived);
  }

  void multiply(Half* y, const Half* x, const Layer& layer, Index out, Index in) {
    stream_.run(kernels::Gemm<Half, Half>{y, x, layer.whole, rows_, out, in, false, true});
  }

  void forward(Index micro) {
    Layer& gate = layers_[0];
    Layer& up = layers_[1];
    Layer& down = layers_[2];
    const Half* x = rounded_ + (2 * micro * size_);
    if (micro == 0) rank_.communicate(zp::Axis::dp, gather_of(gate));
    prefetch(up);
    if (micro > 0) stream_.wait(gate.arrived);
    multiply(gated_, x, gate, inner_, hidden_);
    prefetch(down);
    stream_.wait(up.arrived);
    multiply(raised_, x, up, inner_, hidden_);
    stream_.run(kernels::map_values(zp::detail::functions::SwiGlu{},
                                    kernels::MapLayout::dense(rows_ * inner_), mixed_, gated_,
                                    raised_));
    if (micro + 1 < micro_batches) prefetch(gate);
    stream_.wait(down.arrived);
    multiply(y_, mixed_, down, hidden_, inner_);
    sum(zp::Axis::tp, y_, size_, zp::DType::bf16);

    stream_.run(kernels::Fill{squares_, 1, 0.0F});
    stream_.run(kernels::Fill{weight_, 1, static_cast<float>(size_)});
    stream_.run(kernels::SquaredDistance<Half>{squares_, y_, target(micro), size_});
    if (micro == 0) {
      add(stream_, &totals_->weights[0], weight_, 1);
      sum(zp::Axis::dp, &totals_->weights[0], kernels::max_loss_terms);
    }
    add(stream_, &totals_->sums[0], squares_, 1);
  }

  const float* target(Index micro) const { return exact_ + (((2 * micro) + 1) * size_); }

  void backward(Index micro) {
    const auto multiply_transposed = [&](const Layer& layer, const Half* dy, const Half* x,
                                         Index out, Index in) {
      stream_.run(kernels::Gemm<Half, float>{layer.whole_gradient, dy, x, out, in, rows_, true});
    };
    const auto reduce = [&](const Layer& layer) {
      float* mine = layer.whole_gradient + (rank_.index(zp::Axis::dp) * owned_);
      beside(
          {Kind::reduce_scatter, micro == 0 ? layer.gradient : mine, layer.whole_gradient, owned_});
      if (micro > 0) add(side_, layer.gradient, mine, owned_);
    };
    const Half* x = rounded_ + (2 * micro * size_);
    stream_.run(kernels::SeedLoss{{}, seed_, &totals_->weights[0], 1.0F, state_});
    stream_.run(kernels::SquaredDistanceBackward<Half>{dy_, y_, target(micro), seed_, 2.0F, size_});
    stream_.run(kernels::Gemm<Half, Half>{dmixed_, dy_, layers_[2].whole, rows_, inner_, hidden_});
    multiply_transposed(layers_[2], dy_, mixed_, hidden_, inner_);
    reduce(layers_[2]);
    stream_.run(kernels::map_gradients(zp::detail::functions::SwiGlu{},
                                       kernels::MapLayout::dense(rows_ * inner_), {gated_, raised_},
                                       dmixed_, gated_, raised_));
    multiply_transposed(layers_[1], raised_, x, inner_, hidden_);
    join();
    reduce(layers_[1]);
    multiply_transposed(layers_[0], gated_, x, inner_, hidden_);
    join();
    reduce(layers_[0]);
    join();
  }

  void update() {
    float* norm = &totals_->norm_parts[0];
    for (const Layer& layer : layers_)
      stream_.run(kernels::SquaredDistance<float>{norm, layer.gradient, nullptr, owned_});
    sum(zp::Axis::tp, norm, kernels::max_clip_sets);
    sum(zp::Axis::dp, &totals_->statistics[0],
        (zp::bytes_of<kernels::StepTotals> / 4) - kernels::max_loss_terms);
    stream_.run(kernels::FinishLoss{{}, state_, totals_, 1, {1.0F}});
    stream_.run(kernels::PlanUpdate{
        {}, state_, totals_, rates_, {}, 2.0F, 0.9, 0.999, zp::fixed_loss_scale(1.0F)});
    using Adam = zp::detail::rules::Adam;
    for (const Layer& layer : layers_) {
      stream_.run(kernels::Update<Adam, Half>{
          {layer.master, {layer.m, layer.v}, layer.gradient, owned_, state_, 1.0F, 0.0F, 0},
          layer.shard,
          {zp::detail::rules::Moments::of(0.9, 0.999, 1e-8F), true}});
    }
  }

  zp::Rank<B>& rank_;
  typename B::Stream& stream_ = rank_.stream();
  typename B::Stream& side_ = rank_.side_stream();
  Index rows_, hidden_, inner_;  // of a micro-batch, on this tp rank
  Index size_ = rows_ * hidden_;
  Index owned_ = hidden_ * inner_ / rank_.size(zp::Axis::dp);
  std::deque<zp::Buffer> memory_;
  std::deque<Layer> layers_;
  float* exact_ = make<float>(2 * size_ * micro_batches);
  Half* rounded_ = make<Half>(2 * size_ * micro_batches);
  Half *y_ = make<Half>(size_), *dy_ = make<Half>(size_);
  Half *gated_ = make<Half>(rows_ * inner_), *raised_ = make<Half>(rows_ * inner_);
  Half *mixed_ = make<Half>(rows_ * inner_), *dmixed_ = make<Half>(rows_ * inner_);
  float *weight_ = make<float>(1), *squares_ = make<float>(1), *seed_ = make<float>(1);
  kernels::StepTotals* totals_ = make<kernels::StepTotals>(1);
  kernels::StepState* state_ = make<kernels::StepState>(1);
  kernels::RateTable* rates_ = make<kernels::RateTable>(1);
  kernels::StepState report_{};
  typename B::Event forked_{rank_.device()}, joined_{rank_.device()}, reported_{rank_.device()};
};
