#pragma once

// This header handles the keys of a config.json that say which layers have a sliding window or
// experts.

#include "zeropar/huggingface/config_keys.hpp"

namespace zeropar::detail {

/// If there are `layer_types`, they fill `full_layers`, and the result is true.
inline bool read_layer_types(const ConfigJson& json, LlamaConfig& c) {
  const boost::json::value* types = json.find("layer_types");
  if (types == nullptr) return false;
  const std::string expected =
      concat(R"("full_attention" or "sliding_attention" for each of the )", c.layers, " layers");
  if (!types->is_array() || std::ssize(types->get_array()) != c.layers)
    json.refuse("layer_types", expected);
  for (Index layer = 0; layer < c.layers; ++layer) {
    const boost::json::value& type = types->get_array()[to_size(layer)];
    if (type == "full_attention") {
      c.full_layers.push_back(layer);
    } else if (type != "sliding_attention") {
      json.refuse("layer_types", expected);
    }
  }
  return true;
}

inline void write_layer_types(const LlamaConfig& c, boost::json::object& json) {
  boost::json::array& types = json["layer_types"].emplace_array();
  for (Index layer = 0; layer < c.layers; ++layer)
    types.emplace_back(c.has_window(layer) ? "sliding_attention" : "full_attention");
}

/// `name` is the key of their count. transformers takes either of two.
inline void read_routing(const ConfigJson& json, const char* name, LlamaConfig& c) {
  ExpertOptions& o = c.experts;
  o.gate = Gate::softmax;
  constexpr Range counts{1, ExpertOptions::max_count + 1};
  const char* other = std::string_view(name) == "num_experts" ? "num_local_experts" : "num_experts";
  o.count = json.integer(name, counts, json.integer(other, counts, o.count));
  if (json.integer(other, counts, o.count) != o.count)
    json.refuse(other, concat("equal to ", name));
  o.top_k = json.integer("num_experts_per_tok", {1, counts.end}, o.top_k);
  const boost::json::value* weight = json.find("router_aux_loss_coef");
  const bool balances = json.flag("output_router_logits") &&
                        (weight == nullptr || ConfigJson::as_integer(*weight) != 0);
  o.balance_weight =
      balances ? static_cast<float>(json.positive("router_aux_loss_coef", 0.001)) : 0.0F;
}

inline void write_routing(const LlamaConfig& c, const char* name, boost::json::object& json) {
  json[name] = c.experts.count;
  json["num_experts_per_tok"] = c.experts.top_k.value_or(1);
  const bool balances = c.experts.count > 0 && c.experts.balance_weight > 0.0F;
  json["output_router_logits"] = balances;
  if (balances) json["router_aux_loss_coef"] = as_written(c.experts.balance_weight);
}

}  // namespace zeropar::detail

namespace zeropar::config_keys {

/// Returns a key for `ExpertOptions::renormalizes`. A missing key means false.
inline ConfigKey renormalizes(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            c.experts.renormalizes = json.flag(name);
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            json[name] = c.experts.renormalizes;
          }};
}

/// Returns a key for experts with the softmax gate. `key` holds their number. It also handles
/// `num_experts_per_tok`, `output_router_logits` and `router_aux_loss_coef`.
inline ConfigKey routing(const char* key) {
  return {key, detail::read_routing, detail::write_routing};
}

}  // namespace zeropar::config_keys
