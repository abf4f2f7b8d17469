// The CPU kernels on one thread, at the sizes of one llama-small micro-batch of 2 x 512 tokens.

#include <benchmark/benchmark.h>

#include <cmath>
#include <vector>

#include "zeropar/backend/cpu/cpu.hpp"

namespace {

namespace zp = zeropar;
namespace kernels = zp::detail::kernels;
namespace rules = zp::detail::rules;
using zp::BFloat16;
using zp::Float16;
using zp::Index;

constexpr Index tokens = 1024, hidden = 512, inner = 2048, vocabulary = 8192;

template <class T>
std::vector<T> values(Index count) {
  std::vector<T> result;
  result.reserve(zp::detail::to_size(count));
  for (Index i = 0; i < count; ++i) {
    result.push_back(zp::from_float<T>(static_cast<float>((i * 37 % 101) + 1) / 200));
  }
  return result;
}

/// Times `work` and reports `amount` per second: floating-point operations, or bytes.
template <class... Kernels>
void measure(benchmark::State& state, const char* unit, Index amount, const Kernels&... work) {
  zp::Cpu::Device device({.threads = 1});
  zp::Cpu::Stream stream(device, zp::detail::StreamRole::compute);
  for ([[maybe_unused]] auto iteration : state) {
    (stream.run(work), ...);
    benchmark::ClobberMemory();
  }
  state.counters[unit] = {static_cast<double>(amount),
                          benchmark::Counter::kIsIterationInvariantRate};
}

/// The three products of a linear layer: 0 forward, 1 input gradient, 2 weight gradient.
template <class T>
void linear(benchmark::State& state) {
  auto x = values<T>(tokens * hidden), w = values<T>(inner * hidden), y = values<T>(tokens * inner);
  auto dw = values<float>(inner * hidden);
  const Index flops = 2 * tokens * hidden * inner;
  if (state.range(0) == 0) {
    measure(state, "FLOP", flops,
            kernels::Gemm<T, T>{y.data(), x.data(), w.data(), tokens, inner, hidden, false, true});
  } else if (state.range(0) == 1) {
    measure(state, "FLOP", flops,
            kernels::Gemm<T, T>{x.data(), y.data(), w.data(), tokens, hidden, inner});
  } else {
    measure(state, "FLOP", flops,
            kernels::Gemm<T, float>{dw.data(), y.data(), x.data(), inner, hidden, tokens, true});
  }
}

constexpr kernels::StepState first_step{};
constexpr kernels::Noise tenth{&first_step, 1, 0, 6554, 1 / 0.9F};

/// Forward and backward: seven causal products, counting the scores that backward recomputes. The
/// second argument turns dropout on.
void attention(benchmark::State& state) {
  using T = BFloat16;
  const Index length = state.range(0);
  const kernels::AttentionShape shape{2, length, 8, 8, 64, 0.125F, true};
  const kernels::AttentionDropout dropout{state.range(1) != 0 ? tenth : kernels::Noise{}};
  auto x = values<T>(2 * length * hidden), out = x, dq = x, dk = x, dv = x;
  auto log_sum_exp = values<float>(2 * length * 8);
  measure(
      state, "FLOP", 14 * length * length * hidden,
      kernels::AttentionForward<T>{out.data(), log_sum_exp.data(), x.data(), x.data(), x.data(),
                                   shape, dropout},
      kernels::AttentionBackward<T>{dq.data(), dk.data(), dv.data(), x.data(), x.data(), x.data(),
                                    x.data(), out.data(), log_sum_exp.data(), shape, dropout});
}

void rms_norm(benchmark::State& state) {
  using T = BFloat16;
  auto x = values<T>(tokens * hidden), y = x, dx = x, w = values<T>(hidden);
  auto inverse = values<float>(tokens), dw = values<float>(hidden);
  measure(state, "bytes", 10 * tokens * hidden,
          kernels::RmsNormForward<T>{y.data(), inverse.data(), x.data(), w.data(), tokens, hidden,
                                     1e-6F},
          kernels::RmsNormBackward<T>{dx.data(), dw.data(), y.data(), x.data(), inverse.data(),
                                      w.data(), tokens, hidden, false, false});
}

void swiglu(benchmark::State& state) {
  using T = BFloat16;
  constexpr Index n = tokens * inner;
  const auto gate = values<T>(n), up = values<T>(n);
  auto y = gate, dgate = gate, dup = gate;
  measure(state, "bytes", 16 * n,
          kernels::map_values(zp::detail::functions::SwiGlu{}, kernels::MapLayout::dense(n),
                              y.data(), gate.data(), up.data()),
          kernels::map_gradients(zp::detail::functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                 {dgate.data(), dup.data()}, y.data(), gate.data(), up.data()));
}

void dropout(benchmark::State& state) {
  using T = BFloat16;
  auto x = values<T>(tokens * hidden), y = x;
  measure(state, "bytes", 4 * tokens * hidden,
          kernels::Dropout<T>{y.data(), x.data(), 2, tokens / 2, hidden, {}, {}, tenth});
}

void cross_entropy(benchmark::State& state) {
  using T = BFloat16;
  auto logits = values<T>(tokens * vocabulary), dlogits = logits;
  auto log_sum_exp = values<float>(tokens);
  std::vector<kernels::RowSummary> summaries(tokens);
  const std::vector<zp::Token> labels(tokens, 7);
  const kernels::Targets targets{labels.data(), nullptr, tokens};
  float total = 0.0F;
  const float seed = 1.0F;
  measure(state, "bytes", 6 * tokens * vocabulary,
          kernels::SummarizeLogits<T>{summaries.data(), logits.data(), targets, vocabulary, 0},
          kernels::CrossEntropyForward{&total, log_sum_exp.data(), summaries.data(), 1, targets},
          kernels::CrossEntropyBackward<T>{dlogits.data(), logits.data(), log_sum_exp.data(), &seed,
                                           targets, vocabulary, 0});
}

void adamw(benchmark::State& state) {
  constexpr Index n = 8 << 20;
  auto master = values<float>(n), mean = master, variance = master, gradient = master;
  auto rounded = values<BFloat16>(n);
  kernels::StepState step{};
  step.learning_rate = 1e-4F;
  step.clip_factors[0] = step.loss_scale = step.inverse_bias1 = step.inverse_bias2 = 1.0F;
  measure(
      state, "bytes", 30 * n,
      kernels::Update<rules::Adam, BFloat16>{
          {master.data(), {mean.data(), variance.data()}, gradient.data(), n, &step, 1.0F, 0.1F, 0},
          rounded.data(),
          {rules::Moments::of(0.9, 0.999, 1e-8F), true}});
}

/// The argument is twice the order, and 0 for the maximum.
void gradient_norm(benchmark::State& state) {
  constexpr Index n = 8 << 20;
  const auto gradient = values<float>(n);
  const float order = state.range(0) > 0 ? static_cast<float>(state.range(0)) / 2 : INFINITY;
  const float scale = 1.0F;
  float total = 0.0F;
  measure(state, "bytes", 4 * n,
          kernels::NormPart<float>{&total, gradient.data(), n, order, &scale});
}

}  // namespace

BENCHMARK_TEMPLATE(linear, float)->DenseRange(0, 2);
BENCHMARK_TEMPLATE(linear, BFloat16)->DenseRange(0, 2);
BENCHMARK_TEMPLATE(linear, Float16)->DenseRange(0, 2);
BENCHMARK(attention)->ArgsProduct({{512, 2048}, {0, 1}});
BENCHMARK(rms_norm);
BENCHMARK(swiglu);
BENCHMARK(dropout);
BENCHMARK(cross_entropy);
BENCHMARK(adamw);
BENCHMARK(gradient_norm)->Arg(0)->Arg(2)->Arg(5)->Arg(6);
