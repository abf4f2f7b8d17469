#include <cstdio>

#include "../train/settings.hpp"
#include "answer.hpp"
#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/train/planner/hardware_file.hpp"

namespace plan {

using zp::detail::concat;
using zp::detail::require;

namespace {

/// Those of dp alone; or of one rank, if a config's batch is too small for that.
zp::deepspeed::Settings settings_to_search_from(train::Flags flags, zp::deepspeed::Caller caller) {
  if (flags.has_key("--offload") && !flags.has_key("--zero"))
    flags.keys.push_back({"--ranks", "zero_optimization.stage", "3"});
  try {
    caller.mesh.dp = *flags.plan->ranks;
    return train::resolve_settings(flags, caller);
  } catch (const zp::Error&) {
    caller.mesh.dp = 1;
    return train::resolve_settings(flags, caller);
  }
}

}  // namespace

Question::Question(const train::Flags& requested, const std::optional<zp::Hardware>& known)
    : Design(requested), hardware(known), on_cpu(flags.machine.backend == "cpu") {
  const train::PlanFlags& own = *flags.plan;
  if (!known && (!own.hardware.empty() || !on_cpu))
    hardware = zp::read_hardware(own.hardware.empty() ? "h100" : own.hardware);
  if (hardware) {
    require(flags.machine.backend.empty() || on_cpu == hardware->is_cpu, "--backend ",
            flags.machine.backend, " does not fit the hardware ", hardware->name);
    on_cpu = hardware->is_cpu;
    hardware->memory = *memory();
  }
  require(hardware || !own.ranks, "a search on the CPU needs --hardware; --calibrate writes one");
  require(flags.threads == 0,
          "--threads is for --calibrate; a plan takes its rates from --hardware");

  zp::deepspeed::Caller defaults =
      caller(!on_cpu || zp::Cpu::prefers_bf16() ? zp::DType::bf16 : zp::DType::fp32);
  defaults.total_steps = flags.steps.value_or(100);
  settings = own.ranks ? settings_to_search_from(flags, defaults)
                       : train::resolve_settings(flags, defaults);
  if (known) return;  // train gives these warnings itself.
  std::vector<std::string> warnings;
  warnings.reserve(settings.warnings.size());
  for (const zp::deepspeed::Warning& warning : settings.warnings)
    warnings.push_back(warning.message);
  model.check_length(flags.seq, warnings);
  if (teacher) teacher->check_length(flags.seq, warnings);
  for (const std::string& warning : warnings)
    std::fprintf(stderr, "plan: warning: %s\n", warning.c_str());
}

std::optional<double> Question::memory() const {
  if (flags.plan->memory) return *flags.plan->memory * 0x1p30;
  return hardware ? std::optional(hardware->memory) : std::nullopt;
}

std::string Question::model_name() const {
  return flags.model.name.empty() ? "llama-tiny" : flags.model.name;
}

bool Question::splits_sequence(const zp::LayoutChoice& choice) const {
  return flags.plan->ranks ? choice.mesh.tp > 1 : flags.sequence_parallel;
}

std::string Question::flags_of(const zp::LayoutChoice& choice) const {
  const zp::ZeroOptions& zero = settings.options.zero;
  std::string offloaded;
  const std::array moves{zero.offload_optimizer, zero.offload_parameters, zero.offload_gradients};
  for (std::size_t i = 0; i < moves.size(); ++i)
    offloaded +=
        moves[i] ? concat(offloaded.empty() ? " --offload " : ",", train::offloadable[i]) : "";
  const std::optional<int> chunks = settings.options.pipeline.chunks_per_stage;
  return concat(
      "--mesh ", choice.mesh, " --zero ", choice.zero_stage, " --micro-batch ", choice.micro_batch,
      " --accum ", choice.micro_batches, splits_sequence(choice) ? " --sequence-parallel" : "",
      choice.recompute != zp::Region::none ? concat(" --recompute ", choice.recompute) : "",
      choice.mesh.pp > 1 ? concat(" --schedule ", choice.schedule) : "",
      choice.mesh.pp > 1 && chunks ? concat(" --chunks ", *chunks) : "", offloaded,
      flags.offload_path.empty() ? "" : " --offload-path " + flags.offload_path);
}

std::string Question::policy_of(const zp::LayoutChoice& choice) const {
  const auto precision = [](zp::DType dtype) {
    return concat("zp::", zp::detail::traits_of(dtype).policy);
  };
  const std::array<std::string, 4> schedules{
      "GPipe", "OneFOneB",
      concat("Interleaved<", settings.options.pipeline.chunks_per_stage.value_or(2), ">"),
      "ZeroBubble"};
  const zp::ZeroOptions& zero = settings.options.zero;
  return concat(
      "zp::Policy<zp::Zero<", choice.zero_stage, ">, ",
      settings.products != settings.compute
          ? concat("zp::Autocast<", precision(settings.products), ">")
      : settings.options.fp8 ? "zp::Fp8"
                             : precision(settings.compute),
      ", zp::Accumulate<", choice.micro_batches, ">",
      choice.mesh.pp > 1 ? ", zp::" + schedules[static_cast<std::size_t>(choice.schedule)] : "",
      choice.recompute != zp::Region::none
          ? concat(", zp::Recompute<zp::Region::", choice.recompute, ">")
          : "",
      zero.offload_optimizer ? ", zp::OffloadOptimizer" : "",
      zero.offload_parameters ? ", zp::OffloadParameters" : "",
      zero.offload_gradients ? ", zp::OffloadGradients" : "",
      zero.state_dtype == zp::DType::bf16 ? ", zp::Bf16Moments" : "", ">");
}

}  // namespace plan
