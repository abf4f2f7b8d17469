#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/head_loss.hpp"
#include "zeropar/nn/projections.hpp"
#include "zeropar/nn/rms_norm.hpp"
#include "zeropar/ops/dropout.hpp"

namespace zeropar {

/// The sizes and variants of a `Llama`. The first five have no default.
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
  Index sliding_window = 0;        // not implemented, so longer sequences are refused; 0: none
  /// After this token, positions restart and attention cannot look back. Not in config.json.
  std::optional<Token> end_of_document{};

  /// With the defaults filled in. Throws if the sizes contradict each other.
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
    detail::require_dropout_rate(attention_dropout, "Llama");
    detail::require_dropout_rate(residual_dropout, "Llama");
    if (end_of_document) {
      detail::require(*end_of_document >= 0 && *end_of_document < vocabulary,
                      "Llama: the end-of-document id ", *end_of_document,
                      " is outside the vocabulary of ", vocabulary);
    }
    return c;
  }

  /// Within the window, attention over it and over everything are the same.
  void require_length(Index length) const {
    detail::require(sliding_window == 0 || length <= sliding_window, "Llama: a sequence of ",
                    length, " tokens exceeds the sliding_window of ", sliding_window,
                    ", and windowed attention is not implemented; use shorter sequences");
  }

  LinearOptions linear(bool bias) const {
    return {.bias = bias, .init = Init::normal(init_deviation)};
  }
};

/// Megatron's split: two all-reduces per block and direction, and a vocabulary-split embedding,
/// head and loss.
using LlamaTensorParallel =
    Plan<Rule<"embed_tokens", RowWise>, Rule<"*.o_proj", RowWise>, Rule<"*.down_proj", RowWise>,
         Rule<"*_proj", ColWise>, Rule<"lm_head", ColWise>>;

/// The same, with everything between the projections split on the sequence. Each all-reduce becomes
/// a reduce-scatter and an all-gather.
using LlamaSequenceParallel =
    Plan<Rule<"embed_tokens", RowWise, ScatterSequence>, Rule<"*.o_proj", RowWise, ScatterSequence>,
         Rule<"*.down_proj", RowWise, ScatterSequence>, Rule<"*_proj", ColWise>,
         Rule<"lm_head", ColWise>>;

namespace detail {

inline std::string scaling_text(const RotaryScaling& s) {
  if (s.kind == RotaryScaling::Kind::none) return "none";
  if (s.kind == RotaryScaling::Kind::linear) return concat("linear by ", s.factor);
  return concat("llama3 by ", s.factor, ", from ", s.low_frequency_factor, " to ",
                s.high_frequency_factor, " turns in ", s.original_context, " positions");
}

template <class ThePlan>
struct LlamaAttention {
  Planned<ThePlan, "self_attn.q_proj", Linear> q;
  Planned<ThePlan, "self_attn.k_proj", Linear> k;
  Planned<ThePlan, "self_attn.v_proj", Linear> v;
  Planned<ThePlan, "self_attn.o_proj", Linear> o;
  RotaryOptions rotation;
  float dropout_rate;

  LlamaAttention(const Scope& s, const LlamaConfig& c)
      : q(s / "q_proj", c.hidden, c.heads * c.head_size, c.linear(c.attention_bias || c.qkv_bias)),
        k(s / "k_proj", c.hidden, c.kv_heads * c.head_size,
          c.linear(c.attention_bias || c.qkv_bias)),
        v(s / "v_proj", c.hidden, c.kv_heads * c.head_size,
          c.linear(c.attention_bias || c.qkv_bias)),
        o(s / "o_proj", c.heads * c.head_size, c.hidden, c.linear(c.attention_bias)),
        rotation{c.head_size, c.rope_theta, c.rope_scaling},
        dropout_rate(c.attention_dropout) {
    if (k.splits_output) require_heads_split(c.kv_heads, s.mesh(), s.path(), " key/value heads");
    s.sequence().require_heads(c.kv_heads / (k.splits_output ? s.mesh().tp : 1), s.path());
    store_together({&q, &k, &v});
  }

  auto operator()(const auto& x, const Documents& packed = {}) const {
    const auto [queries, keys, values] = project_and_rotate(x, q, k, v, rotation, packed);
    return o(attention(queries, keys, values,
                       {.head_size = rotation.head_size, .dropout = dropout_rate}, packed));
  }
};

template <class ThePlan>
struct LlamaMlp {
  Planned<ThePlan, "mlp.gate_proj", Linear> gate;
  Planned<ThePlan, "mlp.up_proj", Linear> up;
  Planned<ThePlan, "mlp.down_proj", Linear> down;

  LlamaMlp(const Scope& s, const LlamaConfig& c)
      : gate(s / "gate_proj", c.hidden, c.intermediate, c.linear(c.mlp_bias)),
        up(s / "up_proj", c.hidden, c.intermediate, c.linear(c.mlp_bias)),
        down(s / "down_proj", c.intermediate, c.hidden, c.linear(c.mlp_bias)) {
    store_together({&gate, &up});
  }

  auto operator()(const auto& x) const { return down(project_and_gate(x, gate, up)); }
};

template <class ThePlan>
struct LlamaBlock {
  Planned<ThePlan, "input_layernorm", RmsNorm> input_norm;
  Planned<ThePlan, "self_attn", LlamaAttention<ThePlan>> self_attention;
  Planned<ThePlan, "post_attention_layernorm", RmsNorm> post_attention_norm;
  Planned<ThePlan, "mlp", LlamaMlp<ThePlan>> mlp;
  float dropout_rate;

  LlamaBlock(const Scope& s, const LlamaConfig& c)
      : input_norm(s / "input_layernorm", c.hidden, c.norm_epsilon),
        self_attention(s / "self_attn", c),
        post_attention_norm(s / "post_attention_layernorm", c.hidden, c.norm_epsilon),
        mlp(s / "mlp", c),
        dropout_rate(c.residual_dropout) {}

  /// `global` is the global layer's output, if there is one.
  template <class X>
  auto operator()(const X& x, const std::optional<X>& global, const Documents& packed = {}) const {
    const auto attended =
        recompute_if(Region::full_attn, std::cref(self_attention), input_norm(x), packed);
    const X residual = global ? x + *global : x;
    const auto [hidden, normed] = post_attention_norm(residual, dropout(attended, dropout_rate));
    return add_in_next_norm(hidden, dropout(mlp(normed), dropout_rate));
  }
};

}  // namespace detail

/// Llama with Hugging Face's parameter names: tokens [batch, seq] to logits [batch, seq,
/// vocabulary].
template <class ThePlan = Plan<>>
struct Llama {
  LlamaConfig config;
  Bookmark start;
  Planned<ThePlan, "embed_tokens", Embedding> embed;
  std::optional<Planned<ThePlan, "position_embedding", Embedding>> position_table;
  std::optional<Planned<ThePlan, "global_layer", Linear>> global_layer;
  Blocks<detail::LlamaBlock<ThePlan>> layers;
  Planned<ThePlan, "norm", RmsNorm> norm;
  Planned<ThePlan, "lm_head", Linear> head;

  Llama(const Scope& s, const LlamaConfig& requested)
      : config(requested.resolved()),
        start(s),
        embed(s / "model" / "embed_tokens", config.vocabulary, config.hidden,
              {.init = Init::normal(config.init_deviation), .padding_id = config.padding_id}),
        position_table(config.learned_positions
                           ? decltype(position_table)(
                                 std::in_place, s / "model" / "position_embedding",
                                 config.max_positions, config.hidden,
                                 EmbeddingOptions{.init = Init::normal(config.init_deviation)})
                           : std::nullopt),
        global_layer(config.global_layer ? decltype(global_layer)(
                                               std::in_place, s / "model" / "global_layer",
                                               config.hidden, config.hidden, config.linear(false))
                                         : std::nullopt),
        layers(s / "model" / "layers", config.layers, config),
        norm(s / "model" / "norm", config.hidden, config.norm_epsilon),
        head(s / "lm_head", config.hidden, config.vocabulary,
             {.init = Init::normal(config.init_deviation),
              .tied_to = config.tied_head ? embed.weight() : Parameter()}) {
    s.compare_across_ranks("heads", config.heads);
    s.compare_across_ranks("norm_epsilon", config.norm_epsilon);
    s.compare_across_ranks("rope_theta", config.rope_theta);
    s.compare_across_ranks("rope_scaling", detail::scaling_text(config.rope_scaling));
    s.compare_across_ranks("attention_dropout", config.attention_dropout, Setting::training);
    s.compare_across_ranks("residual_dropout", config.residual_dropout, Setting::training);
    s.compare_across_ranks("end_of_document", config.end_of_document.value_or(-1),
                           Setting::training);
  }

  auto operator()(const auto& tokens) const {
    return (*this)(tokens, documents(tokens, config.end_of_document));
  }

  /// With documents of the caller's, such as a `padding` mask.
  auto operator()(const auto& tokens, const Documents& packed) const {
    return from_embeddings(embed(tokens), packed);
  }

  /// [batch, seq, hidden] in place of the tokens' rows of the table.
  auto from_embeddings(const auto& embeddings, const Documents& packed = {}) const {
    return head(body(embeddings, packed));
  }

  /// The cross-entropy of the logits, with or without a mask, taken as `head_loss` does.
  Loss loss(const auto& tokens, const auto& labels, const auto&... mask) const {
    const Documents packed = documents(tokens, config.end_of_document);
    return head_loss(head, body(embed(tokens), packed), labels, mask...);
  }

 private:
  auto body(const auto& embeddings, const Documents& packed) const {
    if (global_layer) start.enter(embeddings.context());
    auto x = redistribute<typename decltype(embed(positions(embeddings)))::PlacedAs>(embeddings);
    config.require_length(x.context().full_length(x.shape()[seq]));
    if (position_table) x = x + placed_like((*position_table)(positions(x, packed)), x);
    std::optional<decltype(x)> global;
    if (global_layer) global = placed_like((*global_layer)(x), x);
    return norm(layers(x, global, packed));
  }
};

}  // namespace zeropar
