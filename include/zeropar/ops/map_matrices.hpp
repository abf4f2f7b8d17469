#pragma once

// Element-wise functions within an operation, on what one rank holds.

#include "zeropar/ops/map.hpp"
#include "zeropar/ops/product.hpp"

namespace zeropar::detail {

/// The matrices have one shape.
template <Real T, Backend B, class Function, class... Others>
LocalMatrix map_matrices(Context<B>& context, const Function& function, const LocalMatrix& first,
                         const Others&... others) {
  const bool needs_gradient = (first.node->needs_gradient || ... || others.node->needs_gradient);
  const LocalMatrix y{context.template allocate<T>(first.size()), context.make_node(needs_gradient),
                      first.rows, first.columns};
  const auto flat = [&](const LocalMatrix& x) {
    return AnyTensor<B, T>(context, Shape{x.size()}.with(no_roles), Replicate::placement, x.value,
                           x.node);
  };
  const MappedCall<B, T, Function, 1 + sizeof...(Others), false> call(
      function, {Operand<B, T>{flat(first)}, Operand<B, T>{flat(others)}...}, flat(y));
  call.forward(y.value.data<T>());
  context.on_backward(y.node, [call](const Buffer& dy) { call.backward(dy); });
  return y;
}

}  // namespace zeropar::detail
