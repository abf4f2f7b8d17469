#include "resumption.hpp"

#include <filesystem>
#include <stdexcept>

#include "zeropar/comm/process/place.hpp"
#include "zeropar/train/checkpoints.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
namespace zp = zeropar;
using zp::detail::concat;

bool is_same_place(const std::string& a, const std::string& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

/// A new run from a checkpoint's weights takes only what those weights mean.
Run model_of(const Run& stored) {
  Run run;
  run.model = stored.model;
  run.teacher = stored.teacher;
  run.distill = stored.distill;
  run.experts = stored.experts;
  run.layout.lora = stored.layout.lora;
  return run;
}

/// Settings that were chosen for one mesh need not fit another.
void forget_layout(Run& run) {
  run.mesh = {};
  run.sequence_parallel = false;
  run.layout.pipeline = {};
  run.layout.context = zp::ContextMode::ring;
  run.split_after.clear();
  run.settings.erase("zero_optimization.mics_shard_size");
  run.settings.erase("zero_optimization.zero_hpz_partition_size");
}

bool names_another_mesh(const Flags& given, const zp::Mesh& stored) {
  zp::Mesh named = given.mesh;
  for (const KeyFlag& key : given.keys) {
    if (key.flag == "--mesh") named.tp = std::stoi(key.value);
  }
  return given.names("--mesh") && concat(named) != concat(stored);
}

/// A command that takes no step may run on any machine, and needs none of the run's data.
void forget_training(Run& run, const Flags& given, int (*gpus)()) {
  const auto launched = zp::detail::process_place();
  const int ranks = run.mesh.size();
  const bool fits =
      launched ? launched->size == ranks : given.machine.backend != "cpu" && gpus() >= ranks;
  if (!fits) forget_layout(run);
  run.machine = {};
  run.data.clear();
  if (given.names("--export")) run.eval_data.clear();
  run.settings.erase("train_batch_size");
}

/// A run that goes on to its own end keeps all its outputs. One that is extended, or branches off
/// an earlier checkpoint or a copy, must not change the first one's results unasked; but if the
/// command names no output at all, it saves beside its checkpoint.
Outputs outputs_of(const Run& stored, const Flags& given, const std::string& checkpoint,
                   Index step) {
  if (given.steps == 0) return {};
  const std::string home = fs::canonical(checkpoint).parent_path();
  const std::vector<std::string> neighbours = zp::detail::CheckpointFolder(home).checkpoints();
  const bool among_them = std::ranges::any_of(
      neighbours, [&](const std::string& path) { return is_same_place(path, checkpoint); });
  const bool names_output = given.names("--save") || given.names("--export") ||
                            given.names("--metrics") || given.names("--tensorboard");
  const bool same_length = (!given.steps && !given.epochs) ||
                           (given.steps == stored.steps && given.epochs == stored.epochs);
  const bool continues = among_them && is_same_place(neighbours.back(), checkpoint) &&
                         (step < stored.last_step || same_length);
  Outputs outputs;
  outputs.save = given.names("--save")                        ? given.outputs.save
                 : among_them && (continues || !names_output) ? home
                                                              : "";
  if (!is_same_place(outputs.save, stored.outputs.save)) return outputs;
  outputs.keep = stored.outputs.keep;
  outputs.copy_to = stored.outputs.copy_to;
  if (!continues && names_output) return outputs;
  Outputs all = stored.outputs;
  if (!continues ||
      (given.names("--export") && !is_same_place(given.outputs.export_to, all.export_to))) {
    all.export_to.clear();
    all.export_merged = false;
    all.export_dtype.reset();
  }
  return all;
}

Run inherited(const Run& stored, const Flags& given, const std::string& checkpoint, Index step,
              int (*gpus)()) {
  Run run = stored;
  if (given.steps || given.epochs) run.steps = run.epochs = std::nullopt;
  if (run.decay_follows_length) run.settings.erase("scheduler.params.total_num_steps");
  if (names_another_mesh(given, stored.mesh)) forget_layout(run);
  if (given.names("--schedule")) run.layout.pipeline.chunks_per_stage.reset();
  if (given.names("--backend") && given.machine.backend != stored.machine.backend) run.machine = {};
  if (given.steps == 0) forget_training(run, given, gpus);
  run.outputs = outputs_of(stored, given, checkpoint, step);
  return run;
}

/// A checkpoint of format 1 does not hold these, and their defaults would give another function.
void require_named_function(const Flags& flags, const zp::detail::Manifest& manifest) {
  const auto require = [&](bool needed, const char* key, const char* example) {
    if (!needed || flags.names(key)) return;
    throw std::runtime_error(concat(flags.resume, " is of format 1, which does not store ", key,
                                    "; name the value that the run had, as in ", example));
  };
  const bool has_factors = std::ranges::any_of(manifest.parameters, [](const auto& entry) {
    return entry.first.ends_with(".lora_A.weight");
  });
  require(has_factors && flags.names("--lora"), "--lora alpha", "--lora r=8,alpha=8");
  require(flags.names("--experts"), "--experts gate", "--experts 8,gate=gshard");
}

}  // namespace

std::optional<Resumption> read_command(int argc, const char* const* argv, int (*gpus)()) {
  std::optional<Flags> given = parse_flags(argc, argv);
  if (!given) return std::nullopt;
  const bool restarts = given->auto_resume && zp::find_checkpoint(given->outputs.save);
  const std::string path = restarts ? given->outputs.save : given->resume;
  if (path.empty()) return Resumption{*given, std::nullopt};

  const std::string checkpoint = zp::detail::require_checkpoint(path);
  const auto manifest = zp::detail::ManifestParser::read(checkpoint + zp::detail::manifest_name);
  const bool weights_only = given->weights_only && !restarts;
  Resumption resumption{*given, std::nullopt};
  Flags& flags = resumption.flags;
  // A program other than this one may have saved it, with a description of its own or none.
  if (manifest.description.contains("model.config")) {
    const Run stored = from_texts(manifest.description, checkpoint);
    if (!weights_only) resumption.earlier = stored;
    flags = *parse_flags(argc, argv, Program::train,
                         weights_only
                             ? model_of(stored)
                             : inherited(stored, *given, checkpoint, manifest.position.step, gpus));
  }
  flags.resume = checkpoint;
  flags.weights_only = weights_only;
  if (restarts) {
    flags.reset_data = false;
    flags.start_sample.reset();
  }
  if (manifest.format == 1) require_named_function(flags, manifest);
  return resumption;
}

std::vector<std::string> changes(const Run& earlier, const Run& now) {
  Texts before = to_texts(earlier);
  Texts after = to_texts(now);
  for (const auto& entry : before) after.try_emplace(entry.first, "none");
  std::vector<std::string> lines;
  for (const auto& [name, value] : after) {
    // Such keys come and go with the one that makes them matter, which has a line of its own.
    const bool is_key = name.starts_with("settings.");
    if (is_key && (!before.contains(name) || value == "none")) continue;
    if (name.starts_with("outputs.") || name.ends_with(".config") || name == "last_step") continue;
    const std::string old = before.contains(name) ? before[name] : "none";
    if (old != value)
      lines.push_back(concat(is_key ? name.substr(name.find('.') + 1) : name, " changes from ",
                             old.empty() ? "none" : old, " to ", value.empty() ? "none" : value));
  }
  return lines;
}

}  // namespace train
