#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

inline Family olmo2() {
  using namespace config_keys;
  return {
      "olmo2",
      "Olmo2ForCausalLM",
      {.norm_epsilon = 1e-5F,
       .padding_id = 1,
       .norms = NormPlaces::after,
       .query_key_norm = QueryKeyNorm::whole},
      {activation("hidden_act"), rotary(), flag<&LlamaConfig::attention_bias>("attention_bias")}};
}

}  // namespace zeropar::detail::families
