#include "design.hpp"

#include "zeropar/huggingface/peft_import.hpp"

namespace train {

namespace zp = zeropar;

namespace {

/// Those for DPO are the ones that TRL recommends.
double tuning_rate(const Flags& flags) {
  if (flags.dpo) return flags.layout.lora ? 1e-5 : 1e-6;
  return flags.layout.lora ? 2e-4 : 2e-5;
}

}  // namespace

Design::Design(const Flags& requested)
    : flags(requested), model(ModelSource::student(flags)), teacher(ModelSource::teacher(flags)) {
  require_companions(flags);
  // Layers are counted through the teacher, which runs first.
  const auto name_of = [&](Index layer) {
    const Index before = teacher ? teacher->layers : 0;
    return layer < before ? teacher->block_name(layer) : model.block_name(layer - before);
  };
  zp::EngineOptions& layout = flags.layout;
  for (const int layer : flags.split_after) layout.pipeline.split_after.push_back(name_of(layer));
  for (const int layer : flags.exempt) layout.recompute.exempt.push_back(name_of(layer));
  layout.keeps_reference = flags.dpo.has_value();
  if (flags.dpo) flags.packing = Packing::documents;
  if (!flags.adapter.empty()) layout.lora = zp::read_adapter_config(flags.adapter, model.prefix);
  if (layout.lora && teacher && flags.distill.hidden > 0.0F &&
      std::ranges::count(layout.lora->trainable, "projection.*") == 0)
    layout.lora->trainable.emplace_back("projection.*");
}

zp::deepspeed::Caller Design::caller(zp::DType precision) const {
  // A rate that suits random weights undoes trained ones within a few steps.
  const bool trained =
      !flags.from_scratch &&
      (flags.weights_only || (!model.folder.empty() && zp::Safetensors::found_in(model.folder)));
  zp::deepspeed::Caller known{.mesh = flags.mesh,
                              .hidden_size = model.hidden,
                              .precision = precision,
                              .lr = trained ? tuning_rate(flags) : 1e-3,
                              .options = flags.layout};
  known.options.seed = flags.seed;
  if (flags.decay_all) known.decay_filter = nullptr;
  return known;
}

}  // namespace train
