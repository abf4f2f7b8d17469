#pragma once

// A run's weights before its first step and after its last.

#include <array>

#include "job.hpp"
#include "zeropar/zeropar.hpp"

namespace train {

/// Those of a new run. The trainer loads a resumed one's.
template <zeropar::Backend B>
void load_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  const Flags& flags = job.flags;
  if (job.exports_adapter()) zeropar::check_adapter_export(engine, job.exporting);
  if (flags.outputs.export_merged) zeropar::check_merge(engine);
  if (!job.training.resume_from.empty()) return;
  if (flags.weights_only) zeropar::load_checkpoint(engine, flags.resume, zeropar::Restore::weights);
  for (const ModelSource* source : std::array{&job.model, job.teacher ? &*job.teacher : nullptr}) {
    if (source != nullptr && source->weights)
      zeropar::load_model(engine, source->config, source->weights->path(), source->prefix);
  }
  for (const auto& [name, file] : flags.tensors)
    engine.assign(job.model.prefix + name, zeropar::read_npy(file));
  if (!flags.adapter.empty()) zeropar::load_adapter(engine, flags.adapter, job.model.prefix);
  zeropar::start_pissa(engine);
}

/// The export takes its tokenizer from the folder that the checkpoint names, which may hold another
/// model by now.
template <zeropar::Backend B>
void check_source_folder(const Job& job, zeropar::ShardedModel<B>& engine) {
  namespace detail = zeropar::detail;
  const std::string& folder = job.exporting.source_folder;
  const auto& start = detail::StateAccess::of(engine).lineage().start;
  const auto found = start.find(job.model.prefix);
  if (job.flags.names("--model") || !job.flags.model.has_tokenizer || found == start.end() ||
      !found->second.starts_with("the weights") || !zeropar::Safetensors::found_in(folder))
    return;
  const detail::FolderWeights<B> weights(engine, job.model.config, folder, job.model.prefix);
  detail::require(found->second.starts_with(weights.identity()), folder,
                  " no longer holds the model that the run started from; name the folder whose "
                  "tokenizer the export is to have with --model");
}

/// Once the run knows which it is: all that would otherwise fail after training.
template <zeropar::Backend B>
void check_outputs(const Job& job, zeropar::ShardedModel<B>& engine) {
  namespace detail = zeropar::detail;
  const Outputs& outputs = job.flags.outputs;
  engine.rank().all_or_none("checking the folder of copies", [&] {
    if (engine.rank().index() == 0 && detail::is_folder(outputs.copy_to))
      detail::require_own_folder(outputs.copy_to, detail::StateAccess::of(engine).lineage());
  });
  if (!job.exports()) return;
  zeropar::check_export_folder(engine, outputs.export_to, job.exporting);
  job.exports_adapter() ? zeropar::check_adapter_base(engine, job.exporting)
                        : check_source_folder(job, engine);
}

template <zeropar::Backend B>
void export_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  const std::string& folder = job.flags.outputs.export_to;
  if (job.exports_adapter()) return zeropar::export_adapter(engine, folder, job.exporting);
  zeropar::export_model(engine, job.model.config, folder, job.exporting);
}

}  // namespace train
