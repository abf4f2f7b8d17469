#pragma once

#include "zeropar/huggingface/families/gemma2.hpp"

namespace zeropar::detail::families {

/// Each type of layer has its own positions. `rope_scaling` adds to those of the full layers.
inline void read_two_rotaries(const ConfigJson& json, const char* name, LlamaConfig& c) {
  const boost::json::object none;
  const ConfigJson absent(none, "");
  const auto child = [&](const ConfigJson& parent, const char* key) {
    return parent.find(key) != nullptr ? parent.child(key) : absent;
  };
  const ConfigJson both = child(json, "rope_parameters");
  for (const auto& member : both.members()) {
    if (member.key() != "full_attention" && member.key() != "sliding_attention")
      json.refuse("rope_parameters", R"(given for "full_attention" and "sliding_attention")");
  }
  const ConfigJson local = child(both, "sliding_attention");
  if (local.text(rope_type_key(local), "default") != "default")
    local.refuse(rope_type_key(local), R"("default")");
  c.window_rope_theta = local.positive("rope_theta", json.positive(name, 10000.0));

  boost::json::object merged = child(both, "full_attention").members();
  if (both.members().empty()) merged["rope_type"] = "default";
  const ConfigJson added = child(json, "rope_scaling");
  for (const auto& member : added.members()) merged[member.key()] = member.value();
  const ConfigJson full(merged, json.origin() + ": the full layers' rotary settings");
  for (const ConfigJson* part : {&json, &local, &full}) refuse_partial_rotation(*part);
  c.rope_theta = full.positive("rope_theta", json.positive("rope_theta", c.rope_theta));
  c.rope_scaling =
      read_scaling(full, full.text(rope_type_key(full), "default"), 0.0, c.max_positions);
  if (!c.rope_scaling.truncates) full.refuse("truncate", "true, which transformers assumes here");
}

inline void write_two_rotaries(const LlamaConfig& c, const char* name, boost::json::object& json) {
  write_rotary(c, name, json);
  json[name] = c.window_rope_theta > 0.0 ? c.window_rope_theta : c.rope_theta;
}

inline Family gemma3() {
  Family family = gemma("gemma3_text", "Gemma3ForCausalLM",
                        {{"rope_local_base_freq", read_two_rotaries, write_two_rotaries},
                         periodic_windows<6>("sliding_window_pattern"),
                         config_keys::refused("attn_logit_softcapping")});
  family.defaults.vocabulary = 262208;
  family.defaults.max_positions = 131072;
  family.defaults.rope_theta = 1e6;
  family.defaults.query_key_norm = QueryKeyNorm::per_head;

  const std::vector<std::string> images{"*vision_tower.*", "*multi_modal_projector.*"};
  const Spelling published{
      {{"model.", "language_model.model."}, {"lm_head", "language_model.lm_head"}}, images};
  const Spelling in_memory{{{"model.", "model.language_model."}}, images};
  family.other_spellings = {published, in_memory};
  family.container = {"gemma3", "text_config", in_memory};
  return family;
}

}  // namespace zeropar::detail::families
