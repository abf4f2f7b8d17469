#pragma once

// Applies an engine's settings to a model's description, and has all ranks compare the result.

#include <string>
#include <vector>

#include "zeropar/engine/options.hpp"
#include "zeropar/optim/update_rule.hpp"
#include "zeropar/pipeline/split.hpp"

namespace zeropar::detail {

/// Under LoRA, everything is frozen except the adapters and the parameters that the options name.
inline void freeze_for_lora(ModelDescription& model, const LoraOptions& lora) {
  // A tied weight also goes by the names of the layers that are tied to it.
  std::vector<std::string> unmatched = lora.trainable;
  for (ParameterRecord& record : model.parameters()) {
    for (const std::string& layer : record.tied_layers) {
      const auto names_it = [&](const std::string& p) {
        return matches_any({p}, layer + ".weight");
      };
      record.trains_under_lora |= std::ranges::any_of(lora.trainable, names_it);
      std::erase_if(unmatched, names_it);
    }
  }
  require_matches(unmatched, model.parameters(), "LoraOptions: trainable", "parameter");
  for (ParameterRecord& record : model.parameters()) {
    const bool is_bias = record.name == "bias" || record.name.ends_with(".bias");
    record.trainable = record.trainable && (record.in_adapter || record.trains_under_lora ||
                                            matches_any(lora.trainable, record.name) ||
                                            (is_bias && lora.biases == TrainedBiases::all));
  }
  for (const AdaptedLayer& layer : model.adapted()) {
    if (layer.bias && lora.biases == TrainedBiases::adapted) layer.bias.record().trainable = true;
  }
}

inline void freeze(ModelDescription& model, const std::vector<std::string>& patterns) {
  if (model.lora()) freeze_for_lora(model, *model.lora());
  require_matches(patterns, model.parameters(), "the frozen pattern", "parameter");
  for (ParameterRecord& record : model.parameters()) {
    record.trainable = record.trainable && !matches_any(patterns, record.name);
  }
}

/// The ep ranks reduce their experts' gradients in between collectives that they all join. So every
/// ep rank must have the same sequence of reductions.
inline void require_experts_alike(const ModelDescription& model) {
  const int ep = model.mesh().ep;
  if (ep == 1) return;
  std::vector<std::vector<const ParameterRecord*>> held(to_size(ep));
  for (const ParameterRecord& record : model.parameters()) {
    if (record.expert_rank) held[to_size(*record.expert_rank)].push_back(&record);
  }
  require(!held[0].empty(), "the mesh has ep=", ep, ", but the model has no experts; use ep=1");
  const auto alike = [](const ParameterRecord* a, const ParameterRecord* b) {
    return a->shape == b->shape && a->trainable == b->trainable && a->unit == b->unit;
  };
  for (const auto& other : held) {
    const auto [first, second] =
        std::mismatch(held[0].begin(), held[0].end(), other.begin(), other.end(), alike);
    if (first == held[0].end() && second == other.end()) continue;
    fail("under ep=", ep,
         " every rank's experts must have equal shapes, adapters and frozen parts, ", "but ",
         (second != other.end() ? *second : *first)->name, " has no such counterpart");
  }
}

inline void mark_recomputed(ModelDescription& model, const RecomputeOptions& options) {
  const Region region = options.region.value_or(Region::none);
  require(region == Region::none || !model.blocks().empty(), "recomputing ", region,
          " applies to layers in Blocks, but the model has none; wrap a layer in Recomputed");
  require_matches(options.exempt, model.blocks(), "the exemption from recomputing", "block");
  for (BlockRecord& block : model.blocks()) {
    if (!matches_any(options.exempt, block.name)) block.recomputed = region;
  }
}

inline void state_settings(Agreement& all, const EngineOptions& options) {
  const ZeroOptions& zero = options.zero;
  const auto size = [&](const char* name, std::optional<Index> value) {
    all.state("zero.", name, " = ", value ? concat(*value) : "its default");
  };
  all.state("the seed ", options.seed);
  all.state(options.awaits_weights ? "awaited" : "initialised", " weights");
  all.state("ZeRO stage ", *options.zero_stage);
  all.state(*options.micro_batches, " micro-batches");
  all.state("context parallelism by ", options.context);
  size("reduce_bucket", zero.reduce_bucket);
  size("prefetch", zero.prefetch);
  size("overlap", zero.overlap);
  size("shard_size", zero.shard_size);
  size("secondary_size", zero.secondary_size);
  size("gather_bucket", zero.gather_bucket);
  size("sub_group", zero.sub_group);
  size("reduce_scatter", zero.reduce_scatter);
  size("persistence_threshold", zero.persistence_threshold);
  size("persistence_limit", zero.persistence_limit);
  size("live_limit", zero.live_limit);
  size("reuse_distance", zero.reuse_distance);
  size("offload_optimizer", zero.offload_optimizer);
  size("offload_parameters", zero.offload_parameters);
  size("offload_gradients", zero.offload_gradients);
  const OffloadPaths& paths = zero.offload_paths;
  for (const std::string* path : std::array{&paths.optimizer, &paths.parameters, &paths.gradients})
    all.state("zero.offload_paths has ", path->empty() ? "no folder" : "a folder");
  all.state("moments in ", zero.state_dtype);
  all.state("gradients in ", zero.gradient_dtype, ", reduced in ", zero.reduce_dtype);
  all.state("clipping at ", options.clip, " in the norm of order ", options.clip_order);
  const LossScale& scale = *options.loss_scale;
  all.state(scale.dynamic ? "a dynamic" : "a fixed", " loss scale of ", scale.initial, " (window ",
            scale.window, scale.grows_late ? " + 1" : "", ", hysteresis ", scale.hysteresis,
            scale.consecutive_hysteresis ? " in a row" : "", ", factor ", scale.factor,
            ", minimum ", scale.minimum, ")");
  all.state("a limit of ", options.max_skipped, " skipped steps");
  all.state(options.lr_schedule ? "a rate schedule" : "no rate schedule");
  if (const auto& lora = options.lora) {
    all.state("LoRA with a scale of ", lora->scale(), " and dropout of ", lora->dropout,
              lora->quick ? ", merged" : "");
  }
}

inline void state_model(Agreement& all, const ModelDescription& model) {
  for (const ParameterRecord& p : model.parameters()) {
    std::string chunks;
    for (const int chunk : p.chunks) chunks += concat(" ", chunk);
    all.state(p.trainable ? "the parameter " : "the frozen parameter ", p.name, " ", p.shape,
              " in ", p.dtype, " ", p.placement(Axis::tp), " in chunk", chunks, ", initialised ",
              std::array{"to ", "within ",
                         "with deviation "}[static_cast<std::size_t>(p.init.distribution)],
              p.init.scale);
  }
  for (const BlockRecord& block : model.blocks()) {
    all.state("the block ", block.name, " in chunk ", block.chunk, ", recomputing ",
              block.recomputed);
  }
  for (const SettingRecord& setting : model.settings())
    all.state(setting.name, " = ", setting.value);
}

inline void state_schedule(Agreement& all, const PipelineSchedule& schedule) {
  std::string order;
  for (const std::vector<PipelineAction>& actions : schedule.stages) {
    for (const PipelineAction& a : actions) {
      order += concat(static_cast<int>(a.kind), ",", a.micro_batch, ",", a.chunk, " ");
    }
  }
  all.state("a pipeline schedule with the fingerprint ", hash_name(order));
}

/// Marks the weights whose products run in FP8. Every rank checks the shard sizes of all ranks, so
/// that all throw the same error.
inline void mark_fp8(ModelDescription& model, int tp) {
  require(model.dtype() == DType::bf16, "FP8 goes with weights in bf16, not ", model.dtype());
  bool found = false;
  for (ParameterRecord& weight : model.parameters()) {
    weight.in_fp8 = weight.of_linear && weight.in_block && weight.dtype == DType::bf16;
    found = found || weight.in_fp8;
    for (int dim = 0; weight.in_fp8 && dim < 2; ++dim) {
      const bool is_split = weight.split_dim == dim && tp > 1;
      const Index multiple = kernels::fp8_multiple * (is_split ? tp : 1);
      require(weight.shape[dim] % multiple == 0 &&
                  (!is_split || weight.shape[dim] / weight.segments % tp == 0),
              "FP8 needs sizes that are multiples of ", kernels::fp8_multiple,
              " on each rank, but ", weight.name, " is ", weight.shape,
              is_split ? concat(", split over tp=", tp) : "",
              "; change the sizes or the mesh, or use bf16");
    }
  }
  require(found, "FP8 is for the linear layers inside Blocks, and this model has none");
}

/// Decides what is frozen, what is recomputed and what lies on which stage. Collective.
template <Backend B>
PipelineSchedule lay_out(Rank<B>& rank, ModelDescription& model, const EngineOptions& options,
                         DType products) {
  model.require_complete();
  require_finite_nonnegative(options.clip, "EngineOptions", "clip");
  require(options.clip_order > 0.0F, "EngineOptions: clip_order must be positive or infinity, not ",
          options.clip_order);
  validate(*options.loss_scale);
  freeze(model, options.frozen);
  require_experts_alike(model);
  if (options.fp8) {
    if constexpr (requires { rank.device().require_fp8(); }) rank.device().require_fp8();
    mark_fp8(model, rank.size(Axis::tp));
  }
  if (options.keeps_reference) model.declare_references();
  mark_recomputed(model, options.recompute);
  PipelineSchedule schedule =
      choose_schedule(options.pipeline, rank.size(Axis::pp), *options.micro_batches);
  split_into_chunks(model, options.pipeline, schedule.chunks(), rank.index(Axis::pp));

  Agreement all;
  all.state("the precision ", model.dtype(), " with products in ", products,
            options.fp8 ? " and fp8" : "");
  state_settings(all, options);
  state_model(all, model);
  if (schedule.chunks() > 1) state_schedule(all, schedule);
  rank.require_agreement(all);
  return schedule;
}

template <Backend B>
void require_same_optimizer(Rank<B>& rank, const ModelDescription& model,
                            const UpdateRule<B>& rule) {
  Agreement all;
  all.state(rule.name, " with lr ", rule.grouping.lr, ", ", rule.settings);
  const std::vector<float> limits = rule.grouping.clip_limits(0.0F);
  for (const ParameterRecord& record : model.parameters()) {
    const UpdateRates rates = rule.grouping.rates_for(record);
    all.state("the decay ", rates.weight_decay, ", rate multiplier ", rates.lr_multiplier,
              " and own clip ", limits[to_size(rates.clip_set)], " for ", record.name,
              ", under rule ", rule.choose(record));
  }
  rank.require_agreement(all);
}

}  // namespace zeropar::detail
