#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <type_traits>

#include "zeropar/nn/projections.hpp"
#include "zeropar/ops/shapes.hpp"

namespace zeropar {

/// Chooses an RMS norm for the queries and another for the keys, applied before the rotary
/// embedding.
enum class QueryKeyNorm : std::uint8_t {
  none,
  per_head,  // normalises each head, with one weight for all heads
  whole,     // normalises all heads together, so it gathers them if tp splits them
};

/// The options of `SelfAttention`. `heads` and `attention.head_size` must be set.
struct SelfAttentionOptions {
  Index heads = 0;
  Index kv_heads = 0;  // 0: as many as `heads`
  AttentionOptions attention{};
  RotaryOptions rotary{};  // Its head size is that of `attention`.
  LinearOptions qkv{}, output{};
  QueryKeyNorm norm = QueryKeyNorm::none;
  float norm_epsilon = RmsNorm::default_epsilon;
  NormGain norm_gain = NormGain::weight;
  /// If true, LoRA treats the q, k and v projections as one layer named `qkv_proj`.
  bool fused = false;
};

/// Self-attention on x[batch, seq, hidden], with its four projections and rotary position
/// embeddings. A plan names its members `self_attn.{q,k,v,o}_proj`. If the plan splits them, tp
/// must divide the number of query heads, or the constructor throws.
///
/// tp need not divide the number of key/value heads. Their weights are still split evenly, so each
/// element has one owner. The keys and values are then gathered, and each rank takes the heads that
/// it needs.
template <class ThePlan = Plan<>>
class SelfAttention {
 public:
  Planned<ThePlan, "self_attn.q_proj", Linear> q;
  Planned<ThePlan, "self_attn.k_proj", Linear> k;
  Planned<ThePlan, "self_attn.v_proj", Linear> v;
  Planned<ThePlan, "self_attn.o_proj", Linear> o;

  SelfAttention(const Scope& s, Index hidden, const SelfAttentionOptions& options)
      : q(part(s, "q_proj", options), hidden, options.heads * options.attention.head_size,
          options.qkv),
        k(part(s, "k_proj", options), hidden, key_width(options), options.qkv),
        v(part(s, "v_proj", options), hidden, key_width(options), options.qkv),
        o(s / "o_proj", options.heads * options.attention.head_size, hidden, options.output),
        attention_(options.attention),
        rotary_(options.rotary) {
    const Index size = rotary_.head_size = attention_.head_size;
    const Index kv_heads = key_width(options) / size;
    detail::require(options.heads % kv_heads == 0, s.path(), ": ", options.heads,
                    " heads cannot be grouped over ", kv_heads, " key/value heads");
    if (k.splits_output) detail::require_heads_split(options.heads, s.mesh(), s.path(), " heads");
    const Index tp = k.splits_output ? s.mesh().tp : 1;
    const Index cp = s.sequence().mode == ContextMode::all_to_all ? s.mesh().cp : 1;
    const Index own = options.heads / tp;
    detail::require(own % cp == 0, s.path(), ": all-to-all attention cannot split the ", own,
                    " query heads of a tp rank over cp=", cp, "; use the ring, or the mesh ",
                    s.mesh().narrowed(Axis::cp, [&](int fewer) { return own % fewer == 0; }));
    copies_ = std::lcm(kv_heads, tp * cp) / kv_heads;
    detail::store_together({&q, &k, &v});
    if (options.norm == QueryKeyNorm::none) return;
    norms_whole_ = options.norm == QueryKeyNorm::whole;
    q_norm_.emplace(s / "q_norm", size * (norms_whole_ ? options.heads : 1), options.norm_epsilon,
                    options.norm_gain);
    k_norm_.emplace(s / "k_norm", size * (norms_whole_ ? kv_heads : 1), options.norm_epsilon,
                    options.norm_gain);
  }

  auto operator()(const auto& x, const Documents& packed = {}) const {
    const auto [queries, keys, values] =
        q_norm_ || copies_ > 1 ? step_by_step(x, packed)
                               : detail::project_and_rotate(x, q, k, v, rotary_, packed);
    return o(attention(queries, keys, values, attention_, packed));
  }

 private:
  static Index key_width(const SelfAttentionOptions& options) {
    return (options.kv_heads != 0 ? options.kv_heads : options.heads) * options.attention.head_size;
  }

  static Scope part(const Scope& s, const char* name, const SelfAttentionOptions& options) {
    return options.fused ? (s / name).part_of(s / "qkv_proj") : s / name;
  }

  auto step_by_step(const auto& x, const Documents& packed) const {
    const auto queries = rotary(normed(q_norm_, q(x)), rotary_, packed);
    const auto keys =
        rotary(norms_whole_ ? shared(normed(k_norm_, k(x))) : normed(k_norm_, shared(k(x))),
               rotary_, packed);
    return std::tuple{queries, keys, shared(v(x))};
  }

  auto by_head(const auto& x) const {
    return unflatten<feature>(x, x.shape()[feature] / rotary_.head_size, rotary_.head_size);
  }

  template <class X>
  X normed(const std::optional<RmsNorm>& norm, const X& x) const {
    if (norms_whole_) return placed_like((*norm)(with_all_heads(x)), x);
    return norm ? flatten<-2>((*norm)(by_head(x))) : x;
  }

  template <Backend B, Real T, class P>
  static auto with_all_heads(const Tensor<B, T, P>& x) {
    return redistribute<std::conditional_t<std::is_same_v<P, Shard<feature>>, Fanout, P>>(x);
  }

  /// Repeats each key/value head `copies_` times, so that the heads divide evenly among the ranks.
  template <class X>
  X shared(const X& x) const {
    if (copies_ == 1) return x;
    const auto once = unsqueeze<-2>(by_head(with_all_heads(x)));
    return placed_like(flatten<-2>(flatten<-3>(broadcast(once, once.shape().with(-2, copies_)))),
                       x);
  }

  AttentionOptions attention_;
  RotaryOptions rotary_;
  std::optional<RmsNorm> q_norm_, k_norm_;
  Index copies_ = 1;
  bool norms_whole_ = false;
};

}  // namespace zeropar
