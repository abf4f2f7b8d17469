#pragma once

// A run's weights before its first step and after its last.

#include <array>

#include "job.hpp"
#include "zeropar/zeropar.hpp"

namespace train {

inline bool exports_adapter(const Flags& flags) {
  return !flags.export_to.empty() && flags.layout.lora && !flags.export_merged;
}

template <zeropar::Backend B>
void load_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  const zeropar::TrainerOptions& training = job.training;
  if (exports_adapter(job.flags)) zeropar::check_adapter_export(engine, job.exporting);
  if (job.flags.export_merged) zeropar::check_merge(engine);
  if (!training.resume_from.empty()) {
    if (training.restore == zeropar::Restore::everything) return;
    zeropar::load_checkpoint(engine, training.resume_from, training.restore);
  } else {
    for (const ModelSource* source :
         std::array{&job.model, job.teacher ? &*job.teacher : nullptr}) {
      if (source != nullptr && source->weights)
        zeropar::load_model(engine, source->config, source->weights->path(), source->prefix);
    }
  }
  for (const auto& [name, file] : job.flags.tensors)
    engine.assign(job.model.prefix + name, zeropar::read_npy(file));
  if (!job.flags.adapter.empty())
    zeropar::load_adapter(engine, job.flags.adapter, job.model.prefix);
  zeropar::start_pissa(engine);
}

template <zeropar::Backend B>
void export_weights(const Job& job, zeropar::ShardedModel<B>& engine) {
  if (exports_adapter(job.flags)) {
    zeropar::export_adapter(engine, job.flags.export_to, job.exporting);
  } else if (!job.flags.export_to.empty()) {
    zeropar::export_model(engine, job.model.config, job.flags.export_to, job.exporting);
  }
}

}  // namespace train
