#pragma once

// A run's weights before its first step and after its last.

#include <array>
#include <cstdio>

#include "job.hpp"
#include "zeropar/zeropar.hpp"

namespace train {

/// Those of a new run. The trainer loads a resumed one's.
template <zeropar::Backend B>
void load_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  const Flags& flags = job.flags;
  if (job.exports_adapter()) zeropar::check_adapter_export(engine, job.exporting);
  for (const auto& layer : engine.adapted_layers()) {
    if (flags.outputs.export_merged) zeropar::detail::require_bias_to_merge_into(layer);
  }
  if (!job.training.resume_from.empty()) return;
  if (flags.weights_only) zeropar::load_checkpoint(engine, flags.resume, zeropar::Restore::weights);
  for (const ModelSource* source : std::array{&job.model, job.teacher ? &*job.teacher : nullptr}) {
    if (source == nullptr || !source->weights) continue;
    zeropar::detail::FolderWeights<B>(engine, source->config, source->weights->path(),
                                      source->prefix, source->weights)
        .load_into(engine, source->prefix);
  }
  engine.finish_loading();
  for (const auto& [name, file] : flags.tensors)
    engine.assign(job.model.prefix + name, zeropar::read_npy(file));
  if (!flags.adapter.empty()) zeropar::load_adapter(engine, flags.adapter, job.model.prefix);
  zeropar::start_pissa(engine);
  if (flags.dpo) zeropar::take_reference(engine);
}

/// A resumed run has its weights from the checkpoint, so a folder that `flag` names must be the one
/// that they came from.
template <zeropar::Backend B>
void require_start(const Job& job, zeropar::ShardedModel<B>& engine, const ModelSource& source,
                   const char* flag, bool matters) {
  namespace detail = zeropar::detail;
  const std::string& folder = source.folder;
  const auto& start = detail::StateAccess::of(engine).lineage().start;
  const auto found = start.find(source.prefix);
  const bool compares = matters && !job.training.resume_from.empty() && found != start.end() &&
                        !folder.empty() && zeropar::Safetensors::found_in(folder);
  if (engine.rank().first_text(compares ? "yes" : "", "the model's folder").empty()) return;
  const bool teaches = &source != &job.model;
  if (!teaches && !found->second.starts_with("the weights")) return;
  const detail::FolderWeights<B> weights(engine, source.config, folder, source.prefix);
  detail::require(found->second.starts_with(weights.identity()), folder,
                  " does not hold the model that this run started from; name that model with ",
                  flag,
                  teaches ? ", or start a new run with --weights-only"
                          : ", or a folder that has only its config and tokenizer");
}

/// Once the run knows which it is: all that would otherwise fail after training.
template <zeropar::Backend B>
void check_outputs(const Job& job, zeropar::ShardedModel<B>& engine) {
  namespace detail = zeropar::detail;
  const Outputs& outputs = job.flags.outputs;
  engine.rank().all_or_none("checking the folder of copies", [&] {
    if (engine.rank().index() == 0 && detail::is_folder(outputs.copy_to))
      detail::require_own_folder(outputs.copy_to, detail::StateAccess::of(engine).lineage(),
                                 /*excused=*/true);
  });
  if (job.exports()) zeropar::check_export_folder(engine, outputs.export_to, job.exporting);
  if (job.teacher) require_start(job, engine, *job.teacher, "--teacher", job.names_another_teacher);
  if (job.exports_adapter()) return zeropar::check_adapter_base(engine, job.exporting);
  // The folder gives the export its tokenizer. Otherwise, reading its weights would waste time.
  const bool is_exported =
      job.exports() && (job.flags.model.has_tokenizer || job.flags.names("--model"));
  require_start(job, engine, job.model, "--model", job.names_another_model || is_exported);
}

/// Loading a checkpoint has brought back dropout's earlier seed.
template <zeropar::Backend B>
void use_named_seed(const Job& job, zeropar::ShardedModel<B>& engine) {
  if (!job.names_another_seed) return;
  auto& training = zeropar::detail::StateAccess::of(engine);
  training.together([&] { training.resume(training.read_step_state(), job.flags.seed); });
}

template <zeropar::Backend B>
void export_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  const std::string& folder = job.flags.outputs.export_to;
  if (job.exports_adapter()) {
    zeropar::export_adapter(engine, folder, job.exporting);
  } else {
    zeropar::export_model(engine, job.model.config, folder, job.exporting);
  }
  if (engine.rank().index() != 0) return;
  std::printf("exported the %s to %s\n", job.exports_adapter() ? "adapter" : "model",
              folder.c_str());
  std::fflush(stdout);
}

}  // namespace train
