#pragma once

#include "zeropar/huggingface/families/qwen3_moe.hpp"

namespace zeropar::detail::families {

inline Family mixtral() {
  using namespace config_keys;
  const Spelling published{{{".mlp.", ".block_sparse_moe."},
                            {".gate_proj.", ".w1."},
                            {".down_proj.", ".w2."},
                            {".up_proj.", ".w3."}}};
  return {
      "mixtral",
      "MixtralForCausalLM",
      {.kv_heads = 8,
       .max_positions = 131072,
       .norm_epsilon = 1e-5F,
       .rope_theta = 1e6,
       .experts = {.count = 8, .top_k = 2}},
      {activation("hidden_act"), rotary(), optional<&LlamaConfig::sliding_window>("sliding_window"),
       routing("num_local_experts"), refused("router_jitter_noise")},
      published,
      qwen3_moe().other_spellings,
      {},
      true};
}

}  // namespace zeropar::detail::families
