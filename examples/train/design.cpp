#include "design.hpp"

#include <stdexcept>

#include "zeropar/huggingface/peft_import.hpp"

namespace train {

namespace zp = zeropar;

namespace {

/// Throws if a flag was given without the one that it depends on, which a checkpoint may supply.
void require_companions(const Flags& flags) {
  const auto require = [&](const char* companion, bool present,
                           std::initializer_list<const char*> dependents) {
    for (const char* flag : dependents) {
      if (flags.names(flag) && !present)
        throw std::runtime_error(
            zp::detail::concat(flag, " requires ", companion, " (see --help)"));
    }
  };
  require("--teacher", !flags.teacher.name.empty(), {"--distill"});
  require("a run with no --teacher", flags.teacher.name.empty(), {"--label-smoothing", "--z-loss"});
  require("a run with no --dpo", !flags.dpo,
          {"--teacher", "--label-smoothing", "--z-loss", "--dropout", "--attention-dropout"});
  require("a run with no --dpo",
          !flags.dpo || !flags.layout.lora || flags.layout.lora->dropout == 0.0F,
          {"--lora dropout"});
  require("a run with no --dpo", !flags.dpo || flags.packing != Packing::stream, {"--packing"});
  require("a share below 1, and no --eval-data", flags.eval_split < 1.0 && flags.eval_data.empty(),
          {"--eval-split"});
  require("--eval-data or --eval-split", flags.validates(),
          {"--eval-every", "--eval-every-epochs", "--eval-batches"});
  require("--save", !flags.outputs.save.empty(),
          {"--save-every", "--save-every-epochs", "--save-interval", "--stop-after",
           "--save-foreground", "--copy-to", "--keep"});
  require("--export", !flags.outputs.export_to.empty(),
          {"--export-merged", "--export-dtype", "--overwrite"});
}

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
