#pragma once

#include <cmath>
#include <type_traits>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// How many whole heads this rank holds of x[batch, seq, heads * head_size].
template <Backend B, Real T, class P>
Index local_heads(const Tensor<B, T, P>& x, Index head_size, const char* operation) {
  require(x.shape().rank() == 3 && head_size > 0 && x.shape()[feature] > 0 &&
              x.shape()[feature] % head_size == 0,
          operation, ": expected [batch, seq, heads * ", head_size, "], but got ", x.shape());
  if constexpr (std::is_same_v<P, Shard<feature>>) {
    const Index heads = x.shape()[feature] / head_size;
    const int tp = x.context().rank().size(Axis::tp);
    require(heads % tp == 0, operation, ": ", heads, " heads cannot be split over tp=", tp);
  }
  return x.columns() / head_size;
}

/// Attention and rotary positions need whole sequences of whole heads.
template <class P>
inline constexpr bool holds_whole_heads = is_one_of<P, Replicate, Fanout, Shard<feature>, Shard<0>>;

}  // namespace detail

struct AttentionOptions {
  Index head_size = 0;
  bool causal = true;
};

/// softmax(q k^T / sqrt(head_size)) v for each head, without ever storing the score matrix.
/// q is [batch, seq, heads * head_size]; k and v may have fewer heads, each serving a group.
template <Backend B, Real T, class P, class PK, class PV>
Tensor<B, T, P> attention(const Tensor<B, T, P>& q, const Tensor<B, T, PK>& k,
                          const Tensor<B, T, PV>& v, const AttentionOptions& options) {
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
  const kernels::AttentionShape shape{q.local_shape()[0],
                                      q.shape()[seq],
                                      heads,
                                      kv_heads,
                                      options.head_size,
                                      1.0F / std::sqrt(static_cast<float>(options.head_size)),
                                      options.causal};
  Context<B>& context = q.context();
  Tensor<B, T, P> y(context, q.shape(),
                    q.needs_gradient() || k.needs_gradient() || v.needs_gradient());
  const Buffer log_sum_exp = context.template allocate<float>(q.rows() * heads);
  context.run(kernels::AttentionForward<T>{y.data(), log_sum_exp.data<float>(), q.data(), k.data(),
                                           v.data(), shape});

  context.on_backward(y.node(), [=, &context, out = y.buffer()](const Buffer& dy) {
    const Buffer dq = context.template allocate<T>(q.size());
    const Buffer dk = context.template allocate<T>(k.size());
    const Buffer dv = context.template allocate<T>(v.size());
    context.run(kernels::AttentionBackward<T>{
        dq.data<T>(), dk.data<T>(), dv.data<T>(), dy.data<T>(), q.data(), k.data(), v.data(),
        out.template data<T>(), log_sum_exp.data<float>(), shape});
    context.template add_gradient<T>(*q.node(), dq, q.size());
    context.template add_gradient<T>(*k.node(), dk, k.size());
    context.template add_gradient<T>(*v.node(), dv, v.size());
  });
  return y;
}

}  // namespace zeropar
