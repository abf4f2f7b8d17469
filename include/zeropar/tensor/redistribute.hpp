#pragma once

#include <type_traits>

#include "zeropar/tensor/relayout.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

template <class To, Backend B, Real T, class From>
Tensor<B, T, To> move_tensor(const Tensor<B, T, From>& x) {
  Context<B>& context = x.context();
  const Relayout<B> forward(context, x.shape(), dtype_of<T>, "an activation");
  Tensor<B, T, To> y(context, x.shape(),
                     forward.template move<From::placement, To::placement>(x.buffer()),
                     context.make_node(x.needs_gradient()));
  static_cast<void>(y.size());  // throws now if the tensor lacks the dimension to shard
  context.on_backward(
      y.node(), [&context, input = x.node(), shape = x.shape(), size = x.size()](const Buffer& dy) {
        const Relayout<B> backward(context, shape, dtype_of<T>, "an activation's gradient");
        const Buffer dx =
            backward.template move<To::placement.gradient(), From::placement.gradient()>(dy);
        context.template add_gradient<T>(*input, dx, size);
        input->fanout.reset();
        input->fanout_value = {};
      });
  return y;
}

}  // namespace detail

/// The same value with placement `To`. The collectives of both directions are chosen at compile
/// time; docs/layers.md has the table. Converting one tensor to `Fanout` twice costs nothing more.
template <PlacementTag To, Backend B, Real T, class From>
Tensor<B, T, To> redistribute(const Tensor<B, T, From>& x) {
  if constexpr (std::is_same_v<From, To>) {
    return x;
  } else if constexpr (std::is_same_v<To, Fanout>) {
    Node& node = *x.node();
    if (!node.fanout) {
      const Tensor<B, T, Fanout> y = detail::move_tensor<Fanout>(x);
      node.fanout = y.node();
      if constexpr (!From::placement.whole()) node.fanout_value = y.buffer();
    }
    return {x.context(), x.shape(), From::placement.whole() ? x.buffer() : node.fanout_value,
            node.fanout};
  } else {
    return detail::move_tensor<To>(x);
  }
}

}  // namespace zeropar
