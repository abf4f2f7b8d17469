#pragma once

// This header reads and writes a `GptConfig` as a config.json. It uses GPT-2's keys, and adds its
// own for features that transformers lacks.

#include <string>

#include "zeropar/io/json_text.hpp"
#include "zeropar/models/gpt_config.hpp"

namespace zeropar {
namespace detail {

/// Whether transformers has this model.
inline bool is_gpt2(const GptConfig& c) {
  return !c.top_query && !c.normed_residual && c.experts.count == 0 && c.causal;
}

inline bool flag_or(const JsonView& json, const char* key, bool fallback) {
  return json.find(key) != nullptr ? json.flag(key) : fallback;
}

inline std::optional<Token> token_at(const JsonView& json, const char* key, Index vocabulary) {
  if (json.find(key) == nullptr) return std::nullopt;
  return static_cast<Token>(json.integer(key, {0, vocabulary}));
}

inline ExpertOptions read_experts(const JsonView& json) {
  ExpertOptions o{.count = json.integer("num_experts", {0, ExpertOptions::max_count + 1}, 0)};
  const std::optional<Gate> gate = gate_named(json.text("moe_gate", to_string(o.gate)));
  if (!gate) json.refuse("moe_gate", R"("naive", "switch", "gshard" or "softmax")");
  o.gate = *gate;
  if (json.find("moe_top_k") != nullptr)
    o.top_k = json.integer("moe_top_k", {1, ExpertOptions::max_count + 1});
  const auto amount = [&](const char* key) -> std::optional<float> {
    const boost::json::value* value = json.find(key);
    if (value == nullptr) return std::nullopt;
    return JsonView::as_integer(*value) == 0 ? 0.0F : static_cast<float>(json.positive(key));
  };
  o.capacity = amount("moe_capacity");
  o.evaluation_capacity = amount("moe_eval_capacity");
  o.noisy = flag_or(json, "moe_noise", true);
  o.balance_weight = amount("balance_loss_weight").value_or(o.balance_weight);
  return o;
}

/// 0 unless it is a classifier.
inline Index read_classes(const JsonView& json) {
  const boost::json::value* kinds = json.find("architectures");
  if (kinds == nullptr || *kinds != boost::json::array{"GPT2ForSequenceClassification"}) return 0;
  if (json.find("id2label") == nullptr) return json.integer("num_labels", {1, Index{1} << 24}, 2);
  return std::ssize(json.child("id2label").members());
}

inline GptConfig read_gpt_settings(const JsonView& json) {
  const std::string type = json.text("model_type", "");
  if (type != "gpt2" && type != "gpt" && type != "pangu")
    json.refuse("model_type", R"("gpt2", "gpt" or "pangu")");
  const std::string activation = json.text("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast")
    json.refuse("activation_function", R"("gelu_new", which is GELU in its tanh form)");
  if (json.flag("add_cross_attention")) json.refuse("add_cross_attention", "false");
  if (json.find("quantization_config") != nullptr)
    json.refuse("quantization_config", "absent, because quantized weights cannot be trained");

  // Neither changes a result: scores are always summed in fp32, and a plan places the table.
  for (const char* unneeded : {"scale_qk_by_layer_num", "word_emb_dp"}) json.flag(unneeded);

  constexpr Range sizes{1, (Index{1} << 24) + 1};
  // As in transformers, the general name of a size wins over GPT-2's own.
  const auto size = [&](const char* general, const char* own, Index fallback, Range allowed) {
    return json.integer(json.find(general) != nullptr ? general : own, allowed, fallback);
  };
  const auto rate = [&](const char* key) {
    return static_cast<float>(json.find(key) != nullptr ? json.fraction(key) : 0.1);
  };
  GptConfig c{.vocabulary = json.integer("vocab_size", sizes, 50257),
              .hidden = size("hidden_size", "n_embd", 768, sizes),
              .intermediate = json.integer("n_inner", sizes, 0),
              .layers = size("num_hidden_layers", "n_layer", 12, {1, 4097}),
              .heads = size("num_attention_heads", "n_head", 12, sizes),
              .max_positions = size("max_position_embeddings", "n_positions", 1024, sizes),
              .norm_epsilon = static_cast<float>(json.positive("layer_norm_epsilon", 1e-5)),
              .init_deviation = static_cast<float>(json.positive("initializer_range", 0.02)),
              .embedding_dropout = rate("embd_pdrop"),
              .attention_dropout = rate("attn_pdrop"),
              .residual_dropout = rate("resid_pdrop"),
              .fused_qkv = flag_or(json, "fuse_attn_qkv", type != "pangu"),
              .tied_head = flag_or(json, "tie_word_embeddings", true),
              .causal = flag_or(json, "is_causal", true),
              .scales_by_head_size = flag_or(json, "scale_attn_weights", true),
              .scales_by_layer = json.flag("scale_attn_by_inverse_layer_idx"),
              .top_query = type == "pangu",
              .normed_residual = json.flag("post_layernorm_residual"),
              .experts = read_experts(json),
              .classes = read_classes(json)};
  c.end_of_document = token_at(json, "eod_token_id", c.vocabulary);
  c.unscored_id = token_at(json, "loss_mask_token_id", c.vocabulary);
  if (c.classes > 0) c.padding_id = token_at(json, "pad_token_id", c.vocabulary);
  const char* usual = "single_label_classification";
  c.single_label = c.classes == 0 || json.text("problem_type", usual) == usual;
  return c;
}

inline void write_experts(boost::json::object& json, const ExpertOptions& o) {
  if (o.count == 0) return;
  json["num_experts"] = o.count;
  json["moe_gate"] = to_string(o.gate);
  json["moe_top_k"] = *o.top_k;
  json["moe_capacity"] = as_written(*o.capacity);
  json["moe_eval_capacity"] = as_written(*o.evaluation_capacity);
  json["moe_noise"] = o.noisy;
  json["balance_loss_weight"] = as_written(o.balance_weight);
}

/// The config.json of `source_folder` brought up to date, or a new one if that is empty.
inline boost::json::object gpt_json(const GptConfig& c, const std::string& source_folder) {
  boost::json::object json{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  if (!source_folder.empty()) json = read_json_object(source_folder + "/config.json");
  if (c.classes > 0 && read_classes(JsonView(json, source_folder)) != c.classes) {
    for (const char* key : {"id2label", "label2id", "_num_labels"}) json.erase(key);
    json["num_labels"] = c.classes;
  }
  for (const char* key :
       {"hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings",
        "architectures", "num_experts", "is_causal", "eod_token_id", "loss_mask_token_id"})
    json.erase(key);
  const boost::json::object settings{{"model_type", is_gpt2(c)    ? "gpt2"
                                                    : c.top_query ? "pangu"
                                                                  : "gpt"},
                                     {"vocab_size", c.vocabulary},
                                     {"n_embd", c.hidden},
                                     {"n_layer", c.layers},
                                     {"n_head", c.heads},
                                     {"n_inner", c.intermediate},
                                     {"n_positions", c.max_positions},
                                     {"layer_norm_epsilon", as_written(c.norm_epsilon)},
                                     {"initializer_range", as_written(c.init_deviation)},
                                     {"embd_pdrop", as_written(c.embedding_dropout)},
                                     {"attn_pdrop", as_written(c.attention_dropout)},
                                     {"resid_pdrop", as_written(c.residual_dropout)},
                                     {"fuse_attn_qkv", c.fused_qkv},
                                     {"tie_word_embeddings", c.tied_head},
                                     {"scale_attn_weights", c.scales_by_head_size},
                                     {"scale_attn_by_inverse_layer_idx", c.scales_by_layer},
                                     {"post_layernorm_residual", c.normed_residual}};
  for (const auto& member : settings) json[member.key()] = member.value();
  if (is_gpt2(c) || c.classes > 0) {
    json["architectures"].emplace_array().emplace_back(
        c.classes > 0 ? "GPT2ForSequenceClassification" : "GPT2LMHeadModel");
  }
  if (!c.causal) json["is_causal"] = false;
  if (c.end_of_document) json["eod_token_id"] = *c.end_of_document;
  if (c.unscored_id) json["loss_mask_token_id"] = *c.unscored_id;
  if (c.padding_id) json["pad_token_id"] = *c.padding_id;
  write_experts(json, c.experts);
  return json;
}

}  // namespace detail

/// Reads `folder`/config.json of a GPT-2, a PanGu or a GPT with experts. Missing keys take the
/// defaults of transformers. Throws, naming the file, on a setting that `Gpt` does not support.
inline GptConfig read_gpt_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return detail::resolved_in(path,
                             detail::read_gpt_settings({detail::read_json_object(path), path}));
}

}  // namespace zeropar
