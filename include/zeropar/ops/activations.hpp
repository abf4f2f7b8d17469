#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "zeropar/ops/map.hpp"

namespace zeropar {

/// The activation of a gated MLP. `gelu` is the tanh approximation.
enum class Activation : std::uint8_t { silu, gelu };

namespace detail {
namespace functions {

/// x times the normal distribution's share below x. The tail is formula 7.1.26 of Abramowitz and
/// Stegun, which is within 7.5e-8 of it.
struct ExactGelu {
  ZEROPAR_MATH static auto bell(const auto& x) { return exponential(-0.5F * x * x); }
  ZEROPAR_MATH static auto below(const auto& x) {
    const auto t = 1.0F / (1.0F + (0.2316418883F * magnitude(x)));
    auto series = (0.5307027145F * t) - 0.7265760135F;
    series = (series * t) + 0.7107068705F;
    series = (series * t) - 0.142248368F;
    series = (series * t) + 0.127414796F;
    const auto tail = series * t * bell(x);
    return where(x < 0.0F, tail, 1.0F - tail);
  }
  ZEROPAR_MATH static auto value(const auto& x) { return x * below(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) {
    return below(x) + (0.3989422804F * x * bell(x));
  }
};

struct Softplus {
  static constexpr int exponentials = 2;

  ZEROPAR_MATH static auto value(const auto& x) { return math::softplus(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return math::sigmoid(x); }
};

}  // namespace functions

/// `use(function)`, for the function that gives activation(gate) * up.
template <class Use>
auto with_gated(Activation activation, const Use& use) {
  return activation == Activation::silu ? use(functions::SwiGlu{}) : use(functions::GeGlu{});
}

inline void require_cap(float cap, const char* name) {
  require(cap >= 0.0F && std::isfinite(cap), name, " must be positive, or 0 for none, not ", cap);
}

template <class P, class Q = P>
constexpr bool check_activation_inputs() {
  constexpr bool partial = is_one_of<Partial, P, Q>;
  static_assert(!partial,
                "zeropar: an activation got a Partial input, and a function of a part of a sum is "
                "not a part of the result; redistribute<Replicate> it first");
  static_assert(partial || std::is_same_v<P, Q>,
                "zeropar: the two inputs of swiglu have different placements; give their layers "
                "the same style, or redistribute one of them");
  return !partial && std::is_same_v<P, Q>;
}

template <class Function, Backend B, Real T, class P>
Tensor<B, T, P> activate([[maybe_unused]] const Function& function, const Tensor<B, T, P>& x) {
  if constexpr (check_activation_inputs<P>()) {
    return map_alike("an activation", function, x);
  } else {
    return x;
  }
}

}  // namespace detail

/// Returns max(x, 0). Like all activations, it keeps the shape and placement of x, does not accept
/// `Partial`, and throws on a `Scalar`.
template <Backend B, Real T, class P>
Tensor<B, T, P> relu(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Relu{}, x);
}

/// Returns x * sigmoid(x).
template <Backend B, Real T, class P>
Tensor<B, T, P> silu(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Silu{}, x);
}

/// Returns GELU in its tanh approximation.
template <Backend B, Real T, class P>
Tensor<B, T, P> gelu(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Gelu{}, x);
}

/// Returns GELU in its erf form, which is PyTorch's default.
template <Backend B, Real T, class P>
Tensor<B, T, P> gelu_exact(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::ExactGelu{}, x);
}

/// Returns 1 / (1 + exp(-x)).
template <Backend B, Real T, class P>
Tensor<B, T, P> sigmoid(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Sigmoid{}, x);
}

/// Returns the hyperbolic tangent of x.
template <Backend B, Real T, class P>
Tensor<B, T, P> tanh(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Tanh{}, x);
}

/// Returns log(1 + exp(x)), computed without overflow.
template <Backend B, Real T, class P>
Tensor<B, T, P> softplus(const Tensor<B, T, P>& x) {
  return detail::activate(detail::functions::Softplus{}, x);
}

/// Returns cap * tanh(x / cap), which lies between -cap and cap. A cap of 0 returns x unchanged.
template <Backend B, Real T, class P>
Tensor<B, T, P> soft_cap(const Tensor<B, T, P>& x, float cap) {
  detail::require_cap(cap, "soft_cap: the cap");
  return cap > 0.0F ? detail::activate(detail::functions::SoftCap{cap}, x) : x;
}

/// Returns silu(gate) * up. Both inputs must have the same placement, which cannot be `Partial`.
/// Throws if the shapes differ.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> swiglu(const Tensor<B, T, P>& gate, const Tensor<B, T, Q>& up) {
  detail::require(gate.shape() == up.shape(), "swiglu: the shapes ", gate.shape(), " and ",
                  up.shape(), " differ");
  if constexpr (detail::check_activation_inputs<P, Q>()) {
    return detail::map_alike("swiglu", detail::functions::SwiGlu{}, gate, up);
  } else {
    return gate;
  }
}

/// Returns activation(gate) * up, with the same requirements as `swiglu`.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> gated(const Tensor<B, T, P>& gate, const Tensor<B, T, Q>& up,
                      Activation activation) {
  if constexpr (detail::check_activation_inputs<P, Q>()) {
    if (activation == Activation::gelu && gate.shape() == up.shape())
      return detail::map_alike("gated", detail::functions::GeGlu{}, gate, up);
  }
  return swiglu(gate, up);
}

}  // namespace zeropar
