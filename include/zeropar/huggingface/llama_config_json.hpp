#pragma once

// This header reads and writes a `LlamaConfig` as a config.json, using the keys of its family.

#include <string>
#include <utility>

#include "zeropar/huggingface/families.hpp"

namespace zeropar {
namespace detail {

/// The `model_type` of a Llama with parts that transformers would leave out in silence. Its config
/// names the type that it extends in another key.
inline constexpr const char* extended_llama = "zeropar_llama";
inline constexpr const char* extended_type_key = "extends_model_type";

inline std::string llama_type(const JsonView& json) {
  const std::string type = json.text("model_type", "");
  return type == extended_llama ? json.text(extended_type_key, "llama") : type;
}

inline bool is_container(const JsonView& json, const Family& family) {
  return llama_type(json) == family.container.model_type;
}

/// The object that has the family's keys. A container decides whether the head is tied.
inline boost::json::object own_settings(const JsonView& json, const Family& family) {
  if (!is_container(json, family)) return json.members();
  boost::json::object own = json.child(family.container.config_key).members();
  own.erase("tie_word_embeddings");
  for (const char* key :
       {"tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id"}) {
    if (const boost::json::value* value = json.find(key)) own[key] = *value;
  }
  return own;
}

inline std::vector<ConfigKey> keys_of(const Family& family) {
  std::vector<ConfigKey> keys = common_keys();
  keys.insert(keys.end(), family.keys.begin(), family.keys.end());
  return keys;
}

inline LlamaConfig read_as(const Family& family, const boost::json::object& settings,
                           const std::string& origin) {
  LlamaConfig config = family.defaults;
  for (const ConfigKey& key : keys_of(family)) key.read({settings, origin}, key.name, config);
  return resolved_in(origin, config);
}

inline LlamaConfig read_llama_settings(const JsonView& json) {
  const Family* family = family_named(llama_type(json));
  if (family == nullptr) json.refuse("model_type", "one of " + known_model_types());
  return read_as(*family, own_settings(json, *family), json.origin());
}

inline boost::json::object written_as(const Family& family, const LlamaConfig& config) {
  boost::json::object json;
  for (const ConfigKey& key : keys_of(family)) {
    if (key.write != nullptr) key.write(config, key.name, json);
  }
  return json;
}

/// `config` is resolved.
inline bool reads_back(const Family& family, const boost::json::object& json, LlamaConfig config) {
  config.end_of_document.reset();
  try {
    const LlamaConfig found = read_as(family, json, "");
    // The text leaves out the fields that this kind of scaling does not use.
    if (scaling_json(found.rope_scaling) == scaling_json(config.rope_scaling))
      config.rope_scaling = found.rope_scaling;
    return found == config;
  } catch (const Error&) {
    return false;
  }
}

/// The family whose layers in transformers are those of `config`: `preferred`, if it is one.
inline const Family& family_for(const LlamaConfig& config, const Family* preferred) {
  const auto fits = [&](const Family& f) { return reads_back(f, written_as(f, config), config); };
  if (preferred != nullptr && fits(*preferred)) return *preferred;
  for (const Family& family : known_families()) {
    if (fits(family)) return family;
  }
  fail("transformers has no model to export to with these settings together: ", config.variants());
}

/// A source's settings as those of `config`. It keeps as much of their spelling as it can.
inline void update_settings(boost::json::object& json, const Family& from, const Family& to,
                            const LlamaConfig& config, const std::string& origin) {
  const boost::json::object before = written_as(from, read_as(from, json, origin));
  const boost::json::object after = written_as(to, config);
  for (const auto& member : before) {
    if (!after.contains(member.key())) json.erase(member.key());
  }
  for (const auto& member : after) {
    const boost::json::value* old = before.if_contains(member.key());
    if (old == nullptr || *old != member.value()) json[member.key()] = member.value();
  }
  if (&from == &to && reads_back(to, json, config)) return;
  // Some keys override others, and those that are left out follow from others.
  for (const char* key : {"rope_parameters", original_context_key, rotary_share_key, "layer_types",
                          "num_experts", "num_local_experts"})
    json.erase(key);
  for (const auto& member : after) json[member.key()] = member.value();
  require(reads_back(to, json, config), origin,
          " has settings that contradict the model's; export with no source folder");
}

/// The config.json of `source_folder` brought up to date, or a new one if that is empty.
inline boost::json::object llama_json(const LlamaConfig& config, const std::string& source_folder) {
  const std::string path = source_folder + "/config.json";
  const boost::json::object source =
      source_folder.empty() ? boost::json::object() : read_json_object(path);
  const Family* from = family_named(llama_type({source, path}));
  if (!source_folder.empty()) read_llama_settings({source, path});
  const Family& to = family_for(config, from);
  boost::json::object json =
      from != nullptr ? own_settings({source, path}, *from) : written_as(to, config);
  if (from != nullptr) {
    update_settings(json, *from, to, config, path);
  } else {
    json["bos_token_id"] = json["eos_token_id"] = nullptr;  // transformers would assume some
  }
  if (config.learned_positions || config.global_layer) {
    json["model_type"] = extended_llama;
    json[extended_type_key] = to.model_type;
    json.erase("architectures");
    return json;
  }
  json.erase(extended_type_key);
  json["model_type"] = to.model_type;
  json["architectures"].emplace_array().emplace_back(to.architecture);
  return json;
}

}  // namespace detail

/// Reads `folder`/config.json of any registered family. Missing optional keys take the defaults of
/// transformers. Throws, naming the file, on a setting that `Llama` does not support.
inline LlamaConfig read_llama_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return detail::read_llama_settings({detail::read_json_object(path), path});
}

}  // namespace zeropar
