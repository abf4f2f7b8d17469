#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/nn/self_attention.hpp"
#include "zeropar/ops/dropout.hpp"
#include "zeropar/ops/experts/options.hpp"

namespace zeropar {

/// Says whether a block's norms come before its attention and its MLP, after them, or both.
enum class NormPlaces : std::uint8_t { before, around, after };

/// The sizes and variants of a `Llama`. The first five fields must be set.
struct LlamaConfig {
  Index vocabulary = 0;
  Index hidden = 0;
  Index intermediate = 0;
  Index layers = 0;
  Index heads = 0;
  Index kv_heads = 0;          // 0: as many as `heads`
  Index head_size = 0;         // 0: hidden / heads
  Index max_positions = 2048;  // longer sequences still run, unless positions are learned
  float norm_epsilon = 1e-6F;
  double rope_theta = 10000.0;
  RotaryScaling rope_scaling{};
  bool attention_bias = false;  // on q, k, v and o
  bool qkv_bias = false;        // on q, k and v alone, as in Qwen2
  bool mlp_bias = false;
  bool tied_head = false;
  float init_deviation = 0.02F;
  std::optional<Token> padding_id{};  // its embedding gets no gradient
  float attention_dropout = 0.0F;
  float residual_dropout = 0.0F;   // on the output of each attention and MLP
  bool learned_positions = false;  // a table, added to the embeddings
  bool global_layer = false;       // a Linear of the embeddings, added to every block's residual
  Index sliding_window = 0;        // the most positions that a query sees; 0: no limit
  /// After this token, positions restart and attention cannot look back. Not in config.json.
  std::optional<Token> end_of_document{};

  std::vector<Index> full_layers{};  // the layers that ignore `sliding_window`
  /// If not 0, the layers with a sliding window use this theta, and no `rope_scaling`.
  double window_rope_theta = 0.0;
  double rotary_share = 1.0;  // the fraction of each head that is rotated
  NormPlaces norms = NormPlaces::before;
  NormGain norm_gain = NormGain::weight;
  QueryKeyNorm query_key_norm = QueryKeyNorm::none;
  Activation activation = Activation::silu;
  bool scales_embeddings = false;  // by the square root of `hidden`
  Index score_size = 0;            // scores are divided by sqrt(score_size); 0: the head size
  float score_cap = 0.0F;          // as in `soft_cap`
  float logit_cap = 0.0F;
  bool fused_projections = false;     // LoRA sees `qkv_proj` and `gate_up_proj`
  ExpertOptions experts{};            // if `count` is set, experts replace the MLPs
  Index expert_intermediate = 0;      // 0: `intermediate`
  std::vector<Index> dense_layers{};  // the layers that keep a plain MLP

  bool operator==(const LlamaConfig&) const = default;

  bool has_window(Index layer) const {
    return sliding_window > 0 && std::count(full_layers.begin(), full_layers.end(), layer) == 0;
  }
  bool has_experts(Index layer) const {
    return experts.count > 0 && std::count(dense_layers.begin(), dense_layers.end(), layer) == 0;
  }

  RotaryOptions rotary(Index layer) const {
    if (window_rope_theta > 0.0 && has_window(layer))
      return {head_size, window_rope_theta, {}, rotary_share};
    return {head_size, rope_theta, rope_scaling, rotary_share};
  }

  LinearOptions linear(bool bias) const {
    return {.bias = bias, .init = Init::normal(init_deviation)};
  }

  /// Returns this config with the defaults filled in, and with settings that have no effect
  /// cleared, so that equal models have equal configs. Throws if settings contradict each other.
  LlamaConfig resolved() const {
    LlamaConfig c = *this;
    detail::require(heads > 0, "Llama: the number of heads must be positive, not ", heads);
    if (c.kv_heads == 0) c.kv_heads = heads;
    detail::require(c.kv_heads > 0 && heads % c.kv_heads == 0, "Llama: ", heads,
                    " heads cannot be grouped over ", c.kv_heads, " key/value heads");
    detail::require(head_size != 0 || hidden % heads == 0, "Llama: the hidden size ", hidden,
                    " is not a multiple of the ", heads, " heads");
    if (c.head_size == 0) c.head_size = hidden / heads;
    detail::require(c.head_size > 0 && c.head_size % 2 == 0,
                    "Llama: rotary positions need a positive, even head size, not ", c.head_size);
    detail::validate(RotaryOptions{c.head_size, rope_theta, rope_scaling, rotary_share});
    detail::require_dropout_rate(attention_dropout, "Llama");
    detail::require_dropout_rate(residual_dropout, "Llama");
    detail::require_cap(score_cap, "Llama: score_cap");
    detail::require_cap(logit_cap, "Llama: logit_cap");
    detail::require(sliding_window >= 0 && score_size >= 0 && window_rope_theta >= 0.0,
                    "Llama: sliding_window, score_size and window_rope_theta cannot be negative");
    if (end_of_document) {
      detail::require(*end_of_document >= 0 && *end_of_document < vocabulary,
                      "Llama: the end-of-document id ", *end_of_document,
                      " is outside the vocabulary of ", vocabulary);
    }
    if (attention_bias) c.qkv_bias = false;
    if (score_size == c.head_size) c.score_size = 0;
    c.resolve_windows();
    c.resolve_experts();
    return c;
  }

  /// Lists the options that differ from the original Llama, such as "qkv_bias, sliding_window 8".
  std::string variants() const {
    std::string all;
    const auto note = [&](bool present, const auto&... text) {
      if (present) all += detail::concat(all.empty() ? "" : ", ", text...);
    };
    note(attention_bias, "attention_bias");
    note(qkv_bias, "qkv_bias");
    note(mlp_bias, "mlp_bias");
    note(sliding_window > 0, "sliding_window ", sliding_window);
    for (const Index layer : full_layers) note(true, "no window in layer ", layer);
    note(window_rope_theta > 0.0, "window_rope_theta ", window_rope_theta);
    note(rotary_share != 1.0, "rotary_share ", rotary_share);
    note(norms != NormPlaces::before, norms == NormPlaces::after ? "norms after" : "norms around");
    note(norm_gain != NormGain::weight, "norm_gain one_plus_weight");
    note(query_key_norm != QueryKeyNorm::none, "query_key_norm");
    note(activation == Activation::gelu, "activation gelu");
    note(scales_embeddings, "scales_embeddings");
    note(score_size > 0, "score_size ", score_size);
    note(score_cap > 0.0F, "score_cap ", score_cap);
    note(logit_cap > 0.0F, "logit_cap ", logit_cap);
    note(fused_projections, "fused_projections");
    note(experts.count > 0, experts.count, " experts with the ", experts.gate, " gate");
    return all.empty() ? "none" : all;
  }

 private:
  /// Sorts the list, and says whether it has every layer.
  bool covers_all(std::vector<Index>& some, const char* name) const {
    std::sort(some.begin(), some.end());
    some.erase(std::unique(some.begin(), some.end()), some.end());
    for (const Index layer : some) {
      detail::require(layer >= 0 && layer < layers, "Llama: ", name, " has the layer ", layer,
                      ", but there are ", layers);
    }
    return std::ssize(some) == layers;
  }

  void resolve_windows() {
    if (covers_all(full_layers, "full_layers")) sliding_window = 0;
    if (sliding_window == 0) full_layers.clear();
    if (sliding_window == 0 || (window_rope_theta == rope_theta && rope_scaling == RotaryScaling{}))
      window_rope_theta = 0.0;
  }

  void resolve_experts() {
    if (covers_all(dense_layers, "dense_layers") || experts.count == 0) {
      experts = {};
      expert_intermediate = 0;
      dense_layers.clear();
      return;
    }
    experts = experts.resolved();
    if (expert_intermediate == intermediate) expert_intermediate = 0;
    detail::require(!mlp_bias, "Llama: experts can have no mlp_bias");
  }
};

}  // namespace zeropar
