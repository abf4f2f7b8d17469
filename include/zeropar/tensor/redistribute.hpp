#pragma once

#include <type_traits>

#include "zeropar/tensor/relayout.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

template <Backend B, Real T>
AnyTensor<B, T> moved(const AnyTensor<B, T>& x, Placement to) {
  Context<B>& context = x.context();
  const Placement from = x.placed();
  if (from == to) return x;
  const Shape shape = context.sequence().local(x.shape());
  const Relayout<B> forward(context, shape, dtype_of<T>, "an activation");
  AnyTensor<B, T> y(context, x.shape(), to, forward.move(x.buffer(), from, to), x.needs_gradient());
  context.on_backward(y.node(), [=, &context, input = x.node(), size = x.size()](const Buffer& dy) {
    const Relayout<B> backward(context, shape, dtype_of<T>, "an activation's gradient");
    context.template add_gradient<T>(*input, backward.move(dy, to.gradient(), from.gradient()),
                                     size);
  });
  return y;
}

/// All consumers of one tensor share its conversion.
template <Backend B, Real T>
AnyTensor<B, T> fanned_out(const AnyTensor<B, T>& x) {
  Node& node = *x.node();
  if (node.fanout) {
    return {x.context(), x.shape(), Fanout::placement,
            node.fanout_value ? node.fanout_value : x.buffer(), node.fanout};
  }
  AnyTensor<B, T> y = moved(x, Fanout::placement);
  node.fanout = y.node();
  if (y.data() != x.data()) node.fanout_value = y.buffer();
  x.context().note_fanout(x.node());
  return y;
}

}  // namespace detail

/// Returns the same value with the placement `To`. The two placements determine the collectives of
/// the forward and backward passes; docs/placements.md lists them. Repeated conversions of one
/// tensor to `Fanout` share their collectives.
template <PlacementTag To, Backend B, Real T, class From>
Tensor<B, T, To> redistribute(const Tensor<B, T, From>& x) {
  if constexpr (std::is_same_v<From, To>) {
    return x;
  } else if constexpr (std::is_same_v<To, Fanout>) {
    return {detail::fanned_out(x), "redistribute"};
  } else {
    return {detail::moved(x, To::placement), "redistribute"};
  }
}

/// Redistributes `x` to the placement of the second argument. Use it in code that must work under
/// every plan.
template <Backend B, Real T, class From, class To>
Tensor<B, T, To> placed_like(const Tensor<B, T, From>& x, const Tensor<B, T, To>& /*model*/) {
  return redistribute<To>(x);
}

}  // namespace zeropar
