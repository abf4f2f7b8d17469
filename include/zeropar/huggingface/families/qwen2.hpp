#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

/// Qwen's window counts only if it is switched on.
inline ConfigKey window_switch() {
  static const ConfigKey window =
      config_keys::optional<&LlamaConfig::sliding_window>("sliding_window");
  return {"use_sliding_window",
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (json.flag(name)) return window.read(json, window.name, c);
            c.sliding_window = 0;
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            window.write(c, window.name, json);
            json[name] = c.sliding_window > 0;
          }};
}

/// Without `layer_types`, so many layers at the start have no window.
inline ConfigKey first_full_layers() {
  return {"max_window_layers",
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            if (read_layer_types(json, c)) return;
            const Index full = std::min(c.layers, json.integer(name, {0, Index{1} << 40}, 28));
            for (Index layer = 0; layer < full; ++layer) c.full_layers.push_back(layer);
          },
          [](const LlamaConfig& c, const char* name, boost::json::object& json) {
            json[name] = 0;
            if (!c.full_layers.empty()) write_layer_types(c, json);
          }};
}

inline Family qwen2() {
  using namespace config_keys;
  return {"qwen2",
          "Qwen2ForCausalLM",
          {.kv_heads = 32, .max_positions = 32768, .qkv_bias = true, .sliding_window = 4096},
          {activation("hidden_act"), rotary(), window_switch(), first_full_layers()}};
}

}  // namespace zeropar::detail::families
