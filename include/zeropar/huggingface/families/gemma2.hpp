#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

/// Without `layer_types`, the last of every `Period` layers has no window. `key` may change that.
template <Index Period>
ConfigKey periodic_windows(const char* key) {
  return {key,
          [](const ConfigJson& json, const char* name, LlamaConfig& c) {
            c.sliding_window = json.integer("sliding_window", model_sizes, 4096);
            if (read_layer_types(json, c)) return;
            const Index period = json.integer(name, model_sizes, Period);
            for (Index layer = period - 1; layer < c.layers; layer += period)
              c.full_layers.push_back(layer);
          },
          [](const LlamaConfig& c, const char*, boost::json::object& json) {
            if (c.sliding_window > 0) json["sliding_window"] = c.sliding_window;
            write_layer_types(c, json);
          }};
}

/// What Gemma 2 and 3 have in common.
inline Family gemma(const char* model_type, const char* architecture,
                    std::initializer_list<ConfigKey> own) {
  using namespace config_keys;
  using C = LlamaConfig;
  const ConfigKey score_size{"query_pre_attn_scalar", size<&C::score_size>("").read,
                             [](const C& c, const char* name, boost::json::object& json) {
                               json[name] = c.score_size != 0 ? c.score_size : c.head_size;
                             }};
  Family family{
      model_type,
      architecture,
      {.vocabulary = 256000,
       .hidden = 2304,
       .intermediate = 9216,
       .layers = 26,
       .heads = 8,
       .kv_heads = 4,
       .head_size = 256,
       .max_positions = 8192,
       .tied_head = true,
       .padding_id = 0,
       .norms = NormPlaces::around,
       .norm_gain = NormGain::one_plus_weight,
       .activation = Activation::gelu,
       .scales_embeddings = true,
       .score_size = 256},
      {activation("hidden_activation"), flag<&C::attention_bias>("attention_bias"), score_size,
       optional<&C::logit_cap>("final_logit_softcapping"), refused("use_bidirectional_attention")}};
  family.keys.insert(family.keys.end(), own);
  return family;
}

inline Family gemma2() {
  Family family = gemma("gemma2", "Gemma2ForCausalLM",
                        {config_keys::rotary(), periodic_windows<2>(""),
                         config_keys::optional<&LlamaConfig::score_cap>("attn_logit_softcapping")});
  family.defaults.score_cap = 50.0F;
  family.defaults.logit_cap = 30.0F;
  return family;
}

}  // namespace zeropar::detail::families
