#pragma once

#include <type_traits>

#include "zeropar/tensor/relayout.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

template <class To, Backend B, Real T, class From>
Tensor<B, T, To> move_tensor(const Tensor<B, T, From>& x) {
  Context<B>& context = x.context();
  const Shape shape = context.sequence().local(x.shape());
  const Relayout<B> forward(context, shape, dtype_of<T>, "an activation");
  Tensor<B, T, To> y(context, x.shape(),
                     forward.template move<From::placement, To::placement>(x.buffer()),
                     x.needs_gradient());
  context.on_backward(
      y.node(), [&context, input = x.node(), shape, size = x.size()](const Buffer& dy) {
        const Relayout<B> backward(context, shape, dtype_of<T>, "an activation's gradient");
        const Buffer dx =
            backward.template move<To::placement.gradient(), From::placement.gradient()>(dy);
        context.template add_gradient<T>(*input, dx, size);
      });
  return y;
}

}  // namespace detail

/// The same value with placement `To`. The collectives of both directions are chosen at compile
/// time; docs/placements.md has the table. Converting one tensor to `Fanout` twice costs nothing
/// more.
template <PlacementTag To, Backend B, Real T, class From>
Tensor<B, T, To> redistribute(const Tensor<B, T, From>& x) {
  if constexpr (std::is_same_v<From, To>) {
    return x;
  } else if constexpr (std::is_same_v<To, Fanout>) {
    Node& node = *x.node();
    if (node.fanout) {
      return {x.context(), x.shape(), node.fanout_value ? node.fanout_value : x.buffer(),
              node.fanout};
    }
    Tensor<B, T, Fanout> y = detail::move_tensor<Fanout>(x);
    node.fanout = y.node();
    if (y.data() != x.data()) node.fanout_value = y.buffer();
    x.context().note_fanout(x.node());
    return y;
  } else {
    return detail::move_tensor<To>(x);
  }
}

/// `x` with the placement of `model`, for code that is written once for every plan.
template <Backend B, Real T, class From, class To>
Tensor<B, T, To> placed_like(const Tensor<B, T, From>& x, const Tensor<B, T, To>& /*model*/) {
  return redistribute<To>(x);
}

}  // namespace zeropar
