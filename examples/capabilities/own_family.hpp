#pragma once

// The first Gemma, as a family that the library does not have.

#include <zeropar/zeropar.hpp>

namespace outside {

namespace zp = zeropar;

inline void register_first_gemma() {
  zp::register_family({
      .model_type = "gemma",
      .architecture = "GemmaForCausalLM",
      .defaults = {.kv_heads = 16,
                   .head_size = 256,
                   .max_positions = 8192,
                   .tied_head = true,
                   .padding_id = 0,
                   .norm_gain = zp::NormGain::one_plus_weight,
                   .activation = zp::Activation::gelu,
                   .scales_embeddings = true},
      .keys = {zp::config_keys::activation("hidden_act"), zp::config_keys::rotary(),
               zp::config_keys::flag<&zp::LlamaConfig::attention_bias>("attention_bias"),
               zp::config_keys::refused("use_bidirectional_attention")},
  });
}

}  // namespace outside
