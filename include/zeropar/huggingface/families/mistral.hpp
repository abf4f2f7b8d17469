#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

/// transformers reads one with `layer_types` as a Ministral, which follows them.
inline Family mistral() {
  using namespace config_keys;
  const ConfigKey layer_types{
      "", [](const ConfigJson& json, const char*, LlamaConfig& c) { read_layer_types(json, c); },
      [](const LlamaConfig& c, const char*, boost::json::object& json) {
        if (!c.full_layers.empty()) write_layer_types(c, json);
      }};
  return {"mistral",
          "MistralForCausalLM",
          {.kv_heads = 8, .max_positions = 131072, .sliding_window = 4096},
          {activation("hidden_act"), rotary(),
           optional<&LlamaConfig::sliding_window>("sliding_window"), layer_types}};
}

inline Family ministral() {
  Family family = mistral();
  family.model_type = "ministral";
  family.architecture = "MinistralForCausalLM";
  return family;
}

}  // namespace zeropar::detail::families
