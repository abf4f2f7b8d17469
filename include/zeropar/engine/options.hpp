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

/// What backward computes again.
struct RecomputeOptions {
  /// The default is the Policy's, or else nothing.
  std::optional<Region> region{};
  /// Globs over block names, such as "model.layers.0".
  std::vector<std::string> exempt{};
};

/// The run-time settings of an engine. Every rank must pass the same, and is told if it did not.
struct EngineOptions {
  /// Of the initial weights, and of dropout.
  std::uint64_t seed = 0;
  /// The limit on the norm of all gradients together; 0 is off.
  float clip = 0.0F;
  /// Of the norm that is clipped and reported: any positive p, or infinity for the maximum.
  float clip_order = 2.0F;
  /// Globs over whole parameter names. Frozen parameters have no gradient or optimizer state.
  std::vector<std::string> frozen{};
  /// For `Zero<dynamic>` and `Accumulate<dynamic>`. A fixed policy checks them against its own.
  std::optional<int> zero_stage{};
  std::optional<int> micro_batches{};
  ZeroOptions zero{};
  PipelineOptions pipeline{};
  ContextMode context = ContextMode::ring;
  RecomputeOptions recompute{};
  /// The default is `LossScale{}` where fp16 is used, and else none.
  std::optional<LossScale> loss_scale{};
  /// If set, it takes the place of the optimizer's `lr`.
  LrSchedule lr_schedule{};
  std::optional<LoraOptions> lora{};
  /// So many skipped steps in a row are an error; 0 is no limit. Under a dynamic loss scale only
  /// those at its minimum count. A `Trainer` applies its own limit instead.
  Index max_skipped = 10;
  /// Gives each trainable parameter a frozen copy, for `take_reference` and `as_reference`.
  bool keeps_reference = false;
  /// Under `Bf16`, the linear layers in `Blocks` multiply in 8 bits. The policy `Fp8` turns it on.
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

/// `options` with all that the policy fixes.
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
