#pragma once

#include "zeropar/huggingface/families/qwen2.hpp"

namespace zeropar::detail::families {

inline Family qwen3() {
  Family family{"qwen3",
                "Qwen3ForCausalLM",
                {.kv_heads = 32,
                 .head_size = 128,
                 .max_positions = 32768,
                 .sliding_window = 4096,
                 .query_key_norm = QueryKeyNorm::per_head},
                qwen2().keys};
  family.keys.push_back(config_keys::flag<&LlamaConfig::attention_bias>("attention_bias"));
  return family;
}

}  // namespace zeropar::detail::families
