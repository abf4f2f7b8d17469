#pragma once

// This header exports LoRA adapters as folders that Hugging Face's PEFT can load.

#include <algorithm>
#include <filesystem>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "zeropar/finetuning/adapters.hpp"
#include "zeropar/huggingface/adapter_base.hpp"
#include "zeropar/huggingface/peft_import.hpp"

namespace zeropar {
namespace detail::peft {

/// [a, factor * b] along `dim` of two matrices.
inline HostTensor<float> joined(const HostTensor<float>& a, float factor, HostTensor<float> b,
                                int dim) {
  for (float& value : b) value *= factor;
  HostTensor<float> both(a.shape().with(dim, 2 * a.shape()[dim]));
  const Index run = a.size() / a.shape().before(dim);
  for (Index at = 0; at < a.size(); at += run) {
    std::copy_n(a.data() + at, run, both.data() + (2 * at));
    std::copy_n(b.data() + at, run, both.data() + (2 * at) + run);
  }
  return both;
}

/// What an adapter folder holds. A mixer is multiplied into the second factor. PiSSA doubles the
/// rank, to take away its starting factors, so that the adapter fits the weights as they were
/// loaded.
template <Backend B>
class Contents {
 public:
  Contents(ShardedModel<B>& model, const ExportOptions& options)
      : model_(model), options_(options) {
    require(model.lora().has_value(), "the model has no adapters to export");
    require(!lora().mora, "PEFT's format has no MoRA; export the merged model instead");
    for (const AdaptedLayer& layer : model.adapted_layers()) {
      if (layer.name.starts_with(options.prefix) && !targets_.contains(short_name(layer.name)))
        add_factors(layer);
    }
    require(!targets_.empty(), "no adapter's name starts with \"", options.prefix, '"');
    for (const ParameterRecord& record : model.parameters()) {
      if (!is_exported(record) || !record.trainable) continue;
      if (needs_copy(record)) modules_.insert(module_of(record));
      add_copies_for_tied_layers(record);
    }
    for (const ParameterRecord& record : model.parameters()) {
      if (is_exported(record) && (record.trainable || modules_.contains(module_of(record))))
        add_parameter(record);
    }
  }

  std::size_t count() const { return tensors_.size(); }
  HostTensor<float> gather(std::size_t i) const { return gatherers_[i](); }

  FolderContents describe() const {
    const LoraOptions& o = lora();
    boost::json::object json{
        {"peft_type", "LORA"},
        {"r", rank()},
        {"lora_alpha", as_written(o.pissa ? o.scale() * static_cast<float>(rank()) : o.alpha)},
        {"lora_dropout", as_written(o.dropout)},
        {"use_rslora", o.rank_stabilized && !o.pissa},
        {"bias", o.biases == TrainedBiases::all       ? "all"
                 : o.biases == TrainedBiases::adapted ? "lora_only"
                                                      : "none"},
        {"fan_in_fan_out", transposed_}};
    if (o.up_bias) json["lora_bias"] = true;
    if (keeps_ties_) json["ensure_weight_tying"] = true;
    const std::string path = options_.source_folder + "/config.json";
    const bool has_source = !options_.source_folder.empty() && path_exists(path);
    const boost::json::object source = has_source ? read_json_object(path) : boost::json::object();
    const Spelling spelled = has_source ? base_modules({source, path}) : Spelling{};
    const auto list = [&](const std::set<std::string>& modules) {
      boost::json::array names;
      for (const std::string& module : modules) names.emplace_back(spelled(module));
      return names;
    };
    json["target_modules"] = list(targets_);
    if (!modules_.empty()) json["modules_to_save"] = list(modules_);
    std::vector<TensorHeading> tensors = tensors_;
    for (TensorHeading& tensor : tensors) tensor.name = concat(root, spelled(tensor.name));
    if (has_source && predicts_tokens({source, path})) json["task_type"] = "CAUSAL_LM";
    // The adapter may be loaded from any folder. What is no folder here may be a name on the hub.
    if (const std::string& base = options_.source_folder; !base.empty()) {
      json["base_model_name_or_path"] =
          path_exists(base) ? std::filesystem::absolute(base).string() : base;
    }
    return {"adapter_config.json", json, "adapter_model", tensors};
  }

 private:
  const LoraOptions& lora() const { return *model_.lora(); }
  Index rank() const { return lora().rank * (lora().pissa ? 2 : 1); }
  std::string short_name(const std::string& name) const {
    return name.substr(options_.prefix.size());
  }

  /// Whether the source is a decoder, and this model has its head and not that of a classifier.
  bool predicts_tokens(const JsonView& config) const {
    const std::string type = llama_type(config);
    if (type != "gpt2" && family_named(type) == nullptr) return false;
    return std::ranges::any_of(model_.parameters(), [&](const ParameterRecord& record) {
      return is_exported(record) && (record.tied || module_of(record) == "lm_head");
    });
  }

  /// How the source's family names its modules. Throws if it has no module for a tensor.
  Spelling base_modules(const JsonView& config) const {
    const Family* family = family_named(llama_type(config));
    if (family == nullptr) return {};
    for (const TensorHeading& tensor : tensors_) {
      require(family->renames_only_files || family->spelling(tensor.name) == tensor.name,
              "the folders of ", family->model_type, " store ", tensor.name,
              " in another form, so an adapter cannot hold it; export the "
              "merged model");
    }
    return is_container(config, *family) ? family->container.modules : Spelling{};
  }

  bool is_exported(const ParameterRecord& record) const {
    return record.is_of_base_model() && record.name.starts_with(options_.prefix);
  }
  std::string module_of(const ParameterRecord& record) const {
    const std::string name = short_name(record.name);
    return name.substr(0, name.rfind('.'));
  }

  /// PEFT trains a copy of a saved module, which an adapted one cannot have. That loads in place.
  bool needs_copy(const ParameterRecord& record) const {
    const bool as_bias = lora().biases == TrainedBiases::all && record.name.ends_with(".bias");
    return !as_bias && !targets_.contains(module_of(record));
  }

  void add(const std::string& key, const Shape& shape, DType dtype,
           std::function<HostTensor<float>()> gatherer) {
    const bool apart = matches_any(
        {"transformer.*.q_proj.*", "transformer.*.k_proj.*", "transformer.*.v_proj.*"}, key);
    const bool pangu =
        model_.has_parameter(options_.prefix + "transformer.top_query_embedding.weight");
    require(!apart || pangu, "GPT-2 has q, k and v as one layer, so PEFT has no place for ", key,
            "; fuse them, or export the merged model");
    require(!matches_any({"model.layers.*.mlp.experts.*"}, key),
            "transformers keeps a layer's experts as one module, so an adapter cannot hold ", key,
            "; leave the experts out of LoRA's targets, or export the merged model with "
            "--export-merged (export_model)");
    tensors_.push_back({key, shape, options_.dtype.value_or(dtype)});
    gatherers_.push_back(std::move(gatherer));
  }

  void add_copies_for_tied_layers(const ParameterRecord& record) {
    for (const std::string& layer : record.tied_layers) {
      const std::string module = short_name(layer);
      // PEFT cannot tie a saved module to an adapted one, but it does save an adapted head's
      // weight.
      const bool is_adapted = targets_.contains(module);
      if (!is_adapted) modules_.insert(module);
      keeps_ties_ = keeps_ties_ || !is_adapted;
      add(concat(module, is_adapted ? base_layer : "", ".weight"), record.shape, record.dtype,
          [this, &record] { return model_.weights(record.name); });
    }
  }

  void add_table_factors(const AdaptedLayer& layer) {
    require(!layer.weight->trainable, layer.weight->name,
            " is trained beside its own adapter, and PEFT would drop it when it next saves; export "
            "the merged model");
    for (const Parameter factor : std::array{layer.adapter.down, layer.adapter.up}) {
      add(short_name(factor->name), {factor->shape[1], factor->shape[0]}, factor->dtype,
          [this, factor] { return transposed(model_.weights(factor->name)); });
      keeps_ties_ = keeps_ties_ || factor->tied;
    }
  }

  void add_factors(const AdaptedLayer& layer) {
    const std::string name = short_name(layer.name);
    targets_.insert(name);
    if (layer.is_embedding) return add_table_factors(layer);
    transposed_ = transposed_ || gpt_stores_transposed(name + ".weight");
    const Adapter& adapter = layer.adapter;
    add(concat(name, down), adapter.down->shape.with(0, rank()), adapter.down->dtype,
        [this, &layer] {
          const HostTensor<float> now = model_.weights(layer.adapter.down->name);
          return layer.first_down ? joined(now, 1.0F, model_.weights(layer.first_down->name), 0)
                                  : now;
        });
    std::vector<const AdaptedLayer*> parts;  // A fused layer has several.
    StoredTensor second, bias;
    for (const AdaptedLayer& part : model_.adapted_layers()) {
      if (part.name != layer.name) continue;
      parts.push_back(&part);
      second.parts.push_back(&part.adapter.up.record());
      if (adapter.up_bias) bias.parts.push_back(&part.adapter.up_bias.record());
    }
    add(concat(name, up), second.shape().with(1, rank()), adapter.up->dtype,
        [this, &layer, parts, second] {
          const HostTensor<float> now =
              stacked(second, [&](std::size_t i) { return mixed_up(model_, parts[i]->adapter); });
          return layer.first_up ? joined(now, -1.0F, model_.weights(layer.first_up->name), 1) : now;
        });
    if (!adapter.up_bias) return;
    add(concat(name, up_bias), bias.shape(), adapter.up_bias->dtype, [this, bias] {
      return stacked(bias, [&](std::size_t i) { return model_.weights(bias.parts[i]->name); });
    });
  }

  void add_parameter(const ParameterRecord& record) {
    std::string key = short_name(record.name);
    const StoredTensor stored{key, {&record}, gpt_stores_transposed(key)};
    if (targets_.contains(module_of(record))) {
      require(!lora().pissa || record.shape.dims() < 2, "PiSSA has taken its factors out of ",
              record.name, ", which is trained too; export the merged model");
      // PEFT loads an adapted head in place, and so into a table that is still tied to it.
      const bool saves_table = std::ranges::any_of(modules_, [](const std::string& module) {
        return matches_any({"*embed_tokens", "*wte"}, module);
      });
      require(lora().tying != Tying::none || key != "lm_head.weight" || saves_table,
              "PEFT cannot untie a head that is trained beside its own adapter; export the merged "
              "model");
      key.insert(key.rfind('.'), base_layer);
    }
    add(key, stored.shape(), record.dtype, [this, stored] {
      const HostTensor<float> values = model_.weights(stored.parts[0]->name);
      return stored.transposed ? transposed(values) : values;
    });
  }

  ShardedModel<B>& model_;
  const ExportOptions& options_;
  std::set<std::string> targets_, modules_;
  bool transposed_ = false, keeps_ties_ = false;
  std::vector<TensorHeading> tensors_;
  std::vector<std::function<HostTensor<float>()>> gatherers_;
};

}  // namespace detail::peft

/// Checks before training that PEFT's format can hold the model's adapters, and throws the error of
/// `export_adapter` if not. This call is not collective.
template <Backend B>
void check_adapter_export(ShardedModel<B>& model, const ExportOptions& options = {}) {
  detail::peft::Contents<B>(model, options).describe();
}

/// Writes the adapters, and any other trained parameters, as a PEFT folder. All ranks must call
/// this together, and errors are handled as in `export_model`. It also runs `check_adapter_base`.
template <Backend B>
void export_adapter(ShardedModel<B>& model, const std::string& folder, ExportOptions options = {}) {
  options.max_file_bytes = std::numeric_limits<Index>::max();  // PEFT reads one file
  const detail::peft::Contents<B> contents(model, options);
  check_adapter_base(model, options);
  detail::write_folder(
      model, folder, options, [&] { return contents.describe(); }, contents.count(),
      [&](std::size_t i) { return contents.gather(i); });
}

}  // namespace zeropar
