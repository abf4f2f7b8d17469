#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "zeropar/finetuning/adapters.hpp"
#include "zeropar/huggingface/folder_writer.hpp"
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/huggingface/stored_tensors.hpp"

namespace zeropar {
namespace detail {

template <Backend B>
HostTensor<float> gather_stored(ShardedModel<B>& model, const StoredTensor& tensor) {
  HostTensor<float> all = stacked(tensor, [&](std::size_t i) {
    const ParameterRecord& part = *tensor.parts[i];
    // A table and the head that is tied to it each take in their own adapter.
    return merged_for(model, part.name, [&](const AdaptedLayer& layer) {
      return !part.tied || layer.is_embedding != tensor.name.ends_with(head_weight);
    });
  });
  if (tensor.transposed) return transposed(all);
  return all;
}

/// The config, with the head untied if LoRA has made it differ from the table. `tensors` then gains
/// the head, unless that is a parameter of its own.
template <Backend B>
ModelConfig exported_config(const ShardedModel<B>& model, ModelConfig config,
                            const std::string& prefix, std::vector<StoredTensor>& tensors) {
  const bool differs = std::ranges::any_of(model.adapted_layers(), [&](const AdaptedLayer& layer) {
    return layer.name.starts_with(prefix) && !merges_in_place(layer);
  });
  if (differs) tensors.push_back({std::string(head_weight), tensors.front().parts});
  if (differs || model.has_parameter(concat(prefix, head_weight)))
    std::visit([](auto& own) { own.tied_head = false; }, config);
  return config;
}

/// Collective, because the source folder has a say, and only the first rank reads that.
template <Backend B>
Spelling exported_spelling(Rank<B>& rank, const ModelConfig& config, const ExportOptions& options) {
  if (std::holds_alternative<GptConfig>(config)) return gpt_spelling();
  std::string type;
  rank.all_or_none("the export", [&] {
    if (rank.index() == 0)
      type = llama_type({model_json(config, DType::fp32, options.source_folder), ""});
  });
  type = rank.first_text(type, "an export's family");
  const Family* family = family_named(type);
  rank.all_or_none("the export", [&] {
    require(family != nullptr, "the family ", type, " is not registered in every process");
  });
  return family->spelling;
}

template <Backend B>
void export_by_name(ShardedModel<B>& model, const std::string& folder,
                    const ExportOptions& options) {
  FolderContents contents{"config.json", {{"model_type", "zeropar_custom"}}, "model", {}};
  std::vector<std::string> names;
  for (const ParameterRecord& record : model.parameters()) {
    if (!record.is_of_base_model() || !record.name.starts_with(options.prefix)) continue;
    names.push_back(record.name);
    contents.tensors.push_back({record.name.substr(options.prefix.size()), record.shape,
                                options.dtype.value_or(record.dtype)});
  }
  require(!names.empty(), "no parameter's name starts with \"", options.prefix, '"');
  write_folder(
      model, folder, options, [&] { return contents; }, names.size(),
      [&](std::size_t i) { return merged_weights(model, names[i]); });
}

}  // namespace detail

/// Checks before training for errors that `export_model` would throw. It throws if the folder is
/// not writable, is the source folder, or holds a model that zeropar did not export. It also throws
/// if transformers has no family for the config. It is not collective, and leaves no files behind.
inline void check_model_export(const ModelConfig& config, const std::string& folder,
                               const ExportOptions& options = {}) {
  detail::model_json(config, DType::fp32, options.source_folder);
  detail::require_exportable(folder, options);
  detail::require_free({folder, options.source_folder}, options, nullptr);
}

/// Writes the `Llama` or `Gpt` that `config` describes as a Hugging Face folder, with any adapters
/// merged in. If merging makes a tied head differ from the embedding, the head is written as a
/// separate tensor.
///
/// All ranks must call this together. Tensors are gathered one at a time, and only rank 0 writes to
/// the folder. If anything fails, every rank throws that error and the folder's existing files are
/// unchanged.
template <Backend B>
void export_model(ShardedModel<B>& model, const ModelConfig& config, const std::string& folder,
                  const ExportOptions& options = {}) {
  std::vector<detail::StoredTensor> tensors = detail::stored_tensors(
      model.parameters(), options.prefix, detail::exported_spelling(model.rank(), config, options),
      std::holds_alternative<GptConfig>(config));
  const ModelConfig written = detail::exported_config(model, config, options.prefix, tensors);
  const auto describe = [&] {
    const DType dtype = options.dtype.value_or(tensors[0].parts[0]->dtype);
    detail::FolderContents contents{
        "config.json", detail::model_json(written, dtype, options.source_folder), "model", {}};
    for (const detail::StoredTensor& tensor : tensors)
      contents.tensors.push_back({tensor.name, tensor.shape(), dtype});
    return contents;
  };
  detail::write_folder(model, folder, options, describe, tensors.size(),
                       [&](std::size_t i) { return detail::gather_stored(model, tensors[i]); });
}

/// This overload takes the config from the engine's model. A model of your own is written as
/// safetensors under its parameters' names, with a config.json that only marks it as custom.
template <class Sharded>
void export_model(Sharded& engine, const std::string& folder, const ExportOptions& options = {}) {
  if constexpr (requires { ModelConfig(engine.model().config); }) {
    export_model(engine, engine.model().config, folder, options);
  } else {
    detail::export_by_name(engine, folder, options);
  }
}

}  // namespace zeropar
