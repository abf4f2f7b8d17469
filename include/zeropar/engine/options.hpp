#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/backend/loss_scale.hpp"
#include "zeropar/engine/policy.hpp"
#include "zeropar/nn/lora.hpp"
#include "zeropar/optim/lr_schedules.hpp"
#include "zeropar/pipeline/options.hpp"
#include "zeropar/tensor/sequence_split.hpp"
#include "zeropar/zero/options.hpp"

namespace zeropar {

/// Chooses which activations the backward pass recomputes (activation checkpointing).
struct RecomputeOptions {
  /// The part of each block to recompute. If unset, the `Policy` decides; the default is nothing.
  std::optional<Region> region{};
  /// Glob patterns of blocks that are never recomputed, such as "model.layers.0".
  std::vector<std::string> exempt{};
};

/// The run-time settings of an engine. Every rank must pass the same settings, or the engine
/// throws.
struct EngineOptions {
  /// The seed of the initial weights and of dropout.
  std::uint64_t seed = 0;
  /// Gradients are clipped to this global norm. 0 turns clipping off.
  float clip = 0.0F;
  /// The order p of the norm that is clipped and reported: any positive number, or infinity for the
  /// largest magnitude.
  float clip_order = 2.0F;
  /// Glob patterns of the parameters to freeze, matched against full names. Frozen parameters have
  /// no gradient or optimizer state.
  std::vector<std::string> frozen{};
  /// `Zero<dynamic>` and `Accumulate<dynamic>` take their values from these two fields. If the
  /// policy fixes a value, the field must be unset or equal to it.
  std::optional<int> zero_stage{};
  std::optional<int> micro_batches{};
  ZeroOptions zero{};
  PipelineOptions pipeline{};
  ContextMode context = ContextMode::ring;
  RecomputeOptions recompute{};
  /// The default is dynamic loss scaling, `LossScale{}`, with fp16, and no scaling otherwise.
  std::optional<LossScale> loss_scale{};
  /// If set, this schedule replaces the optimizer's `lr`.
  LrSchedule lr_schedule{};
  std::optional<LoraOptions> lora{};
  /// The engine throws after this many consecutive skipped steps; 0 means no limit. With a dynamic
  /// loss scale, only steps at the minimum scale count. A `Trainer` applies its own limit instead.
  Index max_skipped = 10;
  /// Keeps a frozen copy of each trainable parameter, for `take_reference` and `as_reference`.
  bool keeps_reference = false;
  /// Runs the matrix products of the linear layers in `Blocks` in FP8. It needs `Bf16`. The policy
  /// setting `Fp8` turns it on.
  bool fp8 = false;
  /// Skips the random start of weights that are about to be loaded. Call `finish_loading`
  /// afterwards.
  bool awaits_weights = false;
};

namespace detail {

template <class Value>
void adopt_setting(std::optional<Value>& option, std::optional<Value> fixed, const char* name) {
  if (!fixed) return;
  require(option.value_or(*fixed) == *fixed, "EngineOptions sets ", name, " to ",
          option.value_or(*fixed), ", but the Policy fixes it at ", *fixed);
  option = fixed;
}

inline void adopt_count(std::optional<int>& option, int fixed, const char* name) {
  if (fixed != dynamic) adopt_setting<int>(option, fixed, name);
  require(option.has_value(), "the Policy leaves ", name,
          " to run time, so EngineOptions must set it");
}

/// Returns `options`, completed with the settings that the policy fixes.
template <class ThePolicy>
EngineOptions with_policy(EngineOptions options) {
  adopt_count(options.zero_stage, ThePolicy::zero_stage, "zero_stage");
  adopt_count(options.micro_batches, ThePolicy::micro_batches, "micro_batches");
  adopt_setting(options.pipeline.schedule, ThePolicy::schedule, "pipeline.schedule");
  adopt_setting(options.pipeline.chunks_per_stage, ThePolicy::chunks_per_stage,
                "pipeline.chunks_per_stage");
  adopt_setting(options.recompute.region, ThePolicy::recomputed, "recompute.region");
  options.zero.offload_optimizer |= ThePolicy::offloads_optimizer;
  options.zero.offload_parameters |= ThePolicy::offloads_parameters;
  options.zero.offload_gradients |= ThePolicy::offloads_gradients;
  options.fp8 |= ThePolicy::uses_fp8;
  if (ThePolicy::has_bf16_moments) options.zero.state_dtype = DType::bf16;
  if (!options.loss_scale) {
    options.loss_scale = ThePolicy::products == DType::fp16 ? LossScale{} : fixed_loss_scale(1.0F);
  }
  require(*options.micro_batches >= 1, "micro_batches must be at least 1, not ",
          *options.micro_batches);
  return options;
}

}  // namespace detail
}  // namespace zeropar
