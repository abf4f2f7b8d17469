#pragma once

#include "zeropar/huggingface/families/qwen2.hpp"

namespace zeropar::detail::families {

inline void read_sparse_layers(const ConfigJson& json, const char* name, LlamaConfig& c) {
  c.expert_intermediate = json.integer("moe_intermediate_size", model_sizes, 768);
  const Index step = json.integer("decoder_sparse_step", model_sizes, 1);
  for (Index layer = 0; layer < c.layers; ++layer) {
    if ((layer + 1) % step != 0) c.dense_layers.push_back(layer);
  }
  const boost::json::value* dense = json.find(name);
  if (dense == nullptr) return;
  if (!dense->is_array()) json.refuse(name, "a list of layers");
  for (const boost::json::value& entry : dense->get_array()) {
    const std::optional<Index> layer = ConfigJson::as_integer(entry);
    if (!layer) json.refuse(name, "a list of layers");
    if (*layer >= 0 && *layer < c.layers) c.dense_layers.push_back(*layer);
  }
}

inline void write_sparse_layers(const LlamaConfig& c, const char* name, boost::json::object& json) {
  json["moe_intermediate_size"] =
      c.expert_intermediate != 0 ? c.expert_intermediate : c.intermediate;
  json["decoder_sparse_step"] = 1;
  json[name] = boost::json::array(c.dense_layers.begin(), c.dense_layers.end());
}

inline Family qwen3_moe() {
  using namespace config_keys;
  // In memory, transformers keeps each layer's experts as two tensors, and may save them so.
  const Spelling stacked{{{"#.gate_proj.weight", "gate_up_proj"},
                          {"#.up_proj.weight", "gate_up_proj"},
                          {"#.down_proj.weight", "down_proj"}}};
  return {"qwen3_moe",
          "Qwen3MoeForCausalLM",
          {.kv_heads = 4,
           .max_positions = 32768,
           .sliding_window = 4096,
           .query_key_norm = QueryKeyNorm::per_head,
           .experts = {.count = 128, .top_k = 8}},
          {activation("hidden_act"),
           rotary(),
           flag<&LlamaConfig::attention_bias>("attention_bias"),
           window_switch(),
           routing("num_experts"),
           renormalizes("norm_topk_prob"),
           {"mlp_only_layers", read_sparse_layers, write_sparse_layers}},
          {},
          {stacked}};
}

}  // namespace zeropar::detail::families
