#pragma once

#include "zeropar/huggingface/family.hpp"

namespace zeropar::detail::families {

/// Phi-3 may turn a part of each head, and has two older names for LongRoPE.
inline void read_phi_rotary(const ConfigJson& json, const char* /*name*/, LlamaConfig& c) {
  c.rope_theta = json.positive("rope_theta", c.rope_theta);
  c.rotary_share = json.positive(rotary_share_key, 1.0);
  const std::optional<ConfigJson> rope = rope_of(json);
  if (!rope) return;
  c.rope_theta = rope->positive("rope_theta", c.rope_theta);
  c.rotary_share = rope->positive(rotary_share_key, c.rotary_share);
  const std::string type = rope->text(rope_type_key(*rope), "default");
  if (type == "default") return;
  if (type != "longrope" && type != "su" && type != "yarn")
    rope->refuse(rope_type_key(*rope), R"("default" or "longrope")");
  c.rope_scaling =
      read_scaling(*rope, "longrope", json.positive(original_context_key, 4096.0), c.max_positions);
}

inline void write_phi_rotary(const LlamaConfig& c, const char* name, boost::json::object& json) {
  write_rotary(c, name, json);
  json[rotary_share_key] = c.rotary_share;
  if (c.rope_scaling.kind != RotaryScaling::Kind::none)
    json[original_context_key] = static_cast<Index>(c.rope_scaling.original_context);
}

inline Family phi3() {
  using namespace config_keys;
  const Spelling fused{{{".q_proj.", ".qkv_proj."},
                        {".k_proj.", ".qkv_proj."},
                        {".v_proj.", ".qkv_proj."},
                        {".gate_proj.", ".gate_up_proj."},
                        {".up_proj.", ".gate_up_proj."}}};
  return {"phi3",
          "Phi3ForCausalLM",
          {.max_positions = 4096,
           .norm_epsilon = 1e-5F,
           .padding_id = 32000,
           .fused_projections = true},
          {activation("hidden_act"),
           {"", read_phi_rotary, write_phi_rotary},
           optional<&LlamaConfig::sliding_window>("sliding_window"),
           rate<&LlamaConfig::residual_dropout>("resid_pdrop")},
          fused};
}

}  // namespace zeropar::detail::families
