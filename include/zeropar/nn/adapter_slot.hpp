#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "zeropar/nn/scope.hpp"

namespace zeropar::detail {

/// Under `Tying::adapter`, gives the layer at `scope` the adapter of the embedding that it is tied
/// to, if that has one.
inline Adapter share_adapter(const Scope& scope, Parameter weight, Parameter bias) {
  ModelDescription& model = scope.model();
  for (const AdaptedLayer& table : model.adapted()) {
    if (!table.is_embedding || &table.weight.record() != &weight.record()) continue;
    const Adapter adapter{.down = scope.tie(table.adapter.down),
                          .up = scope.tie(table.adapter.up),
                          .scale = table.adapter.scale,
                          .dropout = model.lora()->dropout};
    model.add({scope.path(), weight, bias, adapter});
    return adapter;
  }
  require(!model.wants_adapter(scope.path(), false), scope.path(), " is to share the adapter of ",
          weight->name, ", so add that layer to LoRA's targets");
  return {};
}

/// Declares the adapter of the embedding at `scope`, if `LoraOptions::targets` names it. The
/// factors have PEFT's names, but are the transposes of its own, so that they add up * down to the
/// table as they do to any weight.
inline Adapter fill_embedding_slot(const Scope& scope, Parameter table) {
  ModelDescription& model = scope.model();
  const auto names_it = [&](const std::string& target) {
    return !target.ends_with('*') && matches_any({target}, scope.path());
  };
  if (!model.lora() || scope.is_frozen() || std::ranges::none_of(model.lora()->targets, names_it))
    return {};
  const LoraOptions& o = *model.lora();
  require(!o.pissa && !o.mixer && !o.mora && !o.up_bias, scope.path(),
          " is an embedding, whose adapter cannot have PiSSA, MoRA, a mixer or a bias");
  const auto factor = [&](const char* name, int side, Init init) {
    const Parameter declared = scope.parameter(
        name, table->shape.with(1 - side, o.rank), init,
        table->split_dim == side ? table->placement(Axis::tp) : Replicate::placement, 1);
    declared.record().in_adapter = true;
    return declared;
  };
  const Adapter adapter{.down = factor("lora_embedding_B", 1, Init::normal(1.0F)),
                        .up = factor("lora_embedding_A", 0, Init::constant(0.0F)),
                        .scale = o.scale()};
  adapter.up.record().lr_multiplier = o.up_lr_multiplier;
  model.add({.name = scope.path(), .weight = table, .adapter = adapter, .is_embedding = true});
  return adapter;
}

/// Declares the adapter of the linear layer at `scope`, if the engine's `LoraOptions` name it.
inline Adapter fill_adapter_slot(const Scope& scope, Parameter weight, Parameter bias) {
  ModelDescription& model = scope.model();
  const Scope whole = scope.whole();
  if (scope.is_frozen()) return {};
  if (weight->tied && model.lora() && model.lora()->tying == Tying::adapter)
    return share_adapter(scope, weight, bias);
  if (!model.wants_adapter(whole.path(), scope.is_adapted_by_default())) {
    require(!model.lora() || !matches_any(model.lora()->targets, scope.path()),
            "a LoRA target names ", scope.path(), ", which this model has only as a part of ",
            whole.path(), "; target that");
    return {};
  }
  const LoraOptions& options = *model.lora();
  const Index out = weight->shape[0];
  const Index in = weight->shape[1];
  const Index rank = options.rank;

  // `side` is the dimension that the factor shares with the weight.
  const auto factor = [&](const char* name, const Shape& shape, Init init,
                          std::optional<int> side) {
    const bool split = side && weight->split_dim == side;
    const bool of_input = side != 0 && !options.mora;
    const Parameter declared =
        (of_input ? whole : scope)
            .parameter(name, shape, init,
                       split ? weight->placement(Axis::tp) : Replicate::placement,
                       weight->segments);
    declared.record().in_adapter = true;
    return declared;
  };
  const auto uniform = [](Index inputs) {
    return Init::uniform(1.0F / std::sqrt(static_cast<float>(inputs)));
  };
  const Init zeros = Init::constant(0.0F);

  AdaptedLayer layer{
      whole.path(),
      weight,
      bias,
      {.scale = options.scale(), .dropout = options.dropout, .quick = options.quick}};
  Adapter& adapter = layer.adapter;
  if (options.mora) {
    const Index side = mora_side(weight->shape, rank);
    adapter.square = factor("lora_M.weight", {side, side}, zeros, {});
  } else {
    if (!model.adapted().empty() && model.adapted().back().name == layer.name) {
      const AdaptedLayer& part = model.adapted().back();
      require(part.weight->split_dim == weight->split_dim, layer.name,
              ": its parts share an adapter, so they need one style");
      adapter = part.adapter;
    } else {
      adapter.down = factor("lora_A.weight", {rank, in}, uniform(in), 1);
      if (options.mixer) adapter.mixer = factor("lora_AB.weight", {rank, rank}, uniform(rank), {});
    }
    adapter.up = factor("lora_B.weight", {out, rank}, zeros, 0);
    adapter.up.record().lr_multiplier = options.up_lr_multiplier;
    if (options.up_bias) adapter.up_bias = factor("lora_B.bias", {out}, zeros, 0);
  }
  if (options.pissa) {
    require(whole.path() == scope.path(), layer.name,
            " is held in parts, and PiSSA is not implemented for those; target other layers");
    require(rank <= std::min(in, out), scope.path(), ": PiSSA cannot take a rank of ", rank,
            " out of a weight of ", weight->shape);
    layer.first_down = factor("lora_A.start", {rank, in}, zeros, 1);
    layer.first_up = factor("lora_B.start", {out, rank}, zeros, 0);
    layer.first_down.record().trainable = layer.first_up.record().trainable = false;
  }
  model.add(layer);
  return adapter;
}

}  // namespace zeropar::detail
