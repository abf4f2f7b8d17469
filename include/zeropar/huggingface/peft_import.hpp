#pragma once

// This header imports LoRA adapters from the folders of Hugging Face's PEFT.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/huggingface/stored_tensors.hpp"

namespace zeropar {
namespace detail::peft {

inline constexpr std::string_view root = "base_model.model.";
inline constexpr std::string_view down = ".lora_A.weight";
inline constexpr std::string_view up = ".lora_B.weight";
inline constexpr std::string_view up_bias = ".lora_B.bias";
/// An embedding's factors, which the files have transposed.
inline constexpr std::string_view table_down = ".lora_embedding_B";
inline constexpr std::string_view table_up = ".lora_embedding_A";
inline constexpr std::string_view base_layer = ".base_layer";

/// PEFT saves the table and the head beside their adapters, though they are frozen.
inline bool is_saved_frozen(const std::string& key) {
  return matches_any(
      {"*lm_head.base_layer.weight", "*embed_tokens.base_layer.weight", "*wte.base_layer.weight"},
      key);
}

/// PEFT gives a table or a head that it saves whole a weight of its own, unless it keeps the two
/// tied. Asked to do that, it may still overlook a table, and then stores nothing for the head.
inline Tying tying_of(const JsonView& json, bool adapts_table_and_head, bool saves_head) {
  if (json.flag("ensure_weight_tying") && adapts_table_and_head) return Tying::adapter;
  if (json.flag("ensure_weight_tying") && saves_head) return Tying::weight;
  const boost::json::value* modules = json.find("modules_to_save");
  if (modules == nullptr || !modules->is_array()) return Tying::weight;
  const bool unties = std::ranges::any_of(modules->get_array(), [](const auto& module) {
    return module.is_string() &&
           matches_any({"*lm_head", "*embed_tokens", "*wte"}, module.get_string().c_str());
  });
  return unties ? Tying::none : Tying::weight;
}

/// Settings that would change the results if they were passed over.
inline void refuse_other_adapters(const JsonView& json) {
  if (json.text("peft_type") != "LORA") json.refuse("peft_type", R"("LORA")");
  if (const boost::json::value* stacked = json.find("target_parameters");
      stacked != nullptr && *stacked != boost::json::array()) {
    json.refuse("target_parameters",
                "empty, because adapters of stacked experts are not "
                "implemented; merge this one in PEFT first");
  }
  // Variants keep coming, as flags or as blocks of their own.
  const std::vector<std::string> variants{
      "use_*", "*_config", "*_pattern", "*_tokens", "layer_replication", "trainable_token_indices"};
  const std::vector<std::string> harmless{"use_rslora", "eva_config", "megatron_config",
                                          "layers_pattern"};
  for (const auto& member : json.members()) {
    const std::string key(member.key());
    const boost::json::value& value = member.value();
    const bool off = value.is_null() || value == false || value == boost::json::object() ||
                     value == boost::json::array();
    if (!off && matches_any(variants, key) && !matches_any(harmless, key))
      json.refuse(key, "off, because that variant is not implemented");
  }
  const boost::json::value* start = json.find("init_lora_weights");
  if (start != nullptr && start->is_string() &&
      !matches_any({"gaussian", "eva", "orthogonal"}, json.text("init_lora_weights"))) {
    json.refuse("init_lora_weights",
                "one that leaves the base weights as they are; have PEFT convert it to plain LoRA");
  }
}

/// Those under which a container's adapter may name the text part of it.
inline std::vector<Spelling> container_spellings() {
  std::vector<Spelling> all;
  for (const Family& family : known_families()) {
    if (!family.container.model_type.empty())
      all.insert(all.end(), family.other_spellings.begin(), family.other_spellings.end());
  }
  return all;
}

/// An adapter's tensors, under the names of their parameters. That of a container loses those of
/// its other parts, as its model does.
inline std::vector<std::pair<std::string, std::string>> keys_and_names(const Safetensors& file,
                                                                       const std::string& prefix) {
  std::vector<std::string> keys = file.names();
  Spelling undone;
  for (const Spelling& spelled : container_spellings()) {
    const std::string layers = concat(root, spelled("model.layers."));
    if (std::none_of(keys.begin(), keys.end(),
                     [&](const std::string& key) { return key.starts_with(layers); }))
      continue;
    std::erase_if(keys, [&](const std::string& key) { return matches_any(spelled.others, key); });
    for (const Renaming& renaming : spelled.renamings)
      undone.renamings.push_back({renaming.to, renaming.from});
  }
  std::vector<std::pair<std::string, std::string>> all;
  for (const std::string& key : keys) {
    require(key.starts_with(root), file.path(), " has the tensor ", key, ", which is not under ",
            root);
    std::string name = undone(key.substr(root.size()));
    if (const std::size_t at = name.rfind(base_layer); at != std::string::npos)
      name.erase(at, base_layer.size());
    all.emplace_back(key, prefix + name);
  }
  return all;
}

inline Safetensors open(const std::string& folder) {
  require(!path_exists(folder + "/adapter_model.bin") ||
              path_exists(folder + "/adapter_model.safetensors"),
          folder, " has adapter_model.bin; save it again with PEFT's safe_serialization");
  return Safetensors(folder + "/adapter_model.safetensors");
}

/// If the tensor of this name belongs to a tied layer, the parameter that the layer shares.
template <Backend B>
const ParameterRecord* shared_original(const ShardedModel<B>& model, const std::string& name) {
  const auto holds_it = [&](const std::string& layer) { return name.starts_with(layer + "."); };
  const bool is_factor = name.ends_with(down) || name.ends_with(up);
  if (model.has_parameter(name) || !(is_factor || name.ends_with(".weight"))) return nullptr;
  for (const ParameterRecord& record : model.parameters()) {
    if (record.in_adapter == is_factor && std::ranges::any_of(record.tied_layers, holds_it))
      return &record;
  }
  return nullptr;
}

}  // namespace detail::peft

/// Returns the `LoraOptions` that match the adapters in a PEFT folder, for a model whose parameter
/// names start with `prefix`. The targets and the trainable parameters are inferred from the
/// folder's tensors. Throws on any LoRA variant except rsLoRA and `lora_bias`.
inline LoraOptions read_adapter_config(const std::string& folder, const std::string& prefix = "") {
  namespace peft = detail::peft;
  const std::string path = folder + "/adapter_config.json";
  const boost::json::object object = detail::read_json_object(path);
  const detail::JsonView json(object, path);
  peft::refuse_other_adapters(json);
  LoraOptions options{.rank = json.integer("r", {1, LoraOptions::max_rank + 1}, 8),
                      .alpha = static_cast<float>(json.positive("lora_alpha", 8.0)),
                      .dropout = static_cast<float>(json.fraction("lora_dropout")),
                      .rank_stabilized = json.flag("use_rslora")};
  const Safetensors file = peft::open(folder);
  bool adapts_table = false;
  for (const auto& [key, name] : peft::keys_and_names(file, prefix)) {
    adapts_table = adapts_table || name.ends_with(peft::table_down);
    options.up_bias = options.up_bias || name.ends_with(peft::up_bias);
    if (name.ends_with(peft::down) || name.ends_with(peft::table_down)) {
      options.targets.push_back(name.substr(0, name.rfind(".lora_")));
    } else if (name.find(".lora_") == std::string::npos && !peft::is_saved_frozen(key)) {
      options.trainable.push_back(name);
    }
  }
  detail::require(!options.targets.empty(), file.path(), " has no adapter");
  const bool adapts_head = std::ranges::count(options.targets, prefix + "lm_head") > 0;
  const bool saves_head = std::ranges::count(options.trainable, prefix + "lm_head.weight") > 0;
  options.tying = peft::tying_of(json, adapts_table && adapts_head, saves_head);
  return options;
}

/// Loads a PEFT folder into a model that was built with matching adapters; see
/// `read_adapter_config`. All ranks must call this together. If the adapted layers, the LoRA rank
/// or the scale differ, it throws and changes nothing.
template <Backend B>
void load_adapter(ShardedModel<B>& model, const std::string& folder,
                  const std::string& prefix = "") {
  namespace peft = detail::peft;
  const LoraOptions saved = read_adapter_config(folder, prefix);
  const std::optional<LoraOptions>& own = model.lora();
  detail::require(
      own && !own->mixer && !own->mora && !own->pissa, folder,
      " needs a model with plain LoRA; set EngineOptions::lora to read_adapter_config's");
  detail::require(std::abs(own->scale() - saved.scale()) <= 1e-6F * saved.scale(), folder,
                  " has a scale of ", saved.scale(), ", but the model's adapters one of ",
                  own->scale());
  for (const detail::AdaptedLayer& layer : model.adapted_layers()) {
    detail::require(!layer.name.starts_with(prefix) ||
                        std::count(saved.targets.begin(), saved.targets.end(), layer.name) > 0,
                    folder, " has no adapter for ", layer.name);
  }
  const Safetensors file = peft::open(folder);
  std::vector<detail::StoredTensor> tensors;
  const auto stored = peft::keys_and_names(file, prefix);
  for (const auto& [key, name] : stored) {
    if (const ParameterRecord* original = peft::shared_original(model, name)) {
      detail::require(own->tying == saved.tying, folder, " saves ", name,
                      " apart from the layer that it is tied to; use read_adapter_config's tying");
      // As in PEFT, a head's weight that is stored alone is also the table's.
      const auto is_original = [&](const auto& entry) { return entry.second == original->name; };
      if (!original->in_adapter && std::ranges::none_of(stored, is_original))
        tensors.push_back({key, {original}});
      continue;
    }
    detail::StoredTensor stack{key, {}};  // A fused layer's is stacked from those of its parts.
    for (const detail::AdaptedLayer& layer : model.adapted_layers()) {
      const detail::Adapter& adapter = layer.adapter;
      if (name == detail::concat(layer.name, peft::up)) stack.parts.push_back(&adapter.up.record());
      if (name == detail::concat(layer.name, peft::up_bias) && adapter.up_bias)
        stack.parts.push_back(&adapter.up_bias.record());
    }
    if (stack.parts.empty()) {
      detail::require(model.has_parameter(name), file.path(), " has the tensor ", key,
                      ", but the model has no ", name);
      const ParameterRecord& record = model.parameter(name);
      detail::require(
          !record.tied || saved.tying != Tying::none, folder, " saves ", name,
          " apart from the layers that are tied to it; use read_adapter_config's tying");
      stack = {key,
               {&record},
               detail::gpt_stores_transposed(name) || name.ends_with(peft::table_down) ||
                   name.ends_with(peft::table_up)};
    }
    tensors.push_back(stack);
  }
  const detail::StoredSource source(file, tensors);
  for (const ParameterRecord& record : model.parameters()) {
    detail::require(
        !record.in_adapter || !record.name.starts_with(prefix) || source.has(record.name),
        file.path(), " lacks ", record.name);
  }
  model.load(source, source.names());
}

}  // namespace zeropar
