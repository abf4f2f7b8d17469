#pragma once

#include <cmath>
#include <optional>
#include <type_traits>

#include "zeropar/ops/attention/cached.hpp"
#include "zeropar/ops/autocast.hpp"
#include "zeropar/tensor/recompute.hpp"

namespace zeropar {
namespace detail {

template <class Name>
void require_heads_split(Index heads, const Mesh& mesh, const Name& consumer, const char* kind) {
  if (heads % mesh.tp == 0) return;
  fail(consumer, ": ", heads, kind, " cannot be split over tp=", mesh.tp,
       "; use a tp that divides ", heads, ", as in the mesh ",
       mesh.narrowed(Axis::tp, [&](int tp) { return heads % tp == 0; }));
}

/// How many whole heads this rank holds of x[batch, seq, heads * head_size].
template <Backend B, Real T, class P>
Index local_heads(const Tensor<B, T, P>& x, Index head_size, const char* operation) {
  require(x.shape().dims() == 3 && head_size > 0 && x.shape()[feature] > 0 &&
              x.shape()[feature] % head_size == 0,
          operation, ": expected [batch, seq, heads * ", head_size, "], but got ", x.shape());
  if constexpr (std::is_same_v<P, Shard<feature>>) {
    require_heads_split(x.shape()[feature] / head_size, x.context().rank().mesh(), operation,
                        " heads");
  }
  return x.columns() / head_size;
}

/// Attention and rotary positions need whole sequences of whole heads.
template <class P>
inline constexpr bool holds_whole_heads = is_one_of<P, Replicate, Fanout, Shard<feature>, Shard<0>>;

template <Backend B, Real T, class P, class PK, class PV>
Tensor<B, T, P> record_attention(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                                 const Tensor<B, T, PV>& v, AttentionTask task, float dropout) {
  Context<B>& context = q.context();
  task.dropout.noise = context.noise().draw(dropout, context.computes());
  if constexpr (std::is_same_v<P, Shard<0>>) {
    task.dropout.noise.first_row += context.rank().share(Axis::tp, q.shape()[0]).begin;
  } else if constexpr (P::placement.sharded()) {
    task.dropout.first_head = context.rank().index(Axis::tp) * task.shape.heads;
  }
  const Qkv qkv{q.buffer(), k.buffer(), v.buffer()};
  if (context.cache() != nullptr) {
    const CachedAttention<B, T> cached(context, task);
    if (context.cache()->is_primed()) return {context, q.shape(), cached.attend_newest(qkv), false};
    cached.remember(qkv);
  }
  Buffer out;
  const Products<B, T> products(context);
  const Attended saved = products.attend(task, qkv, out);
  Tensor<B, T, P> y(context, q.shape(), out,
                    q.needs_gradient() || k.needs_gradient() || v.needs_gradient());

  context.on_backward(y.node(),
                      [&context, products, task, saved,
                       inputs = std::array{q.node(), k.node(), v.node()}](const Buffer& dy) {
                        const Qkv d = products.attend_backward(task, saved, dy);
                        context.template add_gradient<T>(*inputs[0], d[0], task.queries());
                        context.template add_gradient<T>(*inputs[1], d[1], task.keys());
                        context.template add_gradient<T>(*inputs[2], d[2], task.keys());
                      });
  return y;
}

}  // namespace detail

/// For `attention`. `head_size` has no default.
struct AttentionOptions {
  Index head_size = 0;
  bool causal = true;
  float dropout = 0.0F;          // of the attention weights, in training
  std::optional<float> scale{};  // of the scores, in place of 1 / sqrt(head_size)
};

/// softmax(q k^T / sqrt(head_size)) v for each head, without ever storing the score matrix. q is
/// [batch, seq, heads * head_size]; k and v may have fewer heads, each serving a group. Under
/// context parallelism it reaches the whole sequence. With `documents`, a query sees only keys of
/// its own, causal or not. All three are whole, or all are `Shard<feature>`. Throws if their shapes
/// disagree, or a split would cut a head.
template <Backend B, Real T, class P, class PK, class PV>
Tensor<B, T, P> attention(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                          const Tensor<B, T, PV>& v, const AttentionOptions& options,
                          const Documents& documents = {}) {
  constexpr bool alike = std::is_same_v<P, PK> && std::is_same_v<P, PV>;
  static_assert(alike,
                "zeropar: q, k and v have different placements; give their three projections the "
                "same style");
  static_assert(!alike || detail::holds_whole_heads<P>,
                "zeropar: attention needs whole sequences, but its input is Partial or split on "
                "the sequence; redistribute it to Replicate or Shard<feature> first");
  const Index heads = detail::local_heads(q, options.head_size, "attention");
  const Index kv_heads = detail::local_heads(k, options.head_size, "attention");
  detail::require(k.shape() == v.shape() &&
                      k.shape() == q.shape().with(feature, k.shape()[feature]) &&
                      heads % kv_heads == 0,
                  "attention: q is ", q.shape(), ", k is ", k.shape(), " and v is ", v.shape(),
                  "; k and v must be alike, with q's batch and length, and a divisor of its heads");
  detail::require_dropout_rate(options.dropout, "attention");
  q.context().sequence().require_heads(kv_heads, "attention");
  const float scale =
      options.scale.value_or(1.0F / std::sqrt(static_cast<float>(options.head_size)));
  detail::require(scale > 0.0F, "attention: the scale must be positive, not ", scale);
  const Shape local = q.local_shape();
  const detail::AttentionTask task{
      {local[0], local[seq], heads, kv_heads, options.head_size, scale, options.causal},
      {},
      documents.held_of(q, "attention")};
  if (detail::Watch& watch = q.context().watch(); watch.wants_attention()) {
    detail::tap(k, detail::Tap::Kind::keys, watch.attentions - 1);
    detail::Tap& queries = detail::tap(q, detail::Tap::Kind::queries, watch.attentions - 1);
    queries.factor = scale;
    queries.count = options.head_size;
    queries.causal = options.causal;
    queries.spans = documents.spans();
  }
  return recompute_if(Region::core_attn, &detail::record_attention<B, T, P, PK, PV>, q, k, v, task,
                      options.dropout);
}

}  // namespace zeropar
