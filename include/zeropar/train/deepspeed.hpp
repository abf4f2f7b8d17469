#pragma once

// This header turns a DeepSpeed config into an engine's settings. See docs/deepspeed.md.

#include <filesystem>
#include <optional>
#include <string>

#include "zeropar/train/deepspeed/optimizer.hpp"
#include "zeropar/train/deepspeed/policies.hpp"
#include "zeropar/train/deepspeed/precision.hpp"
#include "zeropar/train/deepspeed/zero.hpp"

namespace zeropar {
namespace detail::ds {

inline Mesh resolve_mesh(Worksheet& sheet, Mesh mesh) {
  constexpr const char* path = "tensor_parallel.autotp_size";
  if (const Index tp = sheet.given<Index>(path).value_or(0); tp > 0) {
    require(mesh.tp == 1 || mesh.tp == tp, sheet.cite(path), " contradicts the mesh ", mesh);
    mesh.tp = static_cast<int>(tp);
  }
  mesh.validate();
  if (mesh.tp > 1) sheet.write(path, mesh.tp);
  return mesh;
}

/// Any two of the three sizes give the third. Only the dp axis has different samples.
inline void resolve_batch(Worksheet& sheet, const deepspeed::Caller& caller,
                          deepspeed::Settings& settings) {
  constexpr const char* total_key = "train_batch_size";
  constexpr const char* micro_key = "train_micro_batch_size_per_gpu";
  constexpr const char* count_key = "gradient_accumulation_steps";
  const std::optional<Index> total = sheet.given<Index>(total_key);
  const auto known = [&](const char* path, std::optional<Index> callers) {
    if (sheet.find(path) == nullptr && (sheet.is_open(path) || !total)) return callers;
    return sheet.given<Index>(path);
  };
  const std::optional<Index> given_micro = known(micro_key, caller.micro_batch);
  const std::optional<Index> given_count = known(count_key, caller.micro_batches);
  const Index dp = settings.mesh.dp;
  const auto rest = [&](Index factor) {
    return std::max<Index>(1, total.value_or(0) / dp / std::max<Index>(1, factor));
  };
  const Index count = given_count.value_or(given_micro ? rest(*given_micro) : 1);
  const Index micro = given_micro.value_or(rest(count));
  sheet.write(micro_key, micro);
  sheet.write(count_key, count);
  constexpr auto most = static_cast<Index>(max_batch_factor);
  require(std::min(micro, count) >= 1 && std::max(micro, count) <= most, sheet.cite(micro_key),
          " and ", sheet.cite(count_key), " must be from 1 to ", most);

  settings.micro_batch = micro;
  settings.options.micro_batches = static_cast<int>(count);
  settings.global_batch = sheet.decide(total_key, micro * count * dp);
  require(settings.global_batch == micro * count * dp, sheet.cite(total_key), ", but ",
          sheet.cite(micro_key), " x ", sheet.cite(count_key), " x ", dp,
          " data-parallel ranks is ", micro * count * dp);
}

inline deepspeed::Settings resolve_sheet(Worksheet& sheet, const deepspeed::Caller& caller) {
  deepspeed::Settings settings;
  EngineOptions& options = settings.options;
  options = caller.options;
  settings.mesh = resolve_mesh(sheet, caller.mesh);
  options.zero_stage = ZeroBlock(sheet, options.zero).resolve(caller);
  resolve_precision(sheet, caller, settings);
  resolve_batch(sheet, caller, settings);
  settings.optimizer = OptimizerBlock(sheet, caller).resolve();
  options.lr_schedule = SchedulerBlock(sheet, caller, settings.global_batch).resolve();
  options.clip = static_cast<float>(sheet.decide("gradient_clipping", 1.0, caller.clip));
  settings.steps_per_print = sheet.given<Index>("steps_per_print");
  if (sheet.given<bool>("tensorboard.enabled").value_or(false)) {
    const auto folder = sheet.given<std::string>("tensorboard.output_path").value_or("");
    const auto job = sheet.given<std::string>("tensorboard.job_name").value_or("DeepSpeedJobName");
    settings.tensorboard = std::filesystem::path(folder.empty() ? "runs" : folder) / job;
  }

  const bool recomputes = sheet.provide(need::recompute, options.recompute.region.has_value());
  sheet.provide(need::recompute_on_tp, recomputes && settings.mesh.tp > 1);
  sheet.provide(need::pipeline, settings.mesh.pp > 1);
  settings.warnings = sheet.review();
  settings.json = sheet.json();
  settings.values = sheet.values();
  return settings;
}

}  // namespace detail::ds

namespace deepspeed {

/// Resolves a DeepSpeed config into settings for an engine. It needs no rank, so call it before
/// `launch`.
///
/// Throws on a value of the wrong type, a key that DeepSpeed would refuse, a contradiction, or an
/// unsupported setting that would change the results or the memory needed.
inline Settings resolve(const Config& config, const Caller& caller = {}) {
  detail::ds::Worksheet sheet(config);
  Settings settings;
  try {
    settings = detail::ds::resolve_sheet(sheet, caller);
  } catch (const Error&) {
    sheet.throw_refusals();  // A refused value may be the cause.
    throw;
  }
  sheet.throw_refusals();
  return settings;
}

}  // namespace deepspeed
}  // namespace zeropar
