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
  HostTensor<float> all = merged_weights(model, tensor.parts[0]->name);
  if (tensor.parts.size() > 1) {
    std::vector<float> stacked(all.begin(), all.end());
    for (std::size_t part = 1; part < tensor.parts.size(); ++part) {
      const HostTensor<float> next = merged_weights(model, tensor.parts[part]->name);
      stacked.insert(stacked.end(), next.begin(), next.end());
    }
    all = {all.shape().with(0, all.shape()[0] * std::ssize(tensor.parts)), std::move(stacked)};
  }
  if (tensor.transposed) return transposed(all);
  return all;
}

template <Backend B>
void export_by_name(ShardedModel<B>& model, const std::string& folder,
                    const ExportOptions& options) {
  FolderContents contents{"config.json", {{"model_type", "zeropar_custom"}}, "model", {}};
  std::vector<std::string> names;
  for (const ParameterRecord& record : model.parameters()) {
    if (record.in_adapter || !record.name.starts_with(options.prefix)) continue;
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

/// Throws what `export_model` can be seen to throw before training: the folder cannot be written,
/// is the source or holds a model that is no export, or transformers has no such Llama. Not
/// collective, and leaves nothing behind.
inline void check_model_export(const ModelConfig& config, const std::string& folder,
                               const ExportOptions& options = {}) {
  detail::model_json(config, DType::fp32, options.source_folder);
  detail::require_exportable(folder, options);
  detail::require_free({folder, options.source_folder}, options, nullptr);
}

/// Writes the `Llama` or `Gpt` of `config` as a Hugging Face folder, with any adapters merged in.
///
/// Collective. Tensors are gathered one at a time, and rank 0 alone touches the folder. If anything
/// fails, every rank throws that error and the folder's files are as they were.
template <Backend B>
void export_model(ShardedModel<B>& model, const ModelConfig& config, const std::string& folder,
                  const ExportOptions& options = {}) {
  const std::vector<detail::StoredTensor> tensors = detail::stored_tensors(
      model.parameters(), options.prefix, std::holds_alternative<GptConfig>(config));
  const auto describe = [&] {
    const DType dtype = options.dtype.value_or(tensors[0].parts[0]->dtype);
    detail::FolderContents contents{
        "config.json", detail::model_json(config, dtype, options.source_folder), "model", {}};
    for (const detail::StoredTensor& tensor : tensors)
      contents.tensors.push_back({tensor.name, tensor.shape(), dtype});
    return contents;
  };
  detail::write_folder(model, folder, options, describe, tensors.size(),
                       [&](std::size_t i) { return detail::gather_stored(model, tensors[i]); });
}

/// For an engine whose whole model it is. A model of your own is written as safetensors under its
/// parameters' names, with a config.json that only says so.
template <class Sharded>
void export_model(Sharded& engine, const std::string& folder, const ExportOptions& options = {}) {
  if constexpr (requires { ModelConfig(engine.model().config); }) {
    export_model(engine, engine.model().config, folder, options);
  } else {
    detail::export_by_name(engine, folder, options);
  }
}

}  // namespace zeropar
