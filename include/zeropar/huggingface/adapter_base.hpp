#pragma once

// This header checks that an adapter is trained on the base model that its exported folder will
// name.

#include <algorithm>
#include <cmath>
#include <string>

#include "zeropar/finetuning/adapters.hpp"
#include "zeropar/huggingface/folder_writer.hpp"
#include "zeropar/huggingface/model_import.hpp"

namespace zeropar {
namespace detail {

/// A run may have held them in any dtype.
inline bool are_roundings(const HostTensor<float>& held, const HostTensor<float>& stored) {
  return std::equal(held.begin(), held.end(), stored.begin(), [](float own, float original) {
    return own == original || own == to_float(from_float<BFloat16>(original)) ||
           own == to_float(from_float<Float16>(original));
  });
}

/// For a sum of rounded terms: within a few roundings to bf16 of the largest element.
inline bool are_close(const HostTensor<float>& held, const HostTensor<float>& stored, DType dtype) {
  float largest = 0.0F;
  for (const float value : stored) largest = std::max(largest, std::abs(value));
  const float allowed = largest * (dtype == DType::fp32 ? 0x1p-18F : 0x1p-6F);
  return std::equal(held.begin(), held.end(), stored.begin(),
                    [&](float own, float original) { return std::abs(own - original) <= allowed; });
}

/// Compares a frozen parameter with the folder's, with what PiSSA took out of it put back. The
/// answer is the first rank's.
template <Backend B>
bool is_as_stored(ShardedModel<B>& model, const ParameterRecord& record,
                  const StoredSource& source) {
  HostTensor<float> held = model.weights(record.name);
  bool exact = true;
  for (const AdaptedLayer& layer : model.adapted_layers()) {
    if (layer.weight->name != record.name || !layer.first_up) continue;
    if (StateAccess::of(model).awaits_pissa()) continue;
    const HostTensor<float> up = model.weights(layer.first_up->name);
    add_product(held, layer.adapter.scale, up, model.weights(layer.first_down->name));
    exact = false;
  }
  bool same = true;
  model.rank().all_or_none("reading an adapter's base", [&] {
    if (model.rank().index() != 0) return;
    HostTensor<float> stored(record.shape);
    source.read(record.name, 0, stored.size(), stored.data());
    same = exact ? are_roundings(held, stored) : are_close(held, stored, record.dtype);
  });
  return same;
}

}  // namespace detail

/// Throws unless the model's frozen weights are those of `options.source_folder`, which an exported
/// adapter names as its base. Call it on all ranks before training, once the weights are loaded.
template <Backend B>
void check_adapter_base(ShardedModel<B>& model, const ExportOptions& options) {
  const std::string& folder = options.source_folder;
  Rank<B>& rank = model.rank();
  const bool comparable = !folder.empty() && Safetensors::found_in(folder);
  if (rank.first_text(comparable ? "yes" : "", "an adapter's base").empty()) return;
  const detail::FolderWeights<B> base(model, read_model_config(folder), folder, options.prefix);
  const auto& start = detail::StateAccess::of(model).lineage().start;
  const std::string identity = base.identity();
  const bool known = start.contains(options.prefix) && start.at(options.prefix) == identity;
  if (!rank.first_text(known ? "yes" : "", "an adapter's base").empty()) return;

  for (const std::string& name : base.source().names()) {
    const ParameterRecord& record = model.parameter(name);
    if (record.trainable) continue;  // The adapter's folder holds it.
    const bool same = detail::is_as_stored(model, record, base.source());
    rank.all_or_none("comparing an adapter's base", [&] {
      detail::require(same, "the adapter would name ", folder, " as its base, but its ", name,
                      " is not the one that this run has; export the whole model instead, with "
                      "--export-merged (export_model)");
    });
  }
}

}  // namespace zeropar
