#pragma once

#include <cmath>
#include <optional>
#include <tuple>
#include <type_traits>

#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/attention/key_padding.hpp"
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
  require_batch_and_sequence(x.context(), x.shape(), operation);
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
  task.dropout.noise = context.draw(dropout);
  if constexpr (std::is_same_v<P, Shard<0>>) {
    task.dropout.noise.first_row += context.rank().share(Axis::tp, q.shape()[0]).begin;
  } else if constexpr (P::placement.sharded()) {
    task.dropout.first_head = context.rank().index(Axis::tp) * task.shape.heads;
  }
  const Qkv qkv{q.buffer(), k.buffer(), v.buffer()};
  if (SequenceHook<B>* hook = context.sequence_hook()) {
    if (const auto out = hook->attend(context, task, qkv, dtype_of<T>))
      return {context, q.shape(), *out, false};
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

/// The options of `attention`. `head_size` must be set.
struct AttentionOptions {
  Index head_size = 0;
  bool causal = true;
  float dropout = 0.0F;          // of the attention weights, in training
  std::optional<float> scale{};  // of the scores, in place of 1 / sqrt(head_size)
  /// The sliding window: a query sees at most this many positions, including its own. It needs
  /// `causal`. 0 means no limit.
  Index window = 0;
  float score_cap = 0.0F;  // applies `soft_cap` to the scaled scores; 0 is off
};

namespace detail {

/// Checks the arguments, and gives the sizes that this rank holds.
template <Backend B, Real T, class P, class PK, class PV>
AttentionTask attention_task(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                             const Tensor<B, T, PV>& v, const AttentionOptions& options) {
  constexpr bool alike = std::is_same_v<P, PK> && std::is_same_v<P, PV>;
  static_assert(alike,
                "zeropar: q, k and v have different placements; give their three projections the "
                "same style");
  static_assert(!alike || holds_whole_heads<P>,
                "zeropar: attention needs whole sequences, but its input is Partial or split on "
                "the sequence; redistribute it to Replicate or Shard<feature> first");
  const Index heads = local_heads(q, options.head_size, "attention");
  const Index kv_heads = local_heads(k, options.head_size, "attention");
  const Index queries = q.shape()[seq], keys = k.shape()[seq];
  require(k.shape() == v.shape() && k.shape()[0] == q.shape()[0] && heads % kv_heads == 0 &&
              (keys == queries || (keys > 0 && queries > 0)),
          "attention: q is ", q.shape(), ", k is ", k.shape(), " and v is ", v.shape(),
          "; k and v must be alike, with q's batch and a divisor of its heads, and none empty");
  Context<B>& context = q.context();
  require_paired(context, k.shape(), v.shape(), "attention");
  if (keys != queries) {
    require(!options.causal, "attention: q is ", q.shape(), " and k is ", k.shape(),
            ", but causal attention needs one length; pass .causal = false");
    context.require_whole_sequences("attention between two lengths", k.shape());
  }
  require_dropout_rate(options.dropout, "attention");
  context.sequence().require_heads(kv_heads, "attention");
  const float scale =
      options.scale.value_or(1.0F / std::sqrt(static_cast<float>(options.head_size)));
  require(scale > 0.0F, "attention: the scale must be positive, not ", scale);
  const Shape local = q.local_shape();
  AttentionTask task{{local[0], local[seq], heads, kv_heads, options.head_size, scale,
                      options.causal, keys != queries ? keys : 0, options.score_cap},
                     {}};
  require_cap(options.score_cap, "attention: score_cap");
  require(options.window == 0 || (options.window > 0 && options.causal),
          "attention: a window must be positive, and needs causal attention, but is ",
          options.window);
  const Index length = context.full_length(queries);
  if (options.window == 0 || options.window >= length) return task;
  require(length <= kernels::AttentionDocuments::longest, "attention: a window takes at most ",
          kernels::AttentionDocuments::longest, " positions, not ", length);
  task.window = static_cast<std::int32_t>(options.window);
  return task;
}

/// An `Observer` counts only the attention within one sequence.
template <Backend B, Real T>
void show_attention(const AnyTensor<B, T>& q, const AnyTensor<B, T>& k, const AttentionTask& task,
                    const Documents& documents) {
  Watch& watch = q.context().state().watch;
  if (task.shape.other_sequence > 0 || !watch.wants_attention()) return;
  require(task.window == 0 && task.shape.cap == 0.0F,
          "attention with a window or a cap cannot be observed, since its scores are not those of "
          "its queries and keys alone; distil the logits or the hidden states instead");
  tap(k, Tap::Kind::keys, watch.attentions - 1);
  Tap& queries = tap(q, Tap::Kind::queries, watch.attentions - 1);
  queries.factor = task.shape.scale;
  queries.count = task.shape.head_size;
  queries.causal = task.shape.causal;
  queries.spans = documents.spans();
}

}  // namespace detail

/// Computes softmax(q k^T / sqrt(head_size)) v for each head, without storing the score matrix. q
/// is [batch, seq, heads * head_size]. k and v may have fewer heads (grouped-query attention). They
/// may also have another length, unless the attention is causal or cp > 1. With `documents`, a
/// query sees only the keys of its own document, whether or not the attention is causal.
///
/// q, k and v must have the same placement: unsplit, `Shard<feature>` or `Shard<0>`. Throws if
/// their shapes disagree, or if a split would cut through a head.
template <Backend B, Real T, class P, class PK, class PV>
Tensor<B, T, P> attention(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                          const Tensor<B, T, PV>& v, const AttentionOptions& options,
                          const Documents& documents = {}) {
  detail::AttentionTask task = detail::attention_task(q, k, v, options);
  detail::require(!documents || task.shape.other_sequence == 0,
                  "attention: documents divide one sequence, but q is ", q.shape(), " and k is ",
                  k.shape(), "; pass a KeyPadding to leave out some keys");
  task.documents = documents.held_of(q, "attention");
  detail::show_attention(q, k, task, documents);
  return recompute_if(Region::core_attn, &detail::record_attention<B, T, P, PK, PV>, q, k, v, task,
                      options.dropout);
}

/// Computes cross-attention, in which every query sees all keys that `padded` does not mark as
/// padding.
template <Backend B, Real T, class P, class PK, class PV>
Tensor<B, T, P> attention(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                          const Tensor<B, T, PV>& v, const AttentionOptions& options,
                          const KeyPadding& padded) {
  detail::AttentionTask task = detail::attention_task(q, k, v, options);
  detail::require(!options.causal, "attention with a KeyPadding needs .causal = false");
  q.context().require_whole_sequences("attention with a KeyPadding", k.shape());
  std::tie(task.documents, task.of_keys) = padded.tables(k, q.shape()[seq]);
  return recompute_if(Region::core_attn, &detail::record_attention<B, T, P, PK, PV>, q, k, v, task,
                      options.dropout);
}

}  // namespace zeropar
