#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "zeropar/io/json.hpp"
#include "zeropar/models/llama.hpp"

namespace zeropar {
namespace detail {

inline void refuse_partial_rotation(const JsonView& json) {
  const char* key = "partial_rotary_factor";
  if (json.positive(key, 1.0) != 1.0) json.refuse(key, "1");
}

/// `json` is the object of rotary settings within `config`.
inline RotaryScaling read_rotary_scaling(const JsonView& json, const JsonView& config,
                                         Index max_positions) {
  refuse_partial_rotation(json);
  const char* key = json.find("rope_type") != nullptr ? "rope_type" : "type";
  const std::string type = json.text(key, "default");
  if (type == "default") return {};
  if (type == "linear") return {RotaryScaling::Kind::linear, json.positive("factor")};
  if (type != "llama3") json.refuse(key, R"("default", "linear" or "llama3")");
  const char* original = "original_max_position_embeddings";
  const JsonView& holder = config.find(original) != nullptr ? config : json;
  const RotaryScaling scaling{RotaryScaling::Kind::llama3, json.positive("factor"),
                              json.positive("low_freq_factor"), json.positive("high_freq_factor"),
                              holder.positive(original, static_cast<double>(max_positions))};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    json.refuse("high_freq_factor", "above low_freq_factor");
  }
  return scaling;
}

/// As in transformers, the older key replaces the newer one whole, unless it is empty.
inline void read_rotary(const JsonView& json, LlamaConfig& config) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (json.find(key) == nullptr || json.child(key).members().empty()) continue;
    const JsonView rope = json.child(key);
    for (const char* layer_type : {"full_attention", "sliding_attention"}) {
      if (rope.members().contains(layer_type)) json.refuse(key, "the same for all types of layer");
    }
    config.rope_theta = rope.positive("rope_theta", config.rope_theta);
    config.rope_scaling = read_rotary_scaling(rope, json, config.max_positions);
    return;
  }
}

/// The `model_type` of a Llama with parts that transformers would leave out in silence. Its config
/// names the type that it extends in another key.
inline constexpr const char* extended_llama = "zeropar_llama";
inline constexpr const char* extended_type_key = "extends_model_type";

inline std::string llama_type(const JsonView& json) {
  const std::string type = json.text("model_type", "");
  return type == extended_llama ? json.text(extended_type_key, "llama") : type;
}

/// Settings that would change the results if they were passed over.
inline void refuse_other_models(const JsonView& json) {
  const std::string type = llama_type(json);
  if (type != "llama" && type != "qwen2" && type != "mistral") {
    json.refuse("model_type", R"("llama", "qwen2" or "mistral")");
  }
  refuse_partial_rotation(json);
  if (json.find("is_causal") != nullptr && !json.flag("is_causal"))
    json.refuse("is_causal", "true");
  const std::string activation = json.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") json.refuse("hidden_act", R"("silu")");
  if (json.find("quantization_config") != nullptr) {
    json.refuse("quantization_config", "absent, because quantized weights cannot be trained");
  }
}

/// For these keys null means none, while a missing one has a default.
inline Index size_or_none(const JsonView& json, const char* key, Index if_missing) {
  return json.integer(key, {1, Index{1} << 40}, json.members().contains(key) ? 0 : if_missing);
}

/// Whether any layer of a Qwen2 attends through the window.
inline bool has_windowed_layer(const JsonView& json, Index layers) {
  const boost::json::value* types = json.find("layer_types");
  if (types == nullptr) return json.integer("max_window_layers", {0, Index{1} << 40}, 28) < layers;
  const char* expected = R"(a list of "full_attention" and "sliding_attention")";
  if (!types->is_array()) json.refuse("layer_types", expected);
  bool windowed = false;
  for (const boost::json::value& type : types->get_array()) {
    if (type == "full_attention") continue;
    if (type != "sliding_attention") json.refuse("layer_types", expected);
    windowed = true;
  }
  return windowed;
}

/// Qwen2 and Mistral are Llamas with fixed biases, a window, and defaults of their own.
inline void read_relative(const JsonView& json, bool qwen2, LlamaConfig& config) {
  config.attention_bias = config.mlp_bias = false;
  config.qkv_bias = qwen2;
  config.kv_heads = size_or_none(json, "num_key_value_heads", qwen2 ? 32 : 8);
  if (json.find("max_position_embeddings") == nullptr)
    config.max_positions = qwen2 ? 32768 : 131072;
  if (!qwen2 || (has_windowed_layer(json, config.layers) && json.flag("use_sliding_window"))) {
    config.sliding_window = size_or_none(json, "sliding_window", 4096);
  }
}

inline LlamaConfig read_llama_settings(const JsonView& json) {
  refuse_other_models(json);

  constexpr Range sizes{1, (Index{1} << 24) + 1};
  LlamaConfig config{
      .vocabulary = json.integer("vocab_size", sizes),
      .hidden = json.integer("hidden_size", sizes),
      .intermediate = json.integer("intermediate_size", sizes),
      .layers = json.integer("num_hidden_layers", {1, 4097}),
      .heads = json.integer("num_attention_heads", sizes),
      .kv_heads = json.integer("num_key_value_heads", sizes, 0),
      .head_size = json.integer("head_dim", sizes, 0),
      .max_positions = json.integer("max_position_embeddings", {1, Index{1} << 40}, 2048),
      .norm_epsilon = static_cast<float>(json.positive("rms_norm_eps", 1e-6)),
      .rope_theta = json.positive("rope_theta", 10000.0),
      .attention_bias = json.flag("attention_bias"),
      .mlp_bias = json.flag("mlp_bias"),
      .tied_head = json.flag("tie_word_embeddings"),
      .init_deviation = static_cast<float>(json.positive("initializer_range", 0.02)),
      .attention_dropout = static_cast<float>(json.fraction("attention_dropout")),
      .residual_dropout = static_cast<float>(json.fraction("residual_dropout")),
      .learned_positions = json.flag("use_position_embedding"),
      .global_layer = json.flag("use_global_layer")};
  if (const std::string type = llama_type(json); type != "llama") {
    read_relative(json, type == "qwen2", config);
  }
  if (json.find("pad_token_id") != nullptr) {  // a negative one counts from the end
    const Index id = json.integer("pad_token_id", {-config.vocabulary, config.vocabulary});
    config.padding_id = static_cast<Token>(id < 0 ? id + config.vocabulary : id);
  }
  read_rotary(json, config);
  return config;
}

}  // namespace detail

/// The settings in `folder`/config.json of a Llama, Qwen2 or Mistral, with transformers' defaults
/// for the optional ones. Throws, naming the file, on one that `Llama` cannot honour.
inline LlamaConfig read_llama_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return detail::resolved_in(path,
                             detail::read_llama_settings({detail::read_json_object(path), path}));
}

}  // namespace zeropar
