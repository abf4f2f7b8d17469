#pragma once

// Every key of a DeepSpeed config that is known here. A test keeps docs/deepspeed.md in step.

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

namespace zeropar::detail::ds {

enum class Kind : std::uint8_t {
  block,    // of other keys in this table
  feature,  // anything; all that matters is whether it is switched on
  flag,
  integer,
  number,
  betas,
  choice,
  dtype,
  path,
};

struct Type {
  Kind kind;
  double low = 0.0, high = 0.0;
  double off = 0.0;            // the number that asks for nothing
  std::string_view choices{};  // with ", " between them
};

enum class Treatment : std::uint8_t {
  honoured,
  unneeded,  // the design gives what it is for, whatever its value
  unused,    // not built, but neither results nor memory depend on it: a warning if it is on
  refused,   // an error if it is on
};

struct Key {
  std::string_view path;
  Type type;
  Treatment treatment = Treatment::honoured;
  /// A key that is on in a run without this is idle. Keys that only tune something leave it empty,
  /// because people keep them in place while they switch stages and precisions.
  std::string_view needs{};
  std::string_view why{};  // of an unused or refused key
};

namespace need {
inline constexpr std::string_view sharding = "ZeRO stage 1, 2 or 3";
inline constexpr std::string_view stage_2 = "ZeRO stage 2 or 3";
inline constexpr std::string_view stage_3 = "ZeRO stage 3";
inline constexpr std::string_view optimizer_offload = "optimizer offload";
inline constexpr std::string_view fp16 = "fp16";
inline constexpr std::string_view bf16 = "bf16";
inline constexpr std::string_view autocast = "fp32 weights under autocast";
inline constexpr std::string_view recompute = "a program that recomputes activations";
inline constexpr std::string_view recompute_on_tp = "recomputation and tensor parallelism";
inline constexpr std::string_view pipeline = "a pipeline";
inline constexpr std::string_view adam = "the optimizer Adam or AdamW";
inline constexpr std::string_view moments = "the optimizer Adam, AdamW, Lamb or Muon";
inline constexpr std::string_view muon = "the optimizer Muon";
inline constexpr std::string_view momentum = "the optimizer SGD or Muon";
inline constexpr std::string_view correction = "the optimizer Adam, AdamW or Lamb";
inline constexpr std::string_view lamb = "the optimizer Lamb";
inline constexpr std::string_view sgd = "the optimizer SGD";
inline constexpr std::string_view scheduler = "a scheduler.type";
inline constexpr std::string_view warmup_type = "one of DeepSpeed's schedulers";
inline constexpr std::string_view rate_bounds = "the scheduler WarmupLR or WarmupDecayLR";
inline constexpr std::string_view cosine = "the scheduler WarmupCosineLR";
inline constexpr std::string_view decay = "a schedule that decays";
inline constexpr std::string_view linear_warmup = "the scheduler LinearWarmup";
inline constexpr std::string_view end_lr = "the scheduler LinearWarmup with a decay";
inline constexpr std::string_view wsd = "the decay wsd";
}  // namespace need

inline constexpr double max_batch_factor = 0x1p20;
/// An integer key with this limit has none: larger values count as this one.
inline constexpr double endless = 0x1p53;

/// In the order in which they print, each block before its keys.
inline std::span<const Key> all_keys() {
  using enum Treatment;
  constexpr Type block{Kind::block}, feature{Kind::feature}, flag{Kind::flag}, dtype{Kind::dtype};
  constexpr Type size{Kind::integer, 0, endless}, count{Kind::integer, 1, endless};
  constexpr Type factor{Kind::integer, 1, max_batch_factor};
  constexpr Type extent{Kind::integer, 0, 0x1p20, 1};
  constexpr Type amount{Kind::number, 0, 1e30}, fraction{Kind::number, 0, 1};
  constexpr auto one_of = [](std::string_view choices) {
    return Type{.kind = Kind::choice, .choices = choices};
  };
  constexpr std::string_view no_monitor = "this monitor or profiler is not built";
  constexpr std::string_view fp32_state = "master weights are always fp32";
  constexpr std::string_view not_built = "this technique is not built";
  constexpr std::string_view by_plan = "the model's plan says how it is split";
  constexpr std::string_view by_mesh = "the mesh and the program set this";

  static constexpr Key keys[] = {
      {"train_batch_size", count},
      {"train_micro_batch_size_per_gpu", factor},
      {"gradient_accumulation_steps", factor},
      {"gradient_clipping", amount},
      {"steps_per_print", count},
      {"communication_data_type", dtype},
      {"data_types", block},
      {"data_types.grad_accum_dtype", dtype},
      {"data_types.param_dtype", dtype},
      {"data_types.state_dtype", dtype},
      {"data_types.buffer_dtype", dtype, unneeded},
      {"gradient_allreduce_op",
       one_of("mean, sum"),
       refused,
       {},
       "gradients are always the mean over the global batch"},
      {"prescale_gradients", flag, unneeded},
      {"gradient_predivide_factor", amount, unneeded},
      {"sparse_gradients", flag, unneeded},
      {"disable_allgather", flag, unneeded},
      {"zero_allow_untested_optimizer", flag, unneeded},
      {"zero_force_ds_cpu_optimizer", flag, unneeded},

      {"fp16", block},
      {"fp16.enabled", flag},
      {"fp16.loss_scale", amount},
      {"fp16.initial_scale_power", {Kind::integer, 0, 127}},
      {"fp16.loss_scale_window", size},
      {"fp16.hysteresis", {Kind::integer, 0, 0x1p30}},
      {"fp16.consecutive_hysteresis", flag},
      {"fp16.min_loss_scale", amount},
      {"fp16.auto_cast", flag, unneeded},
      {"fp16.fp16_master_weights_and_grads", flag, refused, need::fp16, fp32_state},
      {"bf16", block},
      {"bf16.enabled", flag},
      {"bf16.check_grad_overflow", flag, unneeded},
      {"bf16.immediate_grad_update", flag, unneeded},
      {"bf16.bf16_master_weights_and_grads", flag, refused, need::bf16, fp32_state},
      {"bf16.bf16_optimizer_states", flag, honoured, need::bf16},
      {"fp8", block},
      {"fp8.enabled", flag},
      {"torch_autocast", block},
      {"torch_autocast.enabled", flag},
      {"torch_autocast.dtype", dtype},
      {"torch_autocast.lower_precision_safe_modules", feature, unused, need::autocast,
       "all gradients travel in communication_data_type"},
      {"amp", block},
      {"amp.enabled", flag},
      {"amp.opt_level", one_of("O0, O1, O2, O3")},

      {"optimizer", block},
      {"optimizer.type", one_of("Adam, AdamW, Lamb, SGD, Muon")},
      {"optimizer.legacy_fusion", flag, unneeded},
      {"optimizer.params", block},
      {"optimizer.params.lr", amount},
      {"optimizer.params.betas", {Kind::betas}, honoured, need::moments},
      {"optimizer.params.eps", {Kind::number, 1e-37, 1e30}, honoured, need::moments},
      {"optimizer.params.weight_decay", amount},
      {"optimizer.params.bias_correction", flag, honoured, need::correction},
      {"optimizer.params.adam_w_mode", flag, honoured, need::adam},
      {"optimizer.params.min_coeff", amount, honoured, need::lamb},
      {"optimizer.params.max_coeff", amount, honoured, need::lamb},
      {"optimizer.params.momentum", fraction, honoured, need::momentum},
      {"optimizer.params.dampening", fraction, honoured, need::sgd},
      {"optimizer.params.nesterov", flag, honoured, need::momentum},
      {"optimizer.params.ns_steps", {Kind::integer, 0, 99}, honoured, need::muon},
      {"optimizer.params.adjust_lr_fn", one_of("original, match_rms_adamw"), honoured, need::muon},
      {"optimizer.params.torch_adam", flag, unneeded},
      {"optimizer.params.fused", flag, unneeded},
      {"optimizer.params.foreach", flag, unneeded},
      {"optimizer.params.set_grad_none", flag, unneeded},
      {"optimizer.params.capturable", flag, unneeded},
      {"optimizer.params.fp32_optimizer_states", flag, unneeded},
      {"optimizer.params.amsgrad", flag, refused, {}, not_built},
      {"optimizer.params.maximize", flag, refused, {}, "negate the loss"},
      {"optimizer.params.eps_inside_sqrt", flag, refused, need::lamb, not_built},
      {"optimizer.params.max_grad_norm",
       amount,
       refused,
       {},
       "as in DeepSpeed, the limit belongs in gradient_clipping"},

      {"scheduler", block},
      {"scheduler.type", one_of("WarmupLR, WarmupDecayLR, WarmupCosineLR, LinearWarmup")},
      {"scheduler.params", block},
      {"scheduler.params.warmup_num_steps", size, honoured, need::scheduler},
      {"scheduler.params.warmup_type", one_of("log, linear"), honoured, need::warmup_type},
      {"scheduler.params.warmup_min_lr", amount, honoured, need::rate_bounds},
      {"scheduler.params.warmup_max_lr", amount, honoured, need::rate_bounds},
      {"scheduler.params.warmup_min_ratio", fraction, honoured, need::cosine},
      {"scheduler.params.cos_min_ratio", fraction, honoured, need::cosine},
      {"scheduler.params.decay", one_of("none, linear, cosine, wsd"), honoured,
       need::linear_warmup},
      {"scheduler.params.decay_steps", size, honoured, need::wsd},
      {"scheduler.params.end_lr", amount, honoured, need::end_lr},
      {"scheduler.params.total_num_steps", size, honoured, need::decay},
      {"scheduler.params.last_batch_iteration",
       {Kind::integer, -1, endless, -1},
       refused,
       need::scheduler,
       "a schedule follows the engine's count of updates"},

      {"zero_optimization", block},
      {"zero_optimization.stage", {Kind::integer, 0, 3}},
      {"zero_optimization.reduce_bucket_size", size},
      {"zero_optimization.allgather_bucket_size", size},
      {"zero_optimization.overlap_comm", flag},
      {"zero_optimization.reduce_scatter", flag},
      {"zero_optimization.sub_group_size", size},
      {"zero_optimization.stage3_prefetch_bucket_size", size, honoured, need::stage_3},
      {"zero_optimization.stage3_param_persistence_threshold", size, honoured, need::stage_3},
      {"zero_optimization.stage3_model_persistence_threshold", size, honoured, need::stage_3},
      {"zero_optimization.stage3_max_live_parameters", size, honoured, need::stage_3},
      {"zero_optimization.stage3_max_reuse_distance", size, honoured, need::stage_3},
      {"zero_optimization.zero_hpz_partition_size", extent, honoured, need::stage_3},
      {"zero_optimization.mics_shard_size",
       {Kind::integer, -1, 0x1p20, -1},
       honoured,
       need::sharding},
      {"zero_optimization.contiguous_gradients", flag, unneeded},
      {"zero_optimization.round_robin_gradients", flag, unneeded},
      {"zero_optimization.allgather_partitions", flag, unneeded},
      {"zero_optimization.ignore_unused_parameters", flag, unneeded},
      {"zero_optimization.stage3_gather_16bit_weights_on_model_save", flag, unneeded},
      {"zero_optimization.load_from_fp32_weights", flag, unneeded},
      {"zero_optimization.elastic_checkpoint", flag, unneeded},
      {"zero_optimization.mics_hierarchical_params_gather", flag, unneeded},
      {"zero_optimization.use_multi_rank_bucket_allreduce", flag, unneeded},
      {"zero_optimization.stage3_use_all_reduce_for_fetch_params", flag, unneeded},
      {"zero_optimization.stage3_module_granularity_threshold", size, unneeded},
      {"zero_optimization.leaf_module", feature, unneeded},
      {"zero_optimization.memory_efficient_linear", flag, unneeded},
      {"zero_optimization.cpu_offload_use_pin_memory", flag, unneeded},
      {"zero_optimization.stage3_allgather_sequential", flag, unneeded},
      {"zero_optimization.pipeline_loading_checkpoint", flag, unneeded},
      {"zero_optimization.override_module_apply", flag, unneeded},
      {"zero_optimization.log_trace_cache_warnings", flag, unneeded},
      {"zero_optimization.enable_sanity_checks", flag, unneeded},
      {"zero_optimization.save_muon_momentum_buffer_in_memory", flag, unneeded},
      {"zero_optimization.zeropp_loco_param", feature, refused, {}, not_built},
      {"zero_optimization.zero_quantized_weights", flag, refused, {}, not_built},
      {"zero_optimization.zero_quantized_nontrainable_weights", flag, refused, {}, not_built},
      {"zero_optimization.zero_quantized_gradients", flag, refused, {}, not_built},
      {"zero_optimization.zenflow", feature, refused, {}, not_built},
      {"zero_optimization.legacy_stage1", flag, refused, {}, "DeepSpeed has dropped it too"},
      {"zero_optimization.offload_optimizer", block},
      {"zero_optimization.offload_optimizer.device", one_of("none, cpu, nvme"), honoured,
       need::sharding},
      {"zero_optimization.offload_optimizer.pin_memory", flag},
      {"zero_optimization.offload_optimizer.ratio",
       {Kind::number, 0, 1, 1},
       refused,
       need::optimizer_offload,
       "all of the optimizer's state moves, or none"},
      {"zero_optimization.offload_optimizer.nvme_path", {Kind::path}},
      {"zero_optimization.offload_optimizer.buffer_count", size, unneeded},
      {"zero_optimization.offload_optimizer.pipeline_read", flag, unneeded},
      {"zero_optimization.offload_optimizer.pipeline_write", flag, unneeded},
      {"zero_optimization.offload_optimizer.fast_init", flag, unneeded},
      {"zero_optimization.offload_optimizer.super_offload", flag, unneeded},
      {"zero_optimization.offload_optimizer.cpuadam_cores_perc", fraction, unneeded},
      {"zero_optimization.offload_param", block},
      {"zero_optimization.offload_param.device", one_of("none, cpu, nvme"), honoured,
       need::stage_3},
      {"zero_optimization.offload_param.pin_memory", flag},
      {"zero_optimization.offload_param.nvme_path", {Kind::path}},
      {"zero_optimization.offload_param.buffer_count", size, unneeded},
      {"zero_optimization.offload_param.buffer_size", size, unneeded},
      {"zero_optimization.offload_param.max_in_cpu", size, unneeded},
      {"zero_optimization.offload_gradient", block},
      {"zero_optimization.offload_gradient.device", one_of("none, cpu, nvme"), honoured,
       need::stage_2},
      {"zero_optimization.offload_gradient.nvme_path", {Kind::path}},
      {"aio", feature, unneeded},

      {"tensor_parallel", block},
      {"tensor_parallel.autotp_size", extent},
      {"tensor_parallel.tp_overlap_comm", flag, unused, {}, not_built},
      {"tensor_parallel.tp", feature, unused, {}, by_plan},
      {"tensor_parallel.preset_model", feature, unused, {}, by_plan},
      {"tensor_parallel.partition_config", feature, unused, {}, by_plan},
      {"tensor_parallel.injection_policy_tuple", feature, unused, {}, by_plan},
      {"tensor_parallel.dtype", feature, unneeded},
      {"tensor_parallel.keep_module_on_host", flag, unneeded},
      {"tensor_parallel.replace_with_kernel_inject", flag, unneeded},
      {"sequence_parallel_size", extent, refused, {}, "put those ranks on the mesh's cp axis"},
      {"pipeline", block},
      {"pipeline.stages", feature, unused, {}, by_mesh},
      {"pipeline.partition", feature, unused, {}, by_mesh},
      {"pipeline.seed_layers", flag, unneeded},
      {"pipeline.activation_checkpoint_interval", size, refused, need::pipeline,
       "the program chooses what is recomputed"},

      {"activation_checkpointing", block},
      {"activation_checkpointing.partition_activations", flag, refused, need::recompute_on_tp,
       "sequence parallelism splits the saved inputs instead"},
      {"activation_checkpointing.cpu_checkpointing", flag, refused, need::recompute,
       "saved inputs stay on the device"},
      {"activation_checkpointing.contiguous_memory_optimization", flag, unneeded},
      {"activation_checkpointing.number_checkpoints", size, unneeded},
      {"activation_checkpointing.synchronize_checkpoint_boundary", flag, unneeded},
      {"activation_checkpointing.profile", flag, unused, {}, no_monitor},

      {"wall_clock_breakdown", flag, unused, {}, no_monitor},
      {"memory_breakdown", flag, unused, {}, no_monitor},
      {"dump_state", flag, unused, {}, no_monitor},
      {"flops_profiler", feature, unused, {}, no_monitor},
      {"comms_logger", feature, unused, {}, no_monitor},
      {"tensorboard", block},
      {"tensorboard.enabled", flag},
      {"tensorboard.output_path", {Kind::path}},
      {"tensorboard.job_name", {Kind::path}},
      {"wandb", feature, unused, {}, no_monitor},
      {"comet", feature, unused, {}, no_monitor},
      {"csv_monitor", feature, unused, {}, no_monitor},
      {"checkpoint", feature, unused, {}, "it is for DeepSpeed's own checkpoints"},
      {"nebula", feature, unused, {}, "it is for DeepSpeed's own checkpoints"},
      {"autotuning", feature, unused, {}, not_built},
      {"compile", feature, unused, {}, not_built},
      {"hybrid_engine", feature, unused, {}, not_built},
      {"elasticity", feature, refused, {}, not_built},
      {"compression_training", feature, refused, {}, not_built},
      {"quantize_training", feature, refused, {}, not_built},
      {"sparse_attention", feature, refused, {}, not_built},
      {"progressive_layer_drop", feature, refused, {}, not_built},
      {"curriculum_learning", feature, refused, {}, not_built},
      {"data_efficiency", feature, refused, {}, not_built},
  };
  return keys;
}

struct OldName {
  std::string_view path, current;
  /// If set, the old key is a flag that stands for one of these two values.
  std::string_view if_true{}, if_false{};
};

inline constexpr OldName old_names[] = {
    {"bfloat16", "bf16"},
    {"fp32_allreduce", "communication_data_type", "fp32", "auto"},
    {"tensor_parallel.tensor_parallel", "tensor_parallel.tp"},
    {"allgather_size", "zero_optimization.allgather_bucket_size"},
    {"zero_optimization.cpu_offload", "zero_optimization.offload_optimizer.device", "cpu", "none"},
    {"zero_optimization.cpu_offload_param", "zero_optimization.offload_param.device", "cpu",
     "none"},
    {"zero_optimization.cpu_offload_params", "zero_optimization.offload_param.device", "cpu",
     "none"},
    {"zero_optimization.stage3_gather_fp16_weights_on_model_save",
     "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
};

/// All but the last name of a path: empty at the top level.
inline std::string_view parent_of(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

inline std::string_view name_of(std::string_view path) { return path.substr(path.rfind('.') + 1); }

/// Whether DeepSpeed itself fails on a key in this block that it does not know.
inline bool is_closed_block(std::string_view path) {
  constexpr std::string_view closed[] = {"fp16",
                                         "bf16",
                                         "optimizer.params",
                                         "scheduler.params",
                                         "zero_optimization",
                                         "zero_optimization.offload_optimizer",
                                         "zero_optimization.offload_param",
                                         "zero_optimization.offload_gradient",
                                         "tensor_parallel"};
  return std::ranges::count(closed, path) > 0;
}

/// Null if there is none. As in DeepSpeed, the prefix stage3_ may be left out.
inline const Key* find_key(std::string_view path) {
  const auto found = std::ranges::find_if(all_keys(), [&](const Key& key) {
    constexpr std::string_view prefix = "stage3_";
    const std::string_view name = name_of(key.path);
    return key.path == path ||
           (name.starts_with(prefix) && parent_of(key.path) == parent_of(path) &&
            name.substr(prefix.size()) == name_of(path));
  });
  return found != all_keys().end() ? &*found : nullptr;
}

}  // namespace zeropar::detail::ds
