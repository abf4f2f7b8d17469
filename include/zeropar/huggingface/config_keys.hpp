#pragma once

// This header describes the keys of a config.json: how each is read into a `LlamaConfig`, and
// written from one.

#include <string>
#include <type_traits>
#include <vector>

#include "zeropar/io/json_text.hpp"
#include "zeropar/models/llama_config.hpp"

namespace zeropar {

/// A parsed config.json. Its typed readers name the file and the key in their errors.
using ConfigJson = detail::JsonView;

/// Reads and writes one setting of a config.json. When `read` is called, `config` holds the
/// family's default, which must stay if the key is missing. A setting that spans several keys may
/// ignore `name`.
struct ConfigKey {
  const char* name;
  void (*read)(const ConfigJson& json, const char* name, LlamaConfig& config);
  void (*write)(const LlamaConfig& config, const char* name, boost::json::object& json) = nullptr;
};

namespace detail {

inline constexpr Range model_sizes{1, (Index{1} << 24) + 1};

}  // namespace detail

namespace config_keys {

/// Returns a key for a positive integer. The key is required unless the family has a default.
template <Index LlamaConfig::* Member, Index Most = detail::model_sizes.end - 1>
ConfigKey size(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            c.*Member = json.integer(name, {1, Most + 1},
                                     c.*Member > 0 ? std::optional(c.*Member) : std::nullopt);
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            json[name] = c.*Member;
          }};
}

/// Returns a key for a positive number or null. Null corresponds to 0 in the member.
template <auto Member>
ConfigKey optional(const char* key) {
  using Number = std::remove_cvref_t<decltype(LlamaConfig{}.*Member)>;
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (!json.members().contains(name)) return;
            if constexpr (std::is_same_v<Number, Index>) {
              c.*Member = json.integer(name, detail::model_sizes, 0);
            } else {
              c.*Member = static_cast<Number>(json.positive(name, 0.0));
            }
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            json[name] = nullptr;
            if constexpr (std::is_same_v<Number, Index>) {
              if (c.*Member > 0) json[name] = c.*Member;
            } else {
              if (c.*Member > 0) json[name] = detail::as_written(c.*Member);
            }
          }};
}

/// Returns a key for a positive number.
template <float LlamaConfig::* Member>
ConfigKey positive(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            c.*Member = static_cast<float>(json.positive(name, c.*Member));
          },
          optional<Member>(key).write};
}

/// Returns a key for a number in [0, 1). If `Always` is false, a 0 is not written.
template <float LlamaConfig::* Member, bool Always = true>
ConfigKey rate(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (json.find(name) != nullptr) c.*Member = static_cast<float>(json.fraction(name));
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            if (Always || c.*Member > 0.0F) json[name] = detail::as_written(c.*Member);
          }};
}

/// Returns a key for a boolean. If `Always` is false, only true is written.
template <bool LlamaConfig::* Member, bool Always = true>
ConfigKey flag(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (json.find(name) != nullptr) c.*Member = json.flag(name);
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            if (Always || c.*Member) json[name] = c.*Member;
          }};
}

/// Returns a key for the activation, which is SiLU or the tanh approximation of GELU.
inline ConfigKey activation(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (json.find(name) == nullptr) return;
            const std::string given = json.text(name);
            const bool gelu = given == "gelu_pytorch_tanh" || given == "gelu_new";
            if (!gelu && given != "silu" && given != "swish")
              json.refuse(name, R"("silu" or "gelu_pytorch_tanh")");
            c.activation = gelu ? Activation::gelu : Activation::silu;
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            json[name] = c.activation == Activation::gelu ? "gelu_pytorch_tanh" : "silu";
          }};
}

/// Returns a key for an unimplemented feature that would change the results. Reading throws unless
/// the key is absent or off.
inline ConfigKey refused(const char* key) {
  return {key, [](const ConfigJson& json, const char* name, LlamaConfig& /*config*/) {
            const boost::json::value* value = json.find(name);
            if (value == nullptr || *value == false || *value == boost::json::object() ||
                ConfigJson::as_integer(*value) == 0)
              return;
            json.refuse(name, "off, because it is not implemented");
          }};
}

}  // namespace config_keys

namespace detail {

inline void read_padding_id(const ConfigJson& json, const char* name, LlamaConfig& c) {
  if (json.members().contains(name)) c.padding_id.reset();
  if (json.find(name) == nullptr && c.padding_id.value_or(0) < c.vocabulary) return;
  const Index id = json.integer(name, {-c.vocabulary, c.vocabulary});
  c.padding_id = static_cast<Token>(id < 0 ? id + c.vocabulary : id);  // It may count from the end.
}

inline void write_padding_id(const LlamaConfig& c, const char* name, boost::json::object& json) {
  json[name] = nullptr;
  if (c.padding_id) json[name] = *c.padding_id;
}

inline void refuse_other_models(const ConfigJson& json, const char* /*name*/, LlamaConfig& /*c*/) {
  if (json.find("is_causal") != nullptr && !json.flag("is_causal"))
    json.refuse("is_causal", "true");
  if (json.find("quantization_config") != nullptr)
    json.refuse("quantization_config", "absent, because quantized weights cannot be trained");
}

/// Those that every family has. The last three are zeropar's own.
inline std::vector<ConfigKey> common_keys() {
  using namespace config_keys;
  using C = LlamaConfig;
  return {{"", refuse_other_models},
          refused("per_layer_config"),
          size<&C::vocabulary>("vocab_size"),
          size<&C::hidden>("hidden_size"),
          size<&C::intermediate>("intermediate_size"),
          size<&C::layers, 4096>("num_hidden_layers"),
          size<&C::heads>("num_attention_heads"),
          optional<&C::kv_heads>("num_key_value_heads"),
          optional<&C::head_size>("head_dim"),
          size<&C::max_positions, (Index{1} << 40) - 1>("max_position_embeddings"),
          positive<&C::norm_epsilon>("rms_norm_eps"),
          flag<&C::tied_head>("tie_word_embeddings"),
          positive<&C::init_deviation>("initializer_range"),
          rate<&C::attention_dropout>("attention_dropout"),
          {"pad_token_id", read_padding_id, write_padding_id},
          rate<&C::residual_dropout, false>("residual_dropout"),
          flag<&C::learned_positions, false>("use_position_embedding"),
          flag<&C::global_layer, false>("use_global_layer")};
}

}  // namespace detail
}  // namespace zeropar
