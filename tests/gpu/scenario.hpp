#pragma once

// Whole training runs, compiled for the CPU by the C++ compiler and for the GPU as CUDA.

#include <deque>
#include <functional>

#include "support/dry_runs.hpp"
#include "zeropar/train/checkpoints.hpp"
#include "zeropar/train/planner/calibrate.hpp"

namespace test {

enum class Precision : std::uint8_t { fp32, bf16, fp16, bf16_products };

struct Scenario {
  Layout layout{};
  /// Sizes that no tp divides. In bf16, heads of 64 take flash attention.
  zp::LlamaConfig config{.vocabulary = 37,
                         .hidden = 24,
                         .intermediate = 35,
                         .layers = 2,
                         .heads = 4,
                         .kv_heads = 2,
                         .head_size = 6,
                         .attention_bias = true,
                         .tied_head = true,
                         .init_deviation = 0.2F,
                         .padding_id = 3};
  std::vector<Text> batches = text_batches({5, 9}, 37);
  Precision precision = Precision::fp32;
  bool sequence_parallel = false;  // in fp32
  /// How many captured steps take turns; with none, `engine.step` runs.
  int captures = 0;
  /// An evaluation of another shape and length after each step, to disturb the pool.
  bool evaluates = false;
  std::function<void(int rank, int step)> before_step = [](int, int) {};
  /// A larger epsilon than usual, so that rounding in a tiny gradient does not become a whole step.
  zp::AnyOptimizer optimizer = zp::AdamW{.epsilon = 1e-5F, .weight_decay = 0.1F};
  zp::MemoryUsage* peak = nullptr;  // receives the first rank's, in the last step
  /// Folders of checkpoints, for before the first batch and after the last.
  std::string load_from{}, save_into{};
  int steps_before_loading = 0;  // which the checkpoint must undo
  bool saves_in_background = false;
};

Run llama_on_cpu(const Scenario& scenario);
Run llama_on_gpu(const Scenario& scenario);

/// Compares the fixture of a family with transformers.
void check_family_on_gpu(const std::string& name, const Layout& layout);

std::vector<Observed> observe_on_gpu(const Layout& layout, const zp::LlamaConfig& config);
zp::Hardware calibrate_on_gpu();

/// A small model whose activations pass through every collective.
Run detours_on_cpu(const Layout& layout);
Run detours_on_gpu(const Layout& layout);

/// Joint products of which one layer has a second use, and only some outputs reach the loss.
Run projections_on_cpu(const Layout& layout);
Run projections_on_gpu(const Layout& layout);

/// One layer under a rule of the user's.
Run own_rule_on_cpu(const Layout& layout);
Run own_rule_on_gpu(const Layout& layout, bool fp16);

struct Adagrad {
  static constexpr int states = 1;

  ZEROPAR_HOST_DEVICE void operator()(const zp::UpdateStep& step, float gradient, float& weight,
                                      float* state) const {
    state[0] += gradient * gradient;
    weight -= step.lr * gradient / (sqrtf(state[0]) + 1e-3F);
  }
};

template <class B, class Chosen>
Run own_rule_on(const Layout& layout) {
  const auto body = [](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({3, 7}, {3, 5}), regression_loss);
  };
  return run_on<zp::Linear, Chosen, B>(layout, zp::CustomOptimizer<Adagrad>{.lr = 0.1F}, body, 7,
                                       5);
}

template <class B>
Run llama_on(const Scenario& scenario) {
  const auto body = [&](auto& rank, auto& engine) {
    std::deque<decltype(engine.capture(text_loss))> captured;
    while (std::ssize(captured) < scenario.captures) captured.push_back(engine.capture(text_loss));
    int step = 0;
    for (int undone = 0; undone < scenario.steps_before_loading; ++undone) {
      const Text mine = my_share(scenario.batches[0], rank);
      captured.empty() ? engine.step(mine, text_loss) : captured[0](mine);
    }
    if (!scenario.load_from.empty()) zp::load_checkpoint(engine, scenario.load_from);
    Run trained = train_by(rank, engine, scenario.batches, [&](const Text& mine) {
      scenario.before_step(rank.index(), step++);
      rank.memory().reset_peak();
      zp::StepReport report = captured.empty()
                                  ? engine.step(mine, text_loss)
                                  : captured[zp::detail::to_size(step) % captured.size()](mine);
      if (scenario.evaluates) {
        const Text other = text_batches({1, Index{4} * step}, scenario.config.vocabulary)[0];
        CHECK(std::isfinite(engine.evaluate(other, text_loss).loss()));
      }
      if (scenario.peak != nullptr && rank.index() == 0) *scenario.peak = rank.memory().peak();
      return report;
    });
    if (!scenario.save_into.empty()) {
      zp::CheckpointSaver<B> saver(rank, scenario.save_into,
                                   {.background = scenario.saves_in_background});
      saver.save(engine, {});
      saver.wait();
    }
    return trained;
  };
  using Llama = zp::Llama<zp::LlamaTensorParallel>;
  Layout layout = scenario.layout;
  layout.options.clip = 1.0F;
  const auto run = [&]<class Model, class Chosen>() {
    return run_on<Model, Chosen, B>(layout, scenario.optimizer, body, scenario.config);
  };
  if constexpr (!B::is_host) {  // the CPU gives the reference, in fp32
    if (scenario.sequence_parallel)
      return run.template operator()<zp::Llama<zp::LlamaSequenceParallel>, zp::Fp32>();
    if (scenario.precision == Precision::bf16) return run.template operator()<Llama, zp::Bf16>();
    if (scenario.precision == Precision::fp16) return run.template operator()<Llama, zp::Fp16>();
    if (scenario.precision == Precision::bf16_products)
      return run.template operator()<Llama, zp::Autocast<zp::Bf16>>();
  }
  REQUIRE(scenario.precision == Precision::fp32);
  return run.template operator()<Llama, zp::Fp32>();
}

struct Projections {
  zp::Linear q, k, v, gate, up;

  explicit Projections(const zp::Scope& scope) : Projections(scope.as_unit(), {.bias = true}) {}
  Projections(const zp::Scope& s, const zp::LinearOptions& options)
      : q(s / "q", 8, 8, options),
        k(s / "k", 8, 8, options),
        v(s / "v", 8, 8, options),
        gate(s / "gate", 8, 8, options),
        up(s / "up", 8, 8, options) {
    zp::detail::store_together({&q, &k, &v});
    zp::detail::store_together({&gate, &up});
  }

  auto operator()(const auto& x) const {
    const auto keys = std::get<1>(zp::detail::project_and_rotate(x, q, k, v, {4}, {}));
    const auto gated = zp::detail::project_and_gate(keys, gate, up, zp::Activation::silu);
    return up(gated);
  }
};

template <class B>
Run projections_on(const Layout& layout) {
  const auto body = [](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({4, 3, 8}, {4, 3, 8}), regression_loss);
  };
  return run_on<Projections, zp::Fp32, B>(layout, {}, body);
}

template <class B>
Run detours_on(const Layout& layout) {
  const auto loss = [](auto& bag, auto& micro) {
    using Positions = zp::Shard<zp::seq>;
    const auto x = zp::rms_norm(zp::redistribute<Positions>(micro.x), bag["norm"], 1e-6F);
    const auto y = zp::redistribute<zp::Shard<zp::feature>>(zp::gelu(x));
    const auto z =
        zp::linear(zp::redistribute<zp::Fanout>(zp::scale(y, bag["gain"])), bag["matrix"]);
    const auto whole = zp::redistribute<zp::Replicate>(z);
    return zp::mse(whole, micro.y) + zp::mean_loss(whole);
  };
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({3, 5, 7}, {3, 5, 7}), loss);
  };
  return run_on<Bag, zp::Fp32, B>(layout, {}, body,
                                  Bag::Items{{"norm", {7}}, {"gain", {}}, {"matrix", {7, 7}}});
}

}  // namespace test
