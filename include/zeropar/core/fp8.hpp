#pragma once

// The two 8-bit formats of Micikevicius et al. (2022). They are for the operands of products, and
// no tensor has them.

#include <cmath>
#include <cstdint>

#include "zeropar/core/dtype.hpp"

namespace zeropar::detail {

struct Fp8Format {
  std::uint32_t mantissa_bits;
  int lowest_exponent;   // of a normal value
  int highest_exponent;  // The largest finite value is 1.75 times its power of two.

  bool operator==(const Fp8Format&) const = default;

  /// The nearest code, with ties to the even one. `x` must be in range.
  ZEROPAR_HOST_DEVICE std::uint32_t encode(float x) const {
    const auto bits = from_bits<std::uint32_t>(x);
    const auto lowest = static_cast<std::uint32_t>(127 + lowest_exponent);
    const std::uint32_t own = (bits >> 23) & 0xffU, exponent = own > lowest ? own : lowest;
    // The last bit of this large number is worth that of the code, so the sum does the rounding.
    const std::uint32_t large = (exponent + 23 - mantissa_bits) << 23;
    const auto steps = from_bits<std::uint32_t>(fabsf(x) + from_bits<float>(large)) - large;
    return ((((exponent - lowest) << mantissa_bits) + steps) & 0x7fU) | ((bits >> 24) & 0x80U);
  }

  /// Of a finite code.
  float decode(std::uint32_t code) const {
    const std::uint32_t one = 1U << mantissa_bits, exponent = (code & 0x7fU) >> mantissa_bits;
    const auto steps = static_cast<float>((code & (one - 1)) + (exponent > 0 ? one : 0));
    const int raised = exponent > 0 ? static_cast<int>(exponent) - 1 : 0;
    return std::ldexp(code < 0x80U ? steps : -steps,
                      lowest_exponent + raised - static_cast<int>(mantissa_bits));
  }

  /// The least power of two by which magnitudes up to `largest` can be divided into range. It moves
  /// no bit of a mantissa, so a shard is rounded as the whole matrix would be, but for values that
  /// underflow. It is NaN unless `largest` is finite, so that the product is too.
  ZEROPAR_HOST_DEVICE float scale_for(float largest) const {
    const auto bits = from_bits<std::uint32_t>(largest);
    if ((bits & 0x7fffffffU) >= 0x7f800000U) return NAN;
    // The sum carries into the exponent if the mantissa is above 1.75.
    const int exponent = static_cast<int>((bits + 0x1fffffU) >> 23) - highest_exponent;
    constexpr int least = 127 - 100;  // Any code times this scale is still a normal bf16.
    return from_bits<float>(static_cast<std::uint32_t>(exponent > least ? exponent : least) << 23);
  }
};

/// For weights and activations, and for gradients, which need the wider range.
inline constexpr Fp8Format e4m3{3, -6, 8}, e5m2{2, -14, 15};

}  // namespace zeropar::detail
