// Each pipeline schedule's idle share and peak activations, measured beside its formula.
//
// Idle time is measured with layers that sleep, so that any number of stages has a core's worth
// each: the schedule, the transfers and the executor are real, and the arithmetic is not.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "zeropar/training.hpp"

namespace zp = zeropar;
using zp::Index;
using zp::ScheduleKind;

namespace {

using Clock = std::chrono::steady_clock;
using Policy = zp::Policy<zp::Accumulate<zp::dynamic>>;

constexpr int layers_per_stage = 4;
constexpr int chunks = 2;  // when interleaved

/// Takes equally long for its output, its input's gradient and its weight's gradient.
struct Sleeper {
  zp::Parameter gain;
  static inline thread_local Clock::duration busy{};

  explicit Sleeper(const zp::Scope& s) : gain(s.parameter("gain", {}, zp::Init::constant(1.0F))) {}

  static void work(const zp::Buffer& /*gradient*/ = {}) {
    const Clock::time_point start = Clock::now();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    busy += Clock::now() - start;
  }

  auto operator()(const auto& x) const {
    auto y = zp::scale(x, gain);
    if (x.context().computes()) work();
    x.context().on_weight_backward(y.node(), gain, &work);
    x.context().on_backward(y.node(), &work);
    return y;
  }
};

struct Case {
  ScheduleKind kind;
  int stages, micro_batches;

  zp::EngineOptions options() const { return {.micro_batches = micro_batches, .pipeline = {kind}}; }

  double idle_formula() const {
    const double shrink = kind == ScheduleKind::interleaved   ? chunks
                          : kind == ScheduleKind::zero_bubble ? 3
                                                              : 1;
    const double bubble = (stages - 1) / shrink;
    return bubble / (micro_batches + bubble);
  }

  /// On the fullest stage, in micro-batches of one stage's layers.
  double activations_formula() const {
    if (kind == ScheduleKind::gpipe) return micro_batches;
    return stages + (kind == ScheduleKind::interleaved ? (stages - 1.0) / chunks : 0.0);
  }
};

/// The median of five steps, averaged over the stages.
double idle_share(const Case& c) {
  std::vector<double> idle(zp::detail::to_size(c.stages));
  zp::launch<zp::Cpu>({.pp = c.stages}, {.threads = 1}, [&](auto& rank) {
    auto engine = zp::parallelize<Policy, zp::Blocks<Sleeper>>(rank, {}, c.options(),
                                                               c.stages * layers_per_stage);
    const zp::HostTensor<float> rows({c.micro_batches, 1024});
    std::vector<double> shares;
    for (int step = 0; step < 5; ++step) {
      Sleeper::busy = {};
      const Clock::time_point start = Clock::now();
      engine.step(zp::Batch{rows, rows},
                  [](auto& model, auto& micro) { return zp::mean_loss(model(micro.x)); });
      shares.push_back(1.0 -
                       (std::chrono::duration<double>(Sleeper::busy) / (Clock::now() - start)));
    }
    std::sort(shares.begin(), shares.end());
    idle[zp::detail::to_size(rank.index())] = shares[2];
  });
  double mean = 0.0;
  for (const double share : idle) mean += share / c.stages;
  return mean;
}

/// Of a Llama, in bytes on the fullest stage.
double peak_activations(const Case& c) {
  const zp::LlamaConfig config{.vocabulary = 64,
                               .hidden = 128,
                               .intermediate = 384,
                               .layers = Index{c.stages} * layers_per_stage,
                               .heads = 4};
  std::vector<Index> peaks(zp::detail::to_size(c.stages));
  zp::launch<zp::Cpu>({.pp = c.stages}, {.threads = 1}, [&](auto& rank) {
    auto engine = zp::parallelize<Policy, zp::Llama<>>(rank, {}, c.options(), config);
    const zp::HostTensor<zp::Token> tokens({c.micro_batches, 128});
    engine.step(zp::Batch{tokens, tokens}, [](auto& llama, auto& micro) {
      return zp::cross_entropy(llama(micro.x), micro.y);
    });
    peaks[zp::detail::to_size(rank.index())] = rank.memory().peak()[zp::Use::activations];
  });
  return static_cast<double>(*std::max_element(peaks.begin(), peaks.end()));
}

}  // namespace

int main() {
  // What one more micro-batch in flight costs a stage.
  const double one =
      peak_activations({ScheduleKind::gpipe, 2, 3}) - peak_activations({ScheduleKind::gpipe, 2, 2});
  std::puts("| Schedule | Stages | Micro-batches | Idle | Formula | Activations | Formula |");
  std::puts("|---|--:|--:|--:|--:|--:|--:|");
  for (const auto& [stages, micro_batches] : {std::pair{4, 8}, {8, 24}}) {
    for (const ScheduleKind kind : {ScheduleKind::gpipe, ScheduleKind::one_f_one_b,
                                    ScheduleKind::interleaved, ScheduleKind::zero_bubble}) {
      const Case c{kind, stages, micro_batches};
      std::printf("| %s | %d | %d | %.1f%% | %.1f%% | %.1f | %.1f |\n", to_string(kind).c_str(),
                  stages, micro_batches, 100 * idle_share(c), 100 * c.idle_formula(),
                  peak_activations(c) / one, c.activations_formula());
    }
  }
}
