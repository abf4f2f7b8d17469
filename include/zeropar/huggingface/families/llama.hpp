#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

inline Family llama() {
  using namespace config_keys;
  return {"llama",
          "LlamaForCausalLM",
          {},
          {activation("hidden_act"), rotary(), flag<&LlamaConfig::attention_bias>("attention_bias"),
           flag<&LlamaConfig::mlp_bias>("mlp_bias")}};
}

}  // namespace zeropar::detail::families
