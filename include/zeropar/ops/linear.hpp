#pragma once

#include <type_traits>

#include "zeropar/ops/adapter.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// y = x w^T on this rank's shards. The caller knows which placement that gives.
template <class Out, Backend B, Real T, class P>
Tensor<B, T, Out> multiply_by_weight(const Tensor<B, T, P>& x, Parameter weight,
                                     const Adapter& adapter) {
  require_input_of(weight, x.shape());
  require_features_apart(x.context(), x.shape(), weight->name);
  Context<B>& context = x.context();
  context.apply(weight, P::placement);
  Tensor<B, T, Out> y(context, x.shape().with(feature, weight->shape[0]),
                      x.needs_gradient() || weight->trainable || adapter.trains());
  if (adapter) {
    AdaptedProduct<B, T>(context, weight, adapter)
        .record(local_matrix(x), x.shape(), P::placement, local_matrix(y));
  } else {
    record_product<T>(context, local_matrix(x), weight, local_matrix(y));
  }
  return y;
}

}  // namespace detail

/// Multiplies x[..., in] by the transpose of a replicated weight[out, in]. The result has the
/// placement of x, which must not be `Partial` or split on features. Throws if the weight is split,
/// or if the sizes disagree.
template <Backend B, Real T, class P>
Tensor<B, T, P> linear(const Tensor<B, T, P>& x, Parameter weight,
                       const detail::Adapter& adapter = {}) {
  static_assert(!std::is_same_v<P, Shard<feature>>,
                "zeropar: a replicated Linear got an input that is split on features; make the "
                "layer RowWise, or add GatherOutput to the layer before it");
  static_assert(!std::is_same_v<P, Partial>,
                "zeropar: a Linear got a Partial input, which is only a part of a sum; "
                "redistribute<Replicate> it first");
  detail::require(!weight->split_dim, "linear: ", weight->name,
                  " is sharded; apply it through Parallel<ColWise | RowWise, Linear>");
  detail::require_whole_features(x, weight->name);
  return detail::multiply_by_weight<P>(x, weight, adapter);
}

}  // namespace zeropar
