#pragma once

#include <type_traits>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

template <class P, class Q = P>
constexpr void check_activation_inputs() {
  constexpr bool partial = is_one_of<Partial, P, Q>;
  static_assert(!partial,
                "zeropar: an activation got a Partial input, and a function of a part of a sum is "
                "not a part of the result; redistribute<Replicate> it first");
  static_assert(partial || std::is_same_v<P, Q>,
                "zeropar: the two inputs of swiglu have different placements; give their layers "
                "the same style, or redistribute one of them");
}

template <Activation Kind, Backend B, Real T, class P>
Tensor<B, T, P> activate(const Tensor<B, T, P>& x) {
  check_activation_inputs<P>();
  require_no_scalar(x.shape(), "an activation");
  Context<B>& context = x.context();
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  context.run(kernels::ActivationForward<T, Kind>{y.data(), x.data(), x.size()});

  context.on_backward(y.node(), [&context, x](const Buffer& dy) {
    const Buffer dx = context.template allocate<T>(x.size());
    context.run(
        kernels::ActivationBackward<T, Kind>{dx.data<T>(), dy.data<T>(), x.data(), x.size()});
    context.template add_gradient<T>(*x.node(), dx, x.size());
  });
  return y;
}

}  // namespace detail

/// max(x, 0). Like all activations it keeps the shape, and any placement but `Partial`, and
/// throws on a `Scalar`.
template <Backend B, Real T, class P>
Tensor<B, T, P> relu(const Tensor<B, T, P>& x) {
  return detail::activate<detail::Activation::relu>(x);
}

/// x * sigmoid(x)
template <Backend B, Real T, class P>
Tensor<B, T, P> silu(const Tensor<B, T, P>& x) {
  return detail::activate<detail::Activation::silu>(x);
}

/// The tanh form.
template <Backend B, Real T, class P>
Tensor<B, T, P> gelu(const Tensor<B, T, P>& x) {
  return detail::activate<detail::Activation::gelu>(x);
}

/// 1 / (1 + exp(-x))
template <Backend B, Real T, class P>
Tensor<B, T, P> sigmoid(const Tensor<B, T, P>& x) {
  return detail::activate<detail::Activation::sigmoid>(x);
}

/// As 2 sigmoid(2x) - 1, so near zero its error is that of 1.
template <Backend B, Real T, class P>
Tensor<B, T, P> tanh(const Tensor<B, T, P>& x) {
  return detail::activate<detail::Activation::tanh>(x);
}

/// silu(gate) * up, of one placement that is not `Partial`. Throws if the shapes differ.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> swiglu(const Tensor<B, T, P>& gate, const Tensor<B, T, Q>& up) {
  detail::check_activation_inputs<P, Q>();
  detail::require_no_scalar(gate.shape(), "swiglu");
  detail::require(gate.shape() == up.shape(), "swiglu: the shapes ", gate.shape(), " and ",
                  up.shape(), " differ");
  Context<B>& context = gate.context();
  const Index size = gate.size();
  Tensor<B, T, P> y(context, gate.shape(), gate.needs_gradient() || up.needs_gradient());
  context.run(detail::kernels::SwiGluForward<T>{y.data(), gate.data(), up.data(), size});

  context.on_backward(y.node(), [&context, gate, up, size](const Buffer& dy) {
    const Buffer dgate = context.reuse(gate.buffer(), size * bytes_of<T>);
    const Buffer dup = context.reuse(up.buffer(), size * bytes_of<T>);
    context.run(detail::kernels::SwiGluBackward<T>{dgate.data<T>(), dup.data<T>(), dy.data<T>(),
                                                   gate.data(), up.data(), size});
    context.template add_gradient<T>(*gate.node(), dgate, size);
    context.template add_gradient<T>(*up.node(), dup, size);
  });
  return y;
}

}  // namespace zeropar
