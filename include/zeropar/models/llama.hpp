#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <utility>

#include "zeropar/models/llama_config.hpp"
#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/experts.hpp"
#include "zeropar/nn/gated_mlp.hpp"
#include "zeropar/nn/head_loss.hpp"

namespace zeropar {

/// Megatron-LM's tensor parallelism. Each block needs two all-reduces in the forward pass and two
/// in the backward pass. The embedding, the head and the loss are split on the vocabulary.
using LlamaTensorParallel =
    Plan<Rule<"embed_tokens", RowWise>, Rule<"*.o_proj", RowWise>, Rule<"*.down_proj", RowWise>,
         Rule<"*_proj", ColWise>, Rule<"lm_head", ColWise>>;

/// `LlamaTensorParallel` with sequence parallelism: the activations outside attention and the MLP
/// are split along the sequence. Each all-reduce becomes a reduce-scatter and an all-gather.
using LlamaSequenceParallel =
    Plan<Rule<"embed_tokens", RowWise, ScatterSequence>, Rule<"*.o_proj", RowWise, ScatterSequence>,
         Rule<"*.down_proj", RowWise, ScatterSequence>, Rule<"*_proj", ColWise>,
         Rule<"lm_head", ColWise>>;

namespace detail {

template <class ThePlan>
class LlamaBlock {
 public:
  LlamaBlock(const Scope& s, const LlamaConfig& c) : dropout_rate_(c.residual_dropout) {
    const auto declare = [&](auto& norm, const char* name) {
      norm.emplace(s / name, c.hidden, c.norm_epsilon, c.norm_gain);
    };
    const bool before = c.norms != NormPlaces::after, after = c.norms != NormPlaces::before;
    if (before) declare(before_attention_, "input_layernorm");
    attention_.emplace(s / "self_attn", c.hidden, attention_options(c, s.block_index()));
    if (after) declare(after_attention_, "post_attention_layernorm");
    if (before)
      declare(before_mlp_, after ? "pre_feedforward_layernorm" : "post_attention_layernorm");
    const GatedMlpOptions mlp{c.activation, c.linear(c.mlp_bias), c.fused_projections};
    if (c.has_experts(s.block_index())) {
      ExpertOptions routing = c.experts;
      routing.init_deviation = routing.init_deviation.value_or(c.init_deviation);
      experts_.emplace((s / "mlp").adapted_on_request(), c.hidden, routing, c.hidden,
                       c.expert_intermediate != 0 ? c.expert_intermediate : c.intermediate, mlp);
    } else {
      mlp_.emplace(s / "mlp", c.hidden, c.intermediate, mlp);
    }
    if (after) declare(after_mlp_, "post_feedforward_layernorm");
  }

  /// `global` is the global layer's output, if there is one.
  template <class X>
  auto operator()(const X& x, const std::optional<X>& global, const Documents& packed = {}) const {
    using Normed = decltype((*before_attention_)(x));
    const auto attended =
        recompute_if(Region::full_attn, std::cref(*attention_),
                     before_attention_ ? (*before_attention_)(x) : placed_as<Normed>(x), packed);
    const X residual = global ? x + *global : x;
    const auto [hidden, normed] = add_and_norm(residual, finished(after_attention_, attended));
    using Mixed = decltype((*mlp_)(normed));
    const Mixed mixed = mlp_ ? (*mlp_)(normed) : placed_as<Mixed>((*experts_)(normed));
    return add_in_next_norm(hidden, finished(after_mlp_, mixed));
  }

 private:
  static SelfAttentionOptions attention_options(const LlamaConfig& c, Index layer) {
    const auto size = static_cast<float>(c.score_size != 0 ? c.score_size : c.head_size);
    return {.heads = c.heads,
            .kv_heads = c.kv_heads,
            .attention = {.head_size = c.head_size,
                          .dropout = c.attention_dropout,
                          .scale = 1.0F / std::sqrt(size),
                          .window = c.has_window(layer) ? c.sliding_window : 0,
                          .score_cap = c.score_cap},
            .rotary = c.rotary(layer),
            .qkv = c.linear(c.attention_bias || c.qkv_bias),
            .output = c.linear(c.attention_bias),
            .norm = c.query_key_norm,
            .norm_epsilon = c.norm_epsilon,
            .norm_gain = c.norm_gain,
            .fused = c.fused_projections};
  }

  /// A layer that is left out still places its result as the plan says.
  template <class Result>
  static Result placed_as(const auto& x) {
    return redistribute<typename Result::PlacedAs>(x);
  }

  auto add_and_norm(const auto& a, const auto& b) const {
    using Both = decltype((*before_mlp_)(a, b));
    using Sum = decltype(Both::sum);
    if (before_mlp_) return (*before_mlp_)(a, b);
    const Sum first = placed_as<Sum>(a);
    const Sum sum = first + placed_as<Sum>(b);
    return Both{sum, sum};
  }

  /// A sublayer's result, as it joins the residual.
  template <class Y>
  Y finished(const std::optional<RmsNorm>& norm, const Y& y) const {
    using Rows = std::conditional_t<Y::placement == Shard<seq>::placement, Shard<seq>, Replicate>;
    return dropout(norm ? placed_as<Y>((*norm)(redistribute<Rows>(y))) : y, dropout_rate_);
  }

  std::optional<Planned<ThePlan, "input_layernorm", RmsNorm>> before_attention_;
  std::optional<Planned<ThePlan, "self_attn", SelfAttention<ThePlan>>> attention_;
  std::optional<Planned<ThePlan, "post_attention_layernorm", RmsNorm>> before_mlp_;
  std::optional<Planned<ThePlan, "mlp", GatedMlp<ThePlan>>> mlp_;
  std::optional<Experts<GatedMlp<ThePlan>>> experts_;
  std::optional<RmsNorm> after_attention_, after_mlp_;
  float dropout_rate_;
};

}  // namespace detail

/// The Llama decoder, with Hugging Face's parameter names. It maps tokens [batch, seq] to logits
/// [batch, seq, vocabulary]. Its config also covers the families that derive from Llama.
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
              {.init = Init::normal(config.init_deviation),
               .padding_id = config.padding_id,
               .scale =
                   config.scales_embeddings ? std::sqrt(static_cast<float>(config.hidden)) : 1.0F}),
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
        norm(s / "model" / "norm", config.hidden, config.norm_epsilon, config.norm_gain),
        head(s / "lm_head", config.hidden, config.vocabulary,
             {.init = Init::normal(config.init_deviation),
              .tied_to = config.tied_head ? embed.weight() : Parameter()}) {
    s.compare_across_ranks("heads", config.heads);
    s.compare_across_ranks("norm_epsilon", config.norm_epsilon);
    s.compare_across_ranks("rope_theta", config.rope_theta);
    s.compare_across_ranks("rope_scaling", config.rope_scaling);
    s.compare_across_ranks("variants", config.variants());
    s.compare_across_ranks("attention_dropout", config.attention_dropout, Setting::training);
    s.compare_across_ranks("residual_dropout", config.residual_dropout, Setting::training);
    s.compare_across_ranks("end_of_document", config.end_of_document.value_or(-1),
                           Setting::training);
  }

  auto operator()(const auto& tokens) const {
    return (*this)(tokens, documents(tokens, config.end_of_document));
  }

  /// This overload takes your own documents, such as a `padding` mask.
  auto operator()(const auto& tokens, const Documents& packed) const {
    return from_embeddings(embed(tokens), packed);
  }

  /// Runs the model on embeddings [batch, seq, hidden], in place of looked-up tokens.
  auto from_embeddings(const auto& embeddings, const Documents& packed = {}) const {
    return soft_cap(head(body(embeddings, packed)), config.logit_cap);
  }

  /// Returns the cross-entropy, optionally weighted by a mask, plus any load-balancing loss. It
  /// computes the logits in chunks, as `head_loss` does.
  Loss loss(const auto& tokens, const auto& labels, HeadLossOptions options = {}) const {
    return loss_with(options, {}, tokens, labels);
  }
  template <Backend B, Real T>
  Loss loss(const Ids<B, T>& tokens, const Ids<B, T>& labels, const Input<B, T>& mask,
            HeadLossOptions options = {}) const {
    return loss_with(options, {}, tokens, labels, mask);
  }
  /// If `packed` is not empty, it overrides the config's `end_of_document`.
  Loss loss(const auto& tokens, const auto& labels, const std::same_as<Documents> auto& packed,
            HeadLossOptions options = {}) const {
    return loss_with(options, packed, tokens, labels);
  }

  /// Returns the log-probability of each label; see `head_log_probabilities`.
  auto log_probabilities(const auto& tokens, const auto& labels,
                         const Documents& packed = {}) const {
    return head_log_probabilities(head, hidden_states(tokens, packed), labels, 0, config.logit_cap);
  }

 private:
  auto hidden_states(const auto& tokens, const Documents& given) const {
    const Documents packed = given.or_cut_at(tokens, config.end_of_document);
    return body(embed(tokens), packed);
  }

  Loss loss_with(HeadLossOptions options, const Documents& packed, const auto& tokens,
                 const auto&... targets) const {
    if (config.logit_cap > 0.0F) options.logit_cap = config.logit_cap;
    const Loss scored = head_loss(head, hidden_states(tokens, packed), targets..., options);
    return with_balance(scored, tokens);
  }

  auto body(const auto& embeddings, const Documents& packed) const {
    if (global_layer) start.enter(embeddings.context());
    auto x = redistribute<typename decltype(embed(positions(embeddings)))::PlacedAs>(embeddings);
    if (position_table) x = x + placed_like((*position_table)(positions(x, packed)), x);
    std::optional<decltype(x)> global;
    if (global_layer) global = placed_like((*global_layer)(x), x);
    return norm(layers(x, global, packed));
  }
};

}  // namespace zeropar
