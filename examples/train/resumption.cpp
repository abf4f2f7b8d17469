#include "resumption.hpp"

#include <unistd.h>

#include <filesystem>
#include <stdexcept>

#include "zeropar/huggingface/export_owner.hpp"
#include "zeropar/io/json_text.hpp"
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
  if (const auto place = given.launcher(); place && !given.names("--mesh dp"))
    named.dp = place->size / named.tp / named.pp / named.cp;
  return given.names("--mesh") && concat(named) != concat(stored);
}

/// A command that takes no step may run on any machine, and needs only its validation data.
void forget_training(Run& run, const Flags& given, int (*gpus)()) {
  const auto launched = given.launcher();
  const int ranks = run.mesh.size();
  const bool fits =
      launched ? launched->size == ranks : given.machine.backend != "cpu" && gpus() >= ranks;
  if (!fits) forget_layout(run);
  run.machine = {};
  if (given.names("--export")) {
    run.eval_data.clear();
    run.eval_split = 0.0;
  }
  if (run.eval_split == 0.0 && !given.names("--eval-split")) run.data.clear();
  run.settings.erase("train_batch_size");
}

std::string new_branch_in(const std::string& home) {
  int number = 1;
  while (fs::exists(concat(home, "/branch-", number))) ++number;
  return concat(home, "/branch-", number);
}

/// The rules are in docs/train.md. They keep a run's work, but let no branch off an older
/// checkpoint or a copy change the first run's results.
Outputs outputs_of(const Run& stored, const Flags& given, const std::string& checkpoint,
                   Index step) {
  if (given.steps == 0) return {};
  const Outputs& had = stored.outputs;
  const std::string home = fs::canonical(checkpoint).parent_path();
  const std::vector<std::string> neighbours = zp::detail::CheckpointFolder(home).checkpoints();
  const auto is_resumed = [&](const std::string& path) { return is_same_place(path, checkpoint); };
  const bool can_save =
      std::ranges::any_of(neighbours, is_resumed) && ::access(home.c_str(), W_OK) == 0;
  const bool in_place = can_save && is_resumed(neighbours.back()) &&
                        (is_same_place(home, had.save) || !fs::exists(had.save));
  const bool same_length = (!given.steps && !given.epochs) ||
                           (given.steps == stored.steps && given.epochs == stored.epochs);
  const bool continues = in_place && (step < stored.last_step || same_length);
  const auto names_new_log = [&](const char* flag, std::string Outputs::* log) {
    return given.names(flag) && !is_same_place(given.outputs.*log, had.*log);
  };
  const bool is_side_run = !continues && !given.names("--save") && !given.names("--export") &&
                           (names_new_log("--metrics", &Outputs::metrics) ||
                            names_new_log("--tensorboard", &Outputs::tensorboard));
  if (is_side_run) return can_save ? Outputs{new_branch_in(home), "", had.keep} : Outputs{};

  Outputs outputs = had;
  outputs.save = given.names("--save") ? given.outputs.save : can_save ? home : "";
  if (is_same_place(outputs.save, had.copy_to)) outputs.keep = 0;
  if (!in_place || is_same_place(outputs.save, had.copy_to)) outputs.copy_to.clear();
  if (!in_place) outputs.metrics = outputs.tensorboard = "";
  const bool awaits_export =
      same_length && !fs::exists(fs::path(had.export_to) / zp::detail::export_record_name);
  const bool exports_there = given.names("--export")
                                 ? is_same_place(given.outputs.export_to, had.export_to)
                                 : continues || awaits_export;
  if (!exports_there) {
    outputs.export_to = outputs.replaces = "";
    outputs.export_merged = false;
    outputs.export_dtype.reset();
  }
  return outputs;
}

/// A model's config is compared key by key.
Texts comparable_texts(const Run& run) {
  Texts texts = to_texts(run);
  for (const std::string model : {"model.", "teacher."}) {
    const std::string config = texts.extract(model + "config").mapped();
    if (config.empty()) continue;
    for (const auto& member : zp::detail::parse_json_object(config, "a model's config"))
      texts[model + std::string(member.key())] = zp::detail::json_lines(member.value());
  }
  for (const char* derived : {"last_step", "outputs.replaces", "decay_follows_length"})
    texts.erase(derived);
  std::erase_if(texts, [](const auto& entry) { return entry.first.starts_with("experts."); });
  return texts;
}

Run inherited(const Run& stored, const Flags& given, const std::string& checkpoint, Index step,
              int (*gpus)()) {
  Run run = stored;
  if (given.steps || given.epochs) run.steps = run.epochs = std::nullopt;
  if (run.decay_follows_length) run.settings.erase("scheduler.params.total_num_steps");
  if (names_another_mesh(given, stored.mesh)) forget_layout(run);
  if (given.names("--schedule")) run.layout.pipeline.chunks_per_stage.reset();
  if (given.names("--backend") && given.machine.backend != stored.machine.backend) run.machine = {};
  // New data decides its packing anew.
  if (given.names("--data") && (given.reset_data || given.start_sample)) run.packing.reset();
  if (given.names("--eval-data")) run.eval_split = 0.0;
  if (given.names("--eval-split")) run.eval_data.clear();
  if (given.steps == 0) forget_training(run, given, gpus);
  run.outputs = outputs_of(stored, given, checkpoint, step);
  return run;
}

void refuse_other_start(const Flags& given, const Run& stored, const std::string& checkpoint) {
  if (given.names("--teacher") && stored.teacher.name.empty()) {
    throw std::runtime_error(concat("the run of ", checkpoint,
                                    " has no teacher; export its model with --steps 0 --export "
                                    "DIR, and start a new run with --model DIR --teacher"));
  }
  if (given.names("--dpo") && !stored.dpo && !given.weights_only) {
    throw std::runtime_error(concat("the run of ", checkpoint,
                                    " is not one of DPO; start a new run from its weights with "
                                    "--weights-only"));
  }
  if (given.from_scratch && !stored.from_scratch)
    throw std::runtime_error(
        concat("--from-scratch cannot start from the weights of ", checkpoint));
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
  require(has_factors && flags.names("--lora"), "--lora alpha",
          "alpha=8, with rslora if it had that");
  require(flags.names("--experts"), "--experts gate", "gate=gshard");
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
    refuse_other_start(*given, stored, checkpoint);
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
  // Format 1 counts its place in the data in samples of a stream.
  if (manifest.format == 1 && !weights_only && !flags.packing) flags.packing = Packing::stream;
  return resumption;
}

std::vector<std::string> changes(const Run& earlier, const Run& now) {
  Texts before = comparable_texts(earlier);
  Texts after = comparable_texts(now);
  // A run lists these keys only while they are on.
  for (const auto& [key, off] : {std::pair{"fp8.enabled", "false"},
                                 {"data_types.state_dtype", "\"fp32\""},
                                 {"zero_optimization.offload_gradient.device", "\"none\""}}) {
    for (Texts* texts : {&before, &after}) texts->try_emplace(concat("settings.", key), off);
  }
  for (const auto& entry : before) after.try_emplace(entry.first, "none");
  std::vector<std::string> lines;
  for (const auto& [name, value] : after) {
    // Such keys come and go with the one that makes them matter, which has a line of its own.
    const bool is_key = name.starts_with("settings.");
    const bool comes_or_goes = !before.contains(name) || value == "none";
    if (is_key && comes_or_goes && !name.starts_with("settings.scheduler.")) continue;
    const std::string old = before.contains(name) ? before[name] : "none";
    if (old != value)
      lines.push_back(concat(is_key ? name.substr(name.find('.') + 1) : name, " changes from ",
                             old.empty() ? "none" : old, " to ", value.empty() ? "none" : value));
  }
  return lines;
}

}  // namespace train
