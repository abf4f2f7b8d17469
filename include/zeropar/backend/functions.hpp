#pragma once

// The element-wise functions that the library's own models use, in the form that `map` takes. They
// stand here so that zeropar::precompiled can compile them. Any other stands beside its operation.

#include "zeropar/backend/math.hpp"

namespace zeropar::detail::functions {

/// a + sign * b. Its slopes are constants, so backward keeps neither input.
struct Sum {
  static constexpr int exponentials = 0;
  float sign = 1.0F;

  ZEROPAR_MATH auto value(const auto& a, const auto& b) const { return a + (sign * b); }
  float constant_slope(int input) const { return input == 0 ? 1.0F : sign; }
};

struct Product {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& a, const auto& b) { return a * b; }
  ZEROPAR_MATH static auto derivative(const auto& a, const auto& b) { return Slopes{b, a}; }
};

/// A NaN passes.
struct Relu {
  static constexpr int exponentials = 0;

  ZEROPAR_MATH static auto value(const auto& x) { return where(x <= 0.0F, 0.0F, x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return 1.0F - (x <= 0.0F); }
};

struct Sigmoid {
  ZEROPAR_MATH static auto value(const auto& x) { return math::sigmoid(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) { return value(x) * (1.0F - value(x)); }
};

struct Tanh {
  ZEROPAR_MATH static auto value(const auto& x) { return math::tanh(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) {
    return 4.0F * Sigmoid::derivative(2.0F * x);
  }
};

struct SoftCap {
  float cap;

  ZEROPAR_MATH auto value(const auto& x) const { return cap * Tanh::value(x * (1.0F / cap)); }
  ZEROPAR_MATH auto derivative(const auto& x) const { return Tanh::derivative(x * (1.0F / cap)); }
};

struct Silu {
  ZEROPAR_MATH static auto value(const auto& x) { return x * math::sigmoid(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) {
    const auto gate = math::sigmoid(x);
    return gate * (1.0F + (x * (1.0F - gate)));
  }
};

/// The tanh form, with (1 + tanh u) / 2 = sigmoid(2u).
struct Gelu {
  static constexpr float linear = 1.5957691216F;  // 2 sqrt(2 / pi)
  static constexpr float cubic = linear * 0.044715F;

  ZEROPAR_MATH static auto gate(const auto& x) {
    return math::sigmoid(x * (linear + (cubic * x * x)));
  }
  ZEROPAR_MATH static auto value(const auto& x) { return x * gate(x); }
  ZEROPAR_MATH static auto derivative(const auto& x) {
    const auto open = gate(x);
    return open * (1.0F + (x * (1.0F - open) * (linear + (3.0F * cubic * x * x))));
  }
};

template <class Activation>
struct Gated {
  ZEROPAR_MATH static auto value(const auto& gate, const auto& up) {
    return Activation::value(gate) * up;
  }
  ZEROPAR_MATH static auto derivative(const auto& gate, const auto& up) {
    return Slopes{up * Activation::derivative(gate), Activation::value(gate)};
  }
};

struct SwiGlu : Gated<Silu> {};
struct GeGlu : Gated<Gelu> {};

}  // namespace zeropar::detail::functions
