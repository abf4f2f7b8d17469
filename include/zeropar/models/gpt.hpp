#pragma once

#include <array>
#include <functional>
#include <optional>

#include "zeropar/models/gpt_config.hpp"
#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/experts.hpp"
#include "zeropar/nn/head_loss.hpp"
#include "zeropar/nn/layer_norm.hpp"
#include "zeropar/nn/plan.hpp"
#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/attention.hpp"
#include "zeropar/ops/dropout.hpp"
#include "zeropar/ops/ids.hpp"

namespace zeropar {

/// Megatron-LM's tensor parallelism for the blocks only. The token embedding and the head stay
/// replicated.
using GptReplicatedEmbedding =
    Plan<Rule<"*.c_proj", RowWise>, Rule<"attn.*", ColWise>, Rule<"mlp.*", ColWise>>;

/// Megatron-LM's tensor parallelism, with the embedding, the head and the loss also split on the
/// vocabulary.
using GptTensorParallel =
    Plan<Rule<"wte", RowWise>, Rule<"*.c_proj", RowWise>, Rule<"attn.*", ColWise>,
         Rule<"mlp.*", ColWise>, Rule<"lm_head", ColWise, Optional>>;

/// `GptTensorParallel` with sequence parallelism: the activations outside attention and the MLP are
/// split along the sequence.
using GptSequenceParallel =
    Plan<Rule<"wte", RowWise, ScatterSequence>, Rule<"*.c_proj", RowWise, ScatterSequence>,
         Rule<"attn.*", ColWise>, Rule<"mlp.*", ColWise>, Rule<"lm_head", ColWise, Optional>>;

namespace detail {

template <class ThePlan>
struct GptAttention {
  std::optional<Planned<ThePlan, "attn.c_attn", FusedLinear<3>>> qkv;
  std::optional<Planned<ThePlan, "attn.q_proj", Linear>> q;
  std::optional<Planned<ThePlan, "attn.k_proj", Linear>> k;
  std::optional<Planned<ThePlan, "attn.v_proj", Linear>> v;
  std::optional<Planned<ThePlan, "attn.c_proj", Linear>> out;
  AttentionOptions options;

  GptAttention(const Scope& s, const GptConfig& c)
      : options{c.head_size(), c.causal, c.attention_dropout} {
    constexpr bool split = decltype(k)::value_type::splits_output;
    if (split) require_heads_split(c.heads, s.mesh(), s.path(), " heads");
    s.sequence().require_heads(c.heads / (split ? s.mesh().tp : 1), s.path());
    if (c.fused_qkv) {
      qkv.emplace(s / "c_attn", c.hidden, c.hidden, c.linear());
    } else {
      q.emplace(s / "q_proj", c.hidden, c.hidden, c.linear());
      k.emplace(s / "k_proj", c.hidden, c.hidden, c.linear());
      v.emplace(s / "v_proj", c.hidden, c.hidden, c.linear());
    }
    out.emplace(s / "c_proj", c.hidden, c.hidden, c.output_linear());
  }

  /// The queries are projected from `asking`, if there is one.
  template <class X>
  auto operator()(const X& x, const std::optional<X>& asking, const Documents& packed,
                  float scale) const {
    const auto [queries, keys, values] =
        qkv ? (*qkv)(x) : std::array{(*q)(asking.value_or(x)), (*k)(x), (*v)(x)};
    AttentionOptions scaled = options;
    scaled.scale = scale;
    return (*out)(attention(queries, keys, values, scaled, packed));
  }
};

template <class ThePlan>
struct GptMlp {
  Planned<ThePlan, "mlp.c_fc", Linear> up;
  Planned<ThePlan, "mlp.c_proj", Linear> down;

  GptMlp(const Scope& s, const GptConfig& c)
      : up(s / "c_fc", c.hidden, c.intermediate, c.linear()),
        down(s / "c_proj", c.intermediate, c.hidden, c.output_linear()) {}

  auto operator()(const auto& x) const { return down(gelu(up(x))); }
};

template <class ThePlan>
struct GptBlock {
  Planned<ThePlan, "ln_1", LayerNorm> first_norm;
  GptAttention<ThePlan> self_attention;
  Planned<ThePlan, "ln_2", LayerNorm> second_norm;
  std::optional<GptMlp<ThePlan>> mlp;
  std::optional<Experts<GptMlp<ThePlan>>> experts;
  float dropout_rate;
  bool normed_residual;

  GptBlock(const Scope& s, const GptConfig& c)
      : first_norm(s / "ln_1", c.hidden, c.norm_epsilon),
        self_attention(s / "attn", c),
        second_norm(s / "ln_2", c.hidden, c.norm_epsilon),
        dropout_rate(c.residual_dropout),
        normed_residual(c.normed_residual) {
    if (c.experts.count > 0) {
      experts.emplace(s / "mlp", c.hidden, c.experts, c);
    } else {
      mlp.emplace(s / "mlp", c);
    }
  }

  template <class X>
  X operator()(const X& x, const std::optional<X>& asking, const Documents& packed,
               float scale) const {
    const X first = first_norm(x);
    const X attended =
        recompute_if(Region::full_attn, std::cref(self_attention), first, asking, packed, scale);
    const X hidden = (normed_residual ? first : x) + dropout(attended, dropout_rate);
    const X second = second_norm(hidden);
    const X mixed = mlp ? (*mlp)(second) : (*experts)(second);
    return (normed_residual ? second : hidden) + dropout(mixed, dropout_rate);
  }
};

}  // namespace detail

/// GPT without a head. It maps tokens [batch, seq] to hidden states [batch, seq, hidden].
template <class ThePlan = Plan<>>
struct GptBody {
  GptConfig config;
  Planned<ThePlan, "wte", Embedding> embed;
  Planned<ThePlan, "wpe", Embedding> position_table;
  Blocks<detail::GptBlock<ThePlan>> layers;
  Planned<ThePlan, "ln_f", LayerNorm> norm;
  std::optional<Planned<ThePlan, "top_query_embedding", Embedding>> query_table;
  std::optional<Blocks<detail::GptBlock<ThePlan>>> top_layer;

  GptBody(const Scope& s, const GptConfig& requested)
      : config(requested.resolved()),
        embed(s / "wte", config.vocabulary, config.hidden, table_options()),
        position_table(s / "wpe", config.max_positions, config.hidden, table_options()),
        layers(s / "h", config.layers - (config.top_query ? 1 : 0), config),
        norm(s / "ln_f", config.hidden, config.norm_epsilon) {
    const GptConfig& c = config;
    if (c.top_query) {
      query_table.emplace(s / "top_query_embedding", c.max_positions, c.hidden, table_options());
      top_layer.emplace(s / "top_query_layer", 1, c.as_pangu());
    }
    s.compare_across_ranks("heads", c.heads);
    s.compare_across_ranks("norm_epsilon", c.norm_epsilon);
    s.compare_across_ranks(
        "dropout",
        detail::concat(c.embedding_dropout, ", ", c.attention_dropout, ", ", c.residual_dropout),
        Setting::training);
    s.compare_across_ranks("scales_by_head_size", c.scales_by_head_size ? "true" : "false");
    s.compare_across_ranks("scales_by_layer", c.scales_by_layer ? "true" : "false");
    s.compare_across_ranks("attention", c.causal ? "causal" : "not causal");
    s.compare_across_ranks("residual", c.normed_residual ? "normed" : "plain");
    s.compare_across_ranks("end_of_document", c.end_of_document.value_or(-1), Setting::training);
    s.compare_across_ranks("unscored_id", c.unscored_id.value_or(-1), Setting::training);
  }

  /// If `given` is not empty, it overrides the config's `end_of_document`.
  auto operator()(const auto& tokens, const Documents& given = {}) const {
    const Documents packed = given.or_cut_at(tokens, config.end_of_document);
    return from_embeddings(embed(tokens), packed);
  }

  /// Runs the model on embeddings [batch, seq, hidden], in place of looked-up tokens.
  auto from_embeddings(const auto& embeddings, const Documents& packed = {}) const {
    const auto places = positions(embeddings, packed);
    using X = decltype(embed(places));
    X x = redistribute<typename X::PlacedAs>(embeddings);
    x = dropout(x + placed_like(position_table(places), x), config.embedding_dropout);
    for (Index i = 0; i < layers.size(); ++i)
      x = layers.run(i, x, std::optional<X>(), packed, config.score_scale(i));
    x = norm(x);
    if (!top_layer) return x;
    const std::optional<X> asking = placed_like((*query_table)(places), x);
    return top_layer->run(0, x, asking, packed, config.score_scale(layers.size()));
  }

 private:
  EmbeddingOptions table_options() const { return {.init = Init::normal(config.init_deviation)}; }
};

/// GPT-2, with Hugging Face's parameter names. It maps tokens [batch, seq] to logits [batch, seq,
/// vocabulary]. Its config can also select PanGu or a mixture of experts.
template <class ThePlan = Plan<>>
struct Gpt {
  GptBody<ThePlan> body;
  GptConfig config;
  Planned<ThePlan, "lm_head", Linear> head;

  Gpt(const Scope& s, const GptConfig& requested)
      : body(s / "transformer", requested),
        config(body.config),
        head(s / "lm_head", config.hidden, config.vocabulary,
             {.init = Init::normal(config.init_deviation),
              .tied_to = config.tied_head ? body.embed.weight() : Parameter()}) {}

  auto operator()(const auto& tokens) const { return head(body(tokens)); }

  /// This overload takes your own documents, such as a `padding` mask.
  auto operator()(const auto& tokens, const Documents& packed) const {
    return from_embeddings(embed(tokens), packed);
  }

  auto embed(const auto& tokens) const { return body.embed(tokens); }

  auto from_embeddings(const auto& embeddings, const Documents& packed = {}) const {
    return head(body.from_embeddings(embeddings, packed));
  }

  /// Returns the cross-entropy plus any load-balancing loss. It skips the positions whose input is
  /// `config.unscored_id`. If `packed` is not empty, it overrides the config's `end_of_document`.
  Loss loss(const auto& tokens, const auto& labels, const Documents& packed = {},
            HeadLossOptions options = {}) const {
    const auto x = body(tokens, packed);
    const auto scored = ignore_where(labels, tokens, config.unscored_id);
    return with_balance(head_loss(head, x, scored, options), tokens);
  }

  /// Returns the log-probability of each label that `loss` scores; see `head_log_probabilities`.
  auto log_probabilities(const auto& tokens, const auto& labels,
                         const Documents& packed = {}) const {
    const auto x = body(tokens, packed);
    return head_log_probabilities(head, x, ignore_where(labels, tokens, config.unscored_id));
  }
};

/// GPT whose last layer is the top query layer of PanGu-alpha (Zeng et al., 2021).
template <class ThePlan = Plan<>>
struct PanGu : Gpt<ThePlan> {
  PanGu(const Scope& s, const GptConfig& requested) : Gpt<ThePlan>(s, requested.as_pangu()) {}
};

/// A sequence classifier with `config.classes` classes. It scores each sequence at its last token
/// that is not `config.padding_id`.
template <class ThePlan = Plan<>>
struct GptClassifier {
  GptBody<ThePlan> body;
  GptConfig config;
  Linear score;

  GptClassifier(const Scope& s, const GptConfig& requested)
      : body(s / "transformer", requested),
        config(body.config),
        score(s / "score", config.hidden, config.classes,
              {.init = Init::normal(config.init_deviation)}) {
    score.weight().record().trains_under_lora = true;
  }

  /// Returns scores [batch, seq, classes] for every position, since cp may put the last token on
  /// any rank.
  auto operator()(const auto& tokens, const Documents& packed = {}) const {
    detail::require(
        config.causal || !config.padding_id || packed,
        "GptClassifier: attention that is not causal would see the padding; pass its mask");
    return redistribute<Replicate>(score(body(tokens, packed)));
  }

  /// Returns the cross-entropy against classes[batch].
  Loss loss(const auto& tokens, const auto& classes, const Documents& packed = {}) const {
    detail::require(config.classes > 1 && config.single_label,
                    "GptClassifier: the loss is the cross-entropy, but transformers takes another "
                    "for a model with one label, or with a problem_type of regression or several "
                    "labels; take that loss from the scores yourself");
    const auto scores = (*this)(tokens, packed);
    return with_balance(
        cross_entropy(scores, label_last_tokens(classes, tokens, config.padding_id)), tokens);
  }

  /// Picks each row's scores at its last token from the result of `predict`. Returns [batch,
  /// classes].
  HostTensor<float> at_last_tokens(const HostTensor<float>& scores,
                                   const HostTensor<Token>& tokens) const {
    const Index rows = tokens.shape()[0];
    const Index length = tokens.shape()[seq];
    detail::require(scores.shape() == Shape{rows, length, config.classes} && length > 0,
                    "at_last_tokens: the scores are ", scores.shape(), ", but the tokens are ",
                    tokens.shape());
    HostTensor<float> last({rows, config.classes});
    for (Index row = 0; row < rows; ++row) {
      Index at = ((row + 1) * length) - 1;
      while (at > row * length && tokens[at] == config.padding_id) --at;
      std::copy_n(scores.data() + (at * config.classes), config.classes,
                  last.data() + (row * config.classes));
    }
    return last;
  }
};

}  // namespace zeropar
