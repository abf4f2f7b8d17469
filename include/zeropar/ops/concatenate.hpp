#pragma once

#include <type_traits>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// a[..., m] and b[..., n] side by side, as [..., m + n]. They have one placement, with their
/// features unsplit. Throws if their other dimensions differ.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> concatenate(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  static_assert(std::is_same_v<P, Q> && !std::is_same_v<P, Shard<feature>>,
                "zeropar: concatenate needs two inputs of one placement that are not split on "
                "features; redistribute them first");
  detail::require(a.shape().dims() >= 2 && b.shape().dims() >= 2 &&
                      a.shape().with(feature, 0) == b.shape().with(feature, 0),
                  "concatenate: expected [batch, ..., features] twice, alike but for the "
                  "features, but got ",
                  a.shape(), " and ", b.shape());
  Context<B>& context = a.context();
  detail::require_whole_features(a, "concatenate");
  detail::require_features_apart(context, a.shape(), "concatenate");
  Tensor<B, T, P> y(context, a.shape().with(feature, a.columns() + b.columns()),
                    a.needs_gradient() || b.needs_gradient());
  const Index rows = y.rows(), pitch = y.columns() * bytes_of<T>;

  const auto place = [&](const auto& part, Index first) {
    const Index bytes = part.columns() * bytes_of<T>;
    const T* from = part.data();
    if (!context.computes()) return;
    context.run(detail::kernels::Copy{y.data() + first, from, bytes, rows, pitch, bytes});
  };
  place(a, 0);
  place(b, a.columns());

  context.on_backward(y.node(), [=, &context, left = a.node(), right = b.node(), m = a.columns(),
                                 n = b.columns()](const Buffer& dy) {
    const auto pass_to = [&](Node& node, Index first, Index columns) {
      if (!node.needs_gradient) return;
      const Buffer dx = context.template allocate<T>(rows * columns);
      const Index bytes = columns * bytes_of<T>;
      context.run(
          detail::kernels::Copy{dx.data(), dy.data<T>() + first, bytes, rows, bytes, pitch});
      context.template add_gradient<T>(node, dx, rows * columns);
    };
    pass_to(*left, 0, m);
    pass_to(*right, m, n);
  });
  return y;
}

}  // namespace zeropar
