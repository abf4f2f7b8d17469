#pragma once

// A LlamaConfig as transformers' config.json: the reverse of read_llama_config.

#include <string>

#include "zeropar/huggingface/llama_config_reader.hpp"
#include "zeropar/io/json_text.hpp"

namespace zeropar::detail {

/// The `model_type` whose layers in transformers are those of `c`: `preferred`, if it is one.
inline std::string model_type_of(const LlamaConfig& c, const std::string& preferred) {
  const bool llama_biases = c.attention_bias || c.mlp_bias;
  if (c.qkv_bias && !c.attention_bias) {
    require(!c.mlp_bias, "transformers has no model with both qkv_bias and mlp_bias to export to");
    return "qwen2";
  }
  if (c.sliding_window == 0) return preferred == "mistral" && !llama_biases ? "mistral" : "llama";
  require(!llama_biases, "transformers has no model with both a sliding_window and ",
          c.mlp_bias ? "mlp_bias" : "attention_bias", " to export to");
  return "mistral";
}

inline boost::json::value rotary_scaling_json(const RotaryScaling& scaling) {
  if (scaling.kind == RotaryScaling::Kind::none) return nullptr;
  if (scaling.kind == RotaryScaling::Kind::linear) {
    return boost::json::object{{"rope_type", "linear"}, {"factor", scaling.factor}};
  }
  return boost::json::object{
      {"rope_type", "llama3"},
      {"factor", scaling.factor},
      {"low_freq_factor", scaling.low_frequency_factor},
      {"high_freq_factor", scaling.high_frequency_factor},
      {"original_max_position_embeddings", static_cast<Index>(scaling.original_context)}};
}

/// In the older spelling of the rotary settings, which every version of transformers reads.
inline boost::json::object settings_json(const LlamaConfig& c, const std::string& type) {
  const auto or_null = [](bool present, Index value) {
    return present ? boost::json::value(value) : boost::json::value();
  };
  boost::json::object json{{"vocab_size", c.vocabulary},
                           {"hidden_size", c.hidden},
                           {"intermediate_size", c.intermediate},
                           {"num_hidden_layers", c.layers},
                           {"num_attention_heads", c.heads},
                           {"num_key_value_heads", c.kv_heads},
                           {"head_dim", c.head_size},
                           {"hidden_act", "silu"},
                           {"max_position_embeddings", c.max_positions},
                           {"rms_norm_eps", as_written(c.norm_epsilon)},
                           {"rope_theta", c.rope_theta},
                           {"tie_word_embeddings", c.tied_head},
                           {"initializer_range", as_written(c.init_deviation)},
                           {"attention_dropout", as_written(c.attention_dropout)}};
  json["rope_scaling"] = rotary_scaling_json(c.rope_scaling);
  json["pad_token_id"] = or_null(c.padding_id.has_value(), c.padding_id.value_or(0));
  if (type == "llama") {
    json["attention_bias"] = c.attention_bias;
    json["mlp_bias"] = c.mlp_bias;
  } else {
    json["sliding_window"] = or_null(c.sliding_window > 0, c.sliding_window);
  }
  if (type == "qwen2") {
    json["use_sliding_window"] = c.sliding_window > 0;
    json["max_window_layers"] = 0;
  }
  if (c.residual_dropout > 0.0F) json["residual_dropout"] = as_written(c.residual_dropout);
  if (c.learned_positions) json["use_position_embedding"] = true;
  if (c.global_layer) json["use_global_layer"] = true;
  return json;
}

/// Turns `json`, which reads as `before`, into what reads as `after`, and keeps all that it can.
inline void update_settings(boost::json::object& json, const boost::json::object& before,
                            const boost::json::object& after) {
  const auto changed = [&](boost::json::string_view key) {
    return after.contains(key) && (!before.contains(key) || before.at(key) != after.at(key));
  };
  const bool rotary = changed("rope_theta") || changed("rope_scaling") ||
                      (changed("max_position_embeddings") && !after.at("rope_scaling").is_null());
  const bool window = changed("sliding_window") || changed("num_hidden_layers");
  const bool heads = changed("hidden_size") || changed("num_attention_heads");
  if (rotary) {
    json.erase("rope_parameters");
    json.erase("original_max_position_embeddings");  // it would override the one in rope_scaling
  }
  if (window) json.erase("layer_types");
  for (const auto& member : before) {
    if (!after.contains(member.key())) json.erase(member.key());
  }
  for (const auto& member : after) {
    const std::string key(member.key());
    // A key that is left out, or was overridden, depends on others.
    const bool follows = (rotary && key.starts_with("rope_")) ||
                         (window && key.find("window") != std::string::npos) ||
                         (heads && (key == "head_dim" || key == "num_key_value_heads"));
    if (follows || changed(key)) json[key] = member.value();
  }
}

/// The config.json of `source_folder` brought up to date, or a new one if that is empty.
inline boost::json::object llama_json(const LlamaConfig& config, const std::string& source_folder) {
  boost::json::object json;
  std::string source_type;
  if (source_folder.empty()) {
    json["bos_token_id"] = json["eos_token_id"] = nullptr;  // transformers would assume 1 and 2
  } else {
    const std::string path = source_folder + "/config.json";
    json = read_json_object(path);
    source_type = llama_type(JsonView(json, path));
  }
  const std::string type = model_type_of(config, source_type);
  boost::json::object before;
  if (!source_folder.empty()) before = settings_json(read_llama_config(source_folder), source_type);
  if (type != source_type) {  // each type has its own defaults, so none can be relied on
    update_settings(json, before, {});
    before.clear();
  }
  update_settings(json, before, settings_json(config, type));
  if (config.learned_positions || config.global_layer) {
    json["model_type"] = extended_llama;
    json[extended_type_key] = type;
    json.erase("architectures");
    return json;
  }
  json.erase(extended_type_key);
  json["model_type"] = type;
  json["architectures"].emplace_array().emplace_back(type == "llama"   ? "LlamaForCausalLM"
                                                     : type == "qwen2" ? "Qwen2ForCausalLM"
                                                                       : "MistralForCausalLM");
  return json;
}

}  // namespace zeropar::detail
