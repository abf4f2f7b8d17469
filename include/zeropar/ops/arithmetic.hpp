#pragma once

// These operators combine tensors, parameters and numbers, with NumPy's broadcasting. Each throws
// if the shapes do not fit, or if the result would depend on which samples a rank has.

#include <type_traits>

#include "zeropar/ops/map.hpp"

namespace zeropar {
namespace detail {
namespace functions {

struct Quotient {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& a, const auto& b) { return a / b; }
  ZEROPAR_MATH static auto derivative(const auto& a, const auto& b) {
    const auto inverse = 1.0F / b;
    return Slopes{inverse, -(a * inverse) * inverse};
  }
};

/// 1 where a is below b, or is equal to it, as far as those are asked for. Elsewhere it is 0.
struct Comparison {
  static constexpr bool is_flat = true;
  static constexpr int exponentials = 0;
  float if_below, if_equal;

  ZEROPAR_MATH auto value(const auto& a, const auto& b) const {
    return where(a < b, if_below, equal(a, b) * if_equal);
  }
};

}  // namespace functions

/// It keeps nothing for backward.
template <Backend B, Real T>
AnyTensor<B, T> multiple_of(const AnyTensor<B, T>& x, float factor) {
  const auto scale = [&context = x.context(), size = x.size(), factor](const Buffer& from,
                                                                       Buffer to) {
    context.run(kernels::Scale<T>{to.data<T>(), from.data<T>(), size, factor});
    return to;
  };
  Context<B>& context = x.context();
  return record_unary(
      x, x.shape(), x.placed(),
      [&](const Buffer& values) { return scale(values, context.template allocate<T>(x.size())); },
      [&context, scale, bytes = x.size() * bytes_of<T>](const Buffer& dy) {
        return scale(dy, context.reuse(dy, bytes));
      });
}

template <Backend B, Real T, class P, class Number>
Tensor<B, T, P> multiple_of(const Tensor<B, T, P>& x, Number factor, const char* operation) {
  return {multiple_of(x, static_cast<float>(factor)), operation};
}

}  // namespace detail

/// Adds element by element. Two `Partial` tensors are added without communication.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto operator+(const X& a, const Y& b) {
  return detail::combine<detail::placing::Combination::sum>("add", detail::functions::Sum{}, a, b);
}

/// Subtracts element by element, with the same placement rules as `+`.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto operator-(const X& a, const Y& b) {
  return detail::combine<detail::placing::Combination::sum>("subtract",
                                                            detail::functions::Sum{-1.0F}, a, b);
}

/// Multiplies element by element. At most one operand may be `Partial` or a `Scalar`.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto operator*(const X& a, const Y& b) {
  if constexpr (std::is_arithmetic_v<X>) {
    return detail::multiple_of(b, a, "a product");
  } else if constexpr (std::is_arithmetic_v<Y>) {
    return detail::multiple_of(a, b, "a product");
  } else {
    return detail::combine<detail::placing::Combination::product>(
        "a product", detail::functions::Product{}, a, b);
  }
}

/// Divides element by element. Division by a number multiplies by its reciprocal.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto operator/(const X& a, const Y& b) {
  if constexpr (std::is_arithmetic_v<Y>) {
    return a * (1.0F / static_cast<float>(b));
  } else {
    return detail::combine<detail::placing::Combination::quotient>(
        "a quotient", detail::functions::Quotient{}, a, b);
  }
}

template <Backend B, Real T, class P>
Tensor<B, T, P> operator-(const Tensor<B, T, P>& x) {
  return -1.0F * x;
}

/// Returns 1 where a < b and 0 elsewhere, as a condition for `where`. It has no gradient.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto less(const X& a, const Y& b) {
  return detail::map_named("less", detail::functions::Comparison{1.0F, 0.0F}, a, b);
}

/// Returns 1 where a == b and 0 elsewhere. It has no gradient.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto equal(const X& a, const Y& b) {
  return detail::map_named("equal", detail::functions::Comparison{0.0F, 1.0F}, a, b);
}

}  // namespace zeropar
