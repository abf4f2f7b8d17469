#include "settings.hpp"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "zeropar/train/deepspeed.hpp"

namespace train {
namespace {

namespace ds = zeropar::deepspeed;
using zeropar::DType;
using zeropar::detail::concat;

constexpr const char* checkpoint_origin = "the checkpoint";

bool is_inherited(const ds::Config& config, std::string_view path) {
  const auto entry = config.entries().find(path);
  return entry != config.entries().end() && entry->second.origin == checkpoint_origin;
}

/// Nothing if the key is absent or "auto".
std::optional<double> number_at(const ds::Config& config, std::string_view path) {
  if (!config.has(path)) return std::nullopt;
  return zeropar::detail::ds::as_number(config.entries().at(path).value);
}

bool is_on(const ds::Config& config, std::string_view path) {
  return config.has(path) && zeropar::detail::ds::as_flag(config.entries().at(path).value) == true;
}

/// Whether the config's 16-bit dtype, if it has one, is fp16.
bool asks_for_fp16(const ds::Config& config) {
  if (is_on(config, "fp16.enabled") || is_on(config, "amp.enabled")) return true;
  if (is_on(config, "bf16.enabled") || !is_on(config, "torch_autocast.enabled")) return false;
  constexpr const char* dtype = "torch_autocast.dtype";
  return !config.has(dtype) ||
         zeropar::detail::ds::as_dtype(config.entries().at(dtype).value) != DType::bf16;
}

void set_precision(ds::Config& config, DType dtype, bool autocast) {
  const auto enable = [&](const char* block, bool on) {
    config.set(concat(block, ".enabled"), on ? "true" : "false", "--precision");
  };
  config.erase("amp");
  config.erase("torch_autocast");
  config.erase("data_types.param_dtype");
  enable("fp16", !autocast && dtype == DType::fp16);
  enable("bf16", !autocast && dtype == DType::bf16);
  if (!autocast) return;
  enable("torch_autocast", true);
  config.set("torch_autocast.dtype", to_string(dtype), "--amp");
}

/// Takes out of the file and the checkpoint what would undo a flag.
void make_way(ds::Config& config, const Flags& flags) {
  if (flags.has_key("--micro-batch") && flags.has_key("--accum")) config.erase("train_batch_size");
  if (flags.has_key("--lr")) config.set("scheduler.params.warmup_max_lr", "auto");
  if (flags.has_key("--decay")) {
    for (const char* name :
         {"type", "params.warmup_type", "params.warmup_min_lr", "params.warmup_max_lr",
          "params.warmup_min_ratio", "params.cos_min_ratio"})
      config.erase(concat("scheduler.", name));
  }
  if ((flags.has_key("--decay") || flags.has_key("--warmup")) && !config.has("scheduler.type"))
    config.set("scheduler.type", "LinearWarmup");
  const auto names_muon = [](const KeyFlag& key) {
    return key.flag == "--optimizer" && key.value == "muon";
  };
  if (std::ranges::any_of(flags.keys, names_muon) && !config.has("optimizer.params.adjust_lr_fn"))
    config.set("optimizer.params.adjust_lr_fn", "match_rms_adamw", "--optimizer");
}

/// The folder of the file or the checkpoint, if that keeps state on a disk, as JSON.
std::string disk_folder_of(const ds::Config& config) {
  for (const char* part : offloadable) {
    const std::string block = concat("zero_optimization.offload_", part);
    if (config.has(block + ".device") && config.has(block + ".nvme_path") &&
        zeropar::detail::ds::as_word(config.entries().at(block + ".device").value) == "nvme")
      return boost::json::serialize(config.entries().at(block + ".nvme_path").value);
  }
  return "";
}

/// All that is offloaded then goes to the disk. --offload alone keeps an `earlier` folder, since a
/// model that needed one would not fit in memory.
void apply_offload_path(ds::Config& config, const Flags& flags, const std::string& earlier) {
  const bool is_named = !flags.offload_path.empty();
  if (!is_named && (earlier.empty() || !flags.has_key("--offload"))) return;
  const std::string folder = is_named ? boost::json::serialize(boost::json::value(
                                            std::filesystem::absolute(flags.offload_path).string()))
                                      : earlier;
  bool is_used = false;
  for (const char* part : offloadable) {
    const std::string block = concat("zero_optimization.offload_", part);
    const auto device = config.entries().find(block + ".device");
    if (!config.has(block + ".device") ||
        zeropar::detail::ds::as_word(device->second.value) == "none")
      continue;
    config.set(block + ".device", "nvme", std::string(device->second.origin));
    config.set(block + ".nvme_path", folder, "--offload-path");
    is_used = true;
  }
  if (is_named && !is_used)
    throw std::runtime_error("--offload-path requires --offload (see --help)");
}

void apply_precision_flags(ds::Config& config, const Flags& flags) {
  if (flags.autocast && flags.precision == DType::fp32)
    throw std::runtime_error("--amp needs --precision bf16 or fp16, not fp32");
  if (flags.autocast == true && flags.fp8)
    throw std::runtime_error("--amp O1 needs --precision bf16 or fp16, not fp8");
  if (flags.precision || flags.autocast == true) config.erase("fp8");
  if (flags.fp8) config.set("fp8.enabled", "true", "--precision");
  if (!flags.autocast && !flags.precision) return;
  ds::Config overridden = config;
  for (const std::string& assignment : flags.overrides) overridden.assign(assignment);
  const DType dtype =
      flags.precision.value_or(asks_for_fp16(overridden) ? DType::fp16 : DType::bf16);
  constexpr const char* autocast = "torch_autocast.enabled";
  const bool ran_with_autocast = is_inherited(config, autocast) && is_on(config, autocast);
  set_precision(config, dtype,
                flags.autocast.value_or(ran_with_autocast && dtype != DType::fp32 && !flags.fp8));
}

/// A resumed run keeps its global batch under any mesh and micro-batch that can, by changing the
/// number of micro-batches. Naming that number, or the global batch itself, changes it.
void fit_batch(ds::Config& config, Index dp) {
  constexpr const char* total_key = "train_batch_size";
  constexpr const char* micro_key = "train_micro_batch_size_per_gpu";
  constexpr const char* count_key = "gradient_accumulation_steps";
  const bool count_named = !is_inherited(config, count_key);
  const bool micro_named = !is_inherited(config, micro_key);
  const bool total_named = !is_inherited(config, total_key);
  if (count_named) {
    if (!total_named) config.erase(total_key);
    if (total_named && !micro_named && config.has(total_key)) config.erase(micro_key);
    return;
  }
  const auto whole = [&](const char* key) {
    return static_cast<Index>(std::clamp(number_at(config, key).value_or(1.0), 1.0, 0x1p53));
  };
  const Index total = whole(total_key);
  Index micro = whole(micro_key);
  if (!micro_named && total % dp == 0) {
    micro = std::gcd(micro, total / dp);
    config.set(micro_key, concat(micro), checkpoint_origin);
  }
  if (total_named || (total % dp == 0 && total / dp % micro == 0)) return config.erase(count_key);
  if (micro_named) return config.erase(total_key);
  throw std::runtime_error(concat("the run's global batch of ", total, " cannot be shared by dp=",
                                  dp, "; name another with --micro-batch and --accum"));
}

/// Takes out of the checkpoint's settings what would undo one that has been named since.
void let_named_win(ds::Config& config, const Flags& flags) {
  fit_batch(config, flags.mesh.dp);
  const auto precisions = {"fp16.enabled", "bf16.enabled", "torch_autocast.enabled", "amp.enabled"};
  const bool chosen = std::ranges::any_of(precisions, [&](const char* key) {
    return is_on(config, key) && !is_inherited(config, key);
  });
  for (const char* key : precisions) {
    if (chosen && is_inherited(config, key)) config.erase(key);
  }
  constexpr const char* peak = "scheduler.params.warmup_max_lr";
  constexpr const char* lr = "optimizer.params.lr";
  const auto earlier = flags.settings.find(lr);
  if (is_inherited(config, peak) && earlier != flags.settings.end() &&
      concat(number_at(config, lr).value_or(0.0)) != earlier->second)
    config.set(peak, "auto");
}

ds::Config overlaid(const Flags& flags) {
  ds::Config config;
  for (const auto& [path, value] : flags.settings) config.set(path, value, checkpoint_origin);
  if (!flags.config.empty()) config.overlay(ds::Config::read(flags.config));
  make_way(config, flags);
  const std::string disk = disk_folder_of(config);
  for (const KeyFlag& key : flags.keys) config.set(key.path, key.value, key.flag);
  apply_precision_flags(config, flags);
  apply_offload_path(config, flags, disk);
  for (const std::string& assignment : flags.overrides) config.assign(assignment);
  return config;
}

ds::Config layered(const Flags& flags) {
  ds::Config config = overlaid(flags);
  if (!flags.settings.empty()) let_named_win(config, flags);
  // DeepSpeed's own default knows nothing of the weights.
  if (!config.has("optimizer.params.lr")) config.set("optimizer.params.lr", "auto");
  return config;
}

/// A file serves many runs, so a key with no effect is only a warning. A flag was typed for this
/// run. What a checkpoint's run needed and this one does not is simply gone.
void review_idle_keys(const ds::Config& config, const Flags& flags, ds::Settings& settings) {
  for (const ds::Warning& warning : settings.warnings) {
    const auto entry = config.entries().find(warning.path);
    if (entry != config.entries().end() && flags.has_key(entry->second.origin))
      throw std::runtime_error(warning.message);
  }
  std::erase_if(settings.warnings,
                [&](const ds::Warning& warning) { return is_inherited(config, warning.path); });
}

}  // namespace

int tp_of(const Flags& flags) {
  const double given = number_at(overlaid(flags), "tensor_parallel.autotp_size").value_or(0.0);
  return given >= 1.0 && given <= zeropar::Mesh::max_ranks ? static_cast<int>(given)
                                                           : flags.mesh.tp;
}

ResolvedSettings resolve_settings(const Flags& flags, const ds::Caller& caller) {
  const ds::Config config = layered(flags);
  constexpr const char* length_key = "scheduler.params.total_num_steps";
  const std::optional<double> length = number_at(config, length_key);
  ResolvedSettings settings{resolve(config, caller), !length};
  if (length && is_inherited(config, length_key))
    settings.inherited_decay_end = static_cast<Index>(*length);
  review_idle_keys(config, flags, settings);
  return settings;
}

}  // namespace train
