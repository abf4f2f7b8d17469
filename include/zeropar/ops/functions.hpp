#pragma once

// These element-wise functions keep their input's placement. They do not accept `Partial`, and
// throw on a `Scalar`.

#include <cmath>
#include <type_traits>

#include "zeropar/ops/map.hpp"

namespace zeropar {
namespace detail::functions {

/// As a square, since the CPU's `exponential` stops short of the largest floats.
struct Exp {
  ZEROPAR_MATH static auto value(const auto& x) {
    const auto root = exponential(0.5F * x);
    return root * root;
  }
  ZEROPAR_MATH static auto derivative(const auto& x) { return value(x); }
};

struct Log {
  ZEROPAR_MATH static auto value(const auto& x) { return logarithm(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return 1.0F / x; }
};

struct Sqrt {
  ZEROPAR_MATH static auto value(const auto& x) { return square_root(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return 0.5F / square_root(x); }
};

struct Abs {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& x) { return magnitude(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return (x > 0.0F) - (x < 0.0F); }
};

/// x^order for a small whole order, multiplied out.
struct WholePower {
  static constexpr int exponentials = 0;
  int order;

  template <class F>
  ZEROPAR_MATH static F raised(const F& x, int factors) {
    F result(1.0F);
    for (int i = 0; i < factors; ++i) result = result * x;
    return result;
  }
  ZEROPAR_MATH auto value(const auto& x) const { return raised(x, order); }
  ZEROPAR_MATH auto derivative(const auto& x) const {
    return static_cast<float>(order) * raised(x, order - 1);
  }
};

/// A negative base has a power only for a whole exponent.
struct Power {
  static constexpr int exponentials = 2;

  /// Adding 2^23 to a smaller magnitude rounds its fraction away, and larger ones have none.
  ZEROPAR_MATH static auto is_whole(const auto& x) {
    const auto size = magnitude(x);
    return where(size < 0x1p23F, equal((size + 0x1p23F) - 0x1p23F, size), 1.0F);
  }
  ZEROPAR_MATH static auto value(const auto& a, const auto& b) {
    const auto size = Exp::value(b * logarithm(magnitude(a)));
    const auto of_negative = where(is_whole(0.5F * b), size, where(is_whole(b), -size, NAN));
    return where(equal(b, 0.0F), 1.0F, where(a < 0.0F, of_negative, size));
  }
  ZEROPAR_MATH static auto derivative(const auto& a, const auto& b) {
    return Slopes{where(equal(b, 0.0F), 0.0F, b * value(a, b - 1.0F)),
                  where(equal(a, 0.0F) * (b >= 0.0F), 0.0F, value(a, b) * logarithm(a))};
  }
};

struct Clamp {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& x, const auto& low, const auto& high) {
    const auto raised = where(x < low, low, x);
    return where(raised > high, high, raised);
  }
  ZEROPAR_MATH static auto derivative(const auto& x, const auto& low, const auto& high) {
    const auto capped = where(x < low, low, x) > high;
    const auto raised = (x < low) * (1.0F - capped);
    return Slopes{1.0F - capped - raised, raised, capped};
  }
};

struct Choice {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& condition, const auto& a, const auto& b) {
    return where(condition, a, b);
  }
  ZEROPAR_MATH static auto derivative(const auto& condition, const auto& /*a*/, const auto& /*b*/) {
    const auto second = equal(condition, 0.0F);
    return Slopes{0.0F, 1.0F - second, second};
  }
};

}  // namespace detail::functions

/// Returns e^x.
template <Backend B, Real T, class P>
Tensor<B, T, P> exp(const Tensor<B, T, P>& x) {
  return detail::map_named("exp", detail::functions::Exp{}, x);
}

/// Returns the natural logarithm of x.
template <Backend B, Real T, class P>
Tensor<B, T, P> log(const Tensor<B, T, P>& x) {
  return detail::map_named("log", detail::functions::Log{}, x);
}

/// Returns the square root of x.
template <Backend B, Real T, class P>
Tensor<B, T, P> sqrt(const Tensor<B, T, P>& x) {
  return detail::map_named("sqrt", detail::functions::Sqrt{}, x);
}

/// Returns the absolute value of x. The derivative at 0 is 0.
template <Backend B, Real T, class P>
Tensor<B, T, P> abs(const Tensor<B, T, P>& x) {
  return detail::map_named("abs", detail::functions::Abs{}, x);
}

/// Returns a^b. Each operand may be a tensor, a parameter or a number.
template <class X, class Y>
  requires detail::AreOperands<X, Y>
auto pow(const X& a, const Y& b) {
  if constexpr (std::is_arithmetic_v<Y>) {
    const auto exponent = static_cast<float>(b);
    if (exponent >= 1.0F && exponent <= 8.0F && exponent == std::floor(exponent))
      return detail::map_named("pow", detail::functions::WholePower{static_cast<int>(b)}, a);
  }
  return detail::map_named("pow", detail::functions::Power{}, a, b);
}

/// Returns min(max(x, low), high). Each operand may be a tensor, a parameter or a number.
template <class X, class Low, class High>
  requires detail::AreOperands<X, Low, High>
auto clamp(const X& x, const Low& low, const High& high) {
  return detail::map_named("clamp", detail::functions::Clamp{}, x, low, high);
}

/// Returns `a` where the condition is not 0, and `b` elsewhere. Each operand may be a tensor, a
/// parameter or a number.
template <class Condition, class X, class Y>
  requires detail::AreOperands<Condition, X, Y>
auto where(const Condition& condition, const X& a, const Y& b) {
  return detail::map_named("where", detail::functions::Choice{}, condition, a, b);
}

}  // namespace zeropar
