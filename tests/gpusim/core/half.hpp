// The two 16-bit floating-point formats, in software.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace gpusim {

enum class Rounding : std::uint8_t { Nearest, Zero, Down, Up };

inline float from_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

inline float from_f16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t shifted = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | shifted | 0x7F800000U);
  const float magnitude = (bits & 0x7C00U) == 0 ? static_cast<float>(bits & 0x3FFU) * 0x1p-24F
                                                : std::bit_cast<float>(shifted + (112U << 23));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(magnitude));
}

/// Rounds once to a 16-bit format with the given number of stored mantissa bits.
template <int MantissaBits>
std::uint16_t narrow(double value, Rounding rounding) {
  constexpr int bias = (1 << (14 - MantissaBits)) - 1;
  constexpr std::uint64_t infinity = std::uint64_t{2 * bias + 1} << MantissaBits;
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  const std::uint64_t sign = (bits >> 63) << 15;
  if (value == 0) return static_cast<std::uint16_t>(sign);
  if (std::isinf(value)) return static_cast<std::uint16_t>(sign | infinity);

  const int exponent = static_cast<int>((bits >> 52) & 0x7FF) - 1023 + bias;
  const std::uint64_t significand = (bits & ((1ULL << 52) - 1)) | (1ULL << 52);
  const int dropped_bits = std::min(52 - MantissaBits + std::max(1 - exponent, 0), 60);
  const std::uint64_t dropped = significand & ((1ULL << dropped_bits) - 1);
  const std::uint64_t half = 1ULL << (dropped_bits - 1);
  // The implicit bit adds the missing 1 to the exponent field, and a rounding carry does likewise.
  std::uint64_t result = (significand >> dropped_bits) +
                         (static_cast<std::uint64_t>(std::max(exponent - 1, 0)) << MantissaBits);
  const bool nearest = rounding == Rounding::Nearest;
  const bool outward = rounding == (sign != 0 ? Rounding::Down : Rounding::Up);
  if (nearest ? dropped + (result & 1) > half : outward && dropped != 0) ++result;
  result = std::min(result, nearest || outward ? infinity : infinity - 1);
  return static_cast<std::uint16_t>(sign | result);
}

inline std::uint16_t to_bf16(double value, Rounding rounding = Rounding::Nearest) {
  return narrow<7>(value, rounding);
}

inline std::uint16_t to_f16(double value, Rounding rounding = Rounding::Nearest) {
  return narrow<10>(value, rounding);
}

}  // namespace gpusim
