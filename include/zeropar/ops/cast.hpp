#pragma once

#include <type_traits>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail::kernels {

template <Real T>
struct IdsAsNumbers : PerItem {
  T* y;
  const Token* ids;
  Index count;

  Index items() const { return count; }
  KernelCost cost() const { return passes<Token>(count, 2); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    y[i] = from_float<T>(static_cast<float>(ids[i]));
  }
};

}  // namespace detail::kernels

/// Converts an integer field or the result of `positions` to a tensor, for example to build a mask.
/// Only `float` keeps large ids exact.
template <Real To, Backend B, Real From>
Tensor<B, To, Replicate> cast(const Ids<B, From>& ids) {
  Tensor<B, To, Replicate> y(ids.context(), ids.shape(), false);
  ids.context().run(detail::kernels::IdsAsNumbers<To>{{}, y.data(), ids.data(), ids.size()});
  return y;
}

/// Converts a tensor to the element type `To`. If the types differ, one of them must be `float`.
template <Real To, Backend B, Real From, class P>
Tensor<B, To, P> cast(const Tensor<B, From, P>& x) {
  static_assert(std::is_same_v<To, From> || detail::is_one_of<float, To, From>,
                "zeropar: cast between bf16 and fp16 through float");
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else {
    Context<B>& context = x.context();
    const Index size = x.size();
    Tensor<B, To, P> y(context, x.shape(),
                       context.converted(x.buffer(), dtype_of<From>, dtype_of<To>, size),
                       x.needs_gradient());
    context.on_backward(y.node(), [&context, input = x.node(), size](const Buffer& dy) {
      context.template add_gradient<From>(
          *input, context.converted(dy, dtype_of<To>, dtype_of<From>, size), size);
    });
    return y;
  }
}

}  // namespace zeropar
