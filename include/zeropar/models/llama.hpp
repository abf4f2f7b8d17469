#pragma once

#include <optional>

#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/plan.hpp"
#include "zeropar/nn/rms_norm.hpp"
#include "zeropar/ops/rotary.hpp"

namespace zeropar {

struct LlamaConfig {
  Index vocabulary = 0;
  Index hidden = 0;
  Index intermediate = 0;
  Index layers = 0;
  Index heads = 0;
  Index kv_heads = 0;          // 0: as many as `heads`
  Index head_size = 0;         // 0: hidden / heads
  Index max_positions = 2048;  // what it was trained for; longer sequences still run
  float norm_epsilon = 1e-6F;
  double rope_theta = 10000.0;
  RotaryScaling rope_scaling{};
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  float init_deviation = 0.02F;
  std::optional<Index> padding_id{};  // its embedding gets no gradient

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
    return c;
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

template <class ThePlan>
struct LlamaAttention {
  Planned<ThePlan, "self_attn.q_proj", Linear> q;
  Planned<ThePlan, "self_attn.k_proj", Linear> k;
  Planned<ThePlan, "self_attn.v_proj", Linear> v;
  Planned<ThePlan, "self_attn.o_proj", Linear> o;
  RotaryOptions positions;

  LlamaAttention(const Scope& s, const LlamaConfig& c)
      : q(s / "q_proj", c.hidden, c.heads * c.head_size, c.linear(c.attention_bias)),
        k(s / "k_proj", c.hidden, c.kv_heads * c.head_size, c.linear(c.attention_bias)),
        v(s / "v_proj", c.hidden, c.kv_heads * c.head_size, c.linear(c.attention_bias)),
        o(s / "o_proj", c.heads * c.head_size, c.hidden, c.linear(c.attention_bias)),
        positions{c.head_size, c.rope_theta, c.rope_scaling} {
    const int tp = s.mesh().tp;
    detail::require(!k.splits_output || c.kv_heads % tp == 0, s.path(), ": ", c.kv_heads,
                    " key/value heads (of ", c.heads, " heads) cannot be split over tp=", tp,
                    "; use a tp that divides ", c.kv_heads);
  }

  auto operator()(const auto& x) const {
    const auto queries = rotary(q(x), positions);
    const auto keys = rotary(k(x), positions);
    const auto values = v(x);
    return o(attention(queries, keys, values, {.head_size = positions.head_size}));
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
        down(s / "down_proj", c.intermediate, c.hidden, c.linear(c.mlp_bias)) {}

  auto operator()(const auto& x) const {
    const auto gates = gate(x);  // statements, because compilers order arguments differently
    const auto values = up(x);
    return down(swiglu(gates, values));
  }
};

template <class ThePlan>
struct LlamaBlock {
  RmsNorm input_norm;
  LlamaAttention<ThePlan> self_attention;
  RmsNorm post_attention_norm;
  LlamaMlp<ThePlan> mlp;

  LlamaBlock(const Scope& s, const LlamaConfig& c)
      : input_norm(s / "input_layernorm", c.hidden, c.norm_epsilon),
        self_attention(s / "self_attn", c),
        post_attention_norm(s / "post_attention_layernorm", c.hidden, c.norm_epsilon),
        mlp(s / "mlp", c) {}

  auto operator()(const auto& x) const {
    const auto [hidden, normed] = post_attention_norm(x, self_attention(input_norm(x)));
    return hidden + mlp(normed);
  }
};

/// Llama with Hugging Face's parameter names: tokens [batch, seq] to logits [batch, seq,
/// vocabulary].
template <class ThePlan = Plan<>>
struct Llama {
  LlamaConfig config;
  Planned<ThePlan, "embed_tokens", Embedding> embed;
  Blocks<LlamaBlock<ThePlan>> layers;
  RmsNorm norm;
  Planned<ThePlan, "lm_head", Linear> head;

  Llama(const Scope& s, const LlamaConfig& requested)
      : config(requested.resolved()),
        embed(s / "model" / "embed_tokens", config.vocabulary, config.hidden,
              {.init = Init::normal(config.init_deviation), .padding_id = config.padding_id}),
        layers(s / "model" / "layers", config.layers, config),
        norm(s / "model" / "norm", config.hidden, config.norm_epsilon),
        head(s / "lm_head", config.hidden, config.vocabulary,
             {.init = Init::normal(config.init_deviation),
              .tied_to = config.tied_head ? embed.weight() : Parameter()}) {}

  auto operator()(const auto& tokens) const { return head(norm(layers(embed(tokens)))); }
};

}  // namespace zeropar
