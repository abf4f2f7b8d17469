#pragma once

// This header handles the keys of a config.json for rotary position embeddings. It writes their
// older form, which every version of transformers reads.

#include <cmath>
#include <string>
#include <vector>

#include "zeropar/huggingface/config_keys.hpp"

namespace zeropar {
namespace detail {

inline constexpr const char* original_context_key = "original_max_position_embeddings";
inline constexpr const char* rotary_share_key = "partial_rotary_factor";

inline PairFactors read_pair_factors(const ConfigJson& rope, const char* key) {
  const boost::json::value* list = rope.find(key);
  const std::string expected = concat("a list of up to ", PairFactors::most, " positive numbers");
  if (list == nullptr || !list->is_array() || list->get_array().size() > PairFactors::most)
    rope.refuse(key, expected);
  std::vector<float> factors;
  for (const boost::json::value& entry : list->get_array()) {
    const double factor = entry.is_number() ? entry.to_number<double>() : 0.0;
    if (factor < 1e-30 || factor > 1e30) rope.refuse(key, expected);
    factors.push_back(static_cast<float>(factor));
  }
  return PairFactors(factors);
}

/// transformers reads a 0 in YaRN's settings as their absence.
inline double unless_zero(const ConfigJson& rope, const char* key, double fallback) {
  const boost::json::value* value = rope.find(key);
  return value != nullptr && ConfigJson::as_integer(*value) == 0 ? fallback
                                                                 : rope.positive(key, fallback);
}

inline void read_yarn(const ConfigJson& rope, RotaryScaling& s) {
  s.beta_fast = unless_zero(rope, "beta_fast", s.beta_fast);
  s.beta_slow = unless_zero(rope, "beta_slow", s.beta_slow);
  s.truncates = !rope.members().contains("truncate") || rope.flag("truncate");
  const double own = unless_zero(rope, "mscale", 0.0),
               all = unless_zero(rope, "mscale_all_dim", 0.0);
  if (s.attention_factor || own == 0.0 || all == 0.0 || s.factor <= 1.0) return;
  const double growth = 0.1 * std::log(s.factor);
  s.attention_factor = (1.0 + (own * growth)) / (1.0 + (all * growth));
}

inline std::string rope_type_key(const ConfigJson& rope) {
  return rope.find("rope_type") != nullptr ? "rope_type" : "type";
}

/// `original` is the context that the config gives outside `rope`, or 0.
inline RotaryScaling read_scaling(const ConfigJson& rope, const std::string& type, double original,
                                  Index max_positions) {
  using Kind = RotaryScaling::Kind;
  if (type == "default") return {};
  if (type == "linear") return {Kind::linear, rope.positive("factor")};
  if (type != "llama3" && type != "yarn" && type != "longrope")
    rope.refuse(rope_type_key(rope), R"("default", "linear", "llama3", "yarn" or "longrope")");
  const auto longest = static_cast<double>(max_positions);
  RotaryScaling s{type == "llama3" ? Kind::llama3 : type == "yarn" ? Kind::yarn : Kind::longrope};
  s.original_context = original > 0.0 ? original : rope.positive(original_context_key, longest);
  if (s.kind == Kind::llama3) {
    s.factor = rope.positive("factor");
    s.low_frequency_factor = rope.positive("low_freq_factor");
    s.high_frequency_factor = rope.positive("high_freq_factor");
    if (s.high_frequency_factor <= s.low_frequency_factor)
      rope.refuse("high_freq_factor", "above low_freq_factor");
    return s;
  }
  const bool derives_factor = s.kind == Kind::longrope || rope.members().contains("factor");
  s.factor = derives_factor ? rope.positive("factor", longest / s.original_context)
                            : rope.positive("factor");
  if (rope.find("attention_factor") != nullptr)
    s.attention_factor = rope.positive("attention_factor");
  if (s.kind == Kind::yarn) {
    read_yarn(rope, s);
    return s;
  }
  s.short_factors = read_pair_factors(rope, "short_factor");
  s.long_factors = read_pair_factors(rope, "long_factor");
  return s;
}

inline void refuse_partial_rotation(const ConfigJson& json) {
  if (json.positive(rotary_share_key, 1.0) != 1.0)
    json.refuse(rotary_share_key, "1 in this family");
}

/// As in transformers, the older key replaces the newer one whole, unless it is empty.
inline std::optional<ConfigJson> rope_of(const ConfigJson& json) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (json.find(key) == nullptr || json.child(key).members().empty()) continue;
    for (const char* layer_type : {"full_attention", "sliding_attention"}) {
      if (json.child(key).members().contains(layer_type))
        json.refuse(key, "the same for all types of layer");
    }
    return json.child(key);
  }
  return std::nullopt;
}

inline void read_rotary(const ConfigJson& json, const char* /*name*/, LlamaConfig& c) {
  refuse_partial_rotation(json);
  c.rope_theta = json.positive("rope_theta", c.rope_theta);
  const std::optional<ConfigJson> rope = rope_of(json);
  if (!rope) return;
  refuse_partial_rotation(*rope);
  c.rope_theta = rope->positive("rope_theta", c.rope_theta);
  c.rope_scaling = read_scaling(*rope, rope->text(rope_type_key(*rope), "default"),
                                json.positive(original_context_key, 0.0), c.max_positions);
}

inline boost::json::value scaling_json(const RotaryScaling& s) {
  using Kind = RotaryScaling::Kind;
  if (s.kind == Kind::none) return nullptr;
  boost::json::object json{{"rope_type", "linear"}, {"factor", s.factor}};
  if (s.kind == Kind::linear) return json;
  if (s.kind == Kind::llama3) {
    json["rope_type"] = "llama3";
    json["low_freq_factor"] = s.low_frequency_factor;
    json["high_freq_factor"] = s.high_frequency_factor;
  } else if (s.kind == Kind::yarn) {
    json["rope_type"] = "yarn";
    json["beta_fast"] = s.beta_fast;
    json["beta_slow"] = s.beta_slow;
    if (!s.truncates) json["truncate"] = false;
  } else {
    const auto list = [](const PairFactors& factors) {
      boost::json::array all;
      for (const float factor : factors.values()) all.emplace_back(as_written(factor));
      return all;
    };
    json["rope_type"] = "longrope";
    json["short_factor"] = list(s.short_factors);
    json["long_factor"] = list(s.long_factors);
  }
  json[original_context_key] = static_cast<Index>(s.original_context);
  if (s.attention_factor) json["attention_factor"] = *s.attention_factor;
  return json;
}

inline void write_rotary(const LlamaConfig& c, const char* /*name*/, boost::json::object& json) {
  json["rope_theta"] = c.rope_theta;
  json["rope_scaling"] = scaling_json(c.rope_scaling);
}

}  // namespace detail

namespace config_keys {

/// Returns a key for `rope_theta`, and for `rope_scaling` or `rope_parameters`. They must be the
/// same for all layers.
inline ConfigKey rotary() { return {"", detail::read_rotary, detail::write_rotary}; }

}  // namespace config_keys
}  // namespace zeropar
