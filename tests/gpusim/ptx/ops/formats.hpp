// How each floating-point type sits in a register.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "core/half.hpp"
#include "ptx/opcode.hpp"

namespace gpusim::ptx {

struct F32 {
  static constexpr bool is_pair = false;
  static float get(Bits bits) { return std::bit_cast<float>(static_cast<std::uint32_t>(bits)); }
  static Bits put(float value) { return std::bit_cast<std::uint32_t>(value); }
};

/// f32 under .ftz, which flushes subnormal inputs and results.
struct FlushedF32 {
  static constexpr bool is_pair = false;
  static Bits flush(Bits bits) { return (bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits; }
  static float get(Bits bits) { return F32::get(flush(bits)); }
  static Bits put(float value) { return flush(F32::put(value)); }
};

struct F64 {
  static constexpr bool is_pair = false;
  static double get(Bits bits) { return std::bit_cast<double>(bits); }
  static Bits put(double value) { return std::bit_cast<Bits>(value); }
};

// The 16-bit formats compute in double, which leaves one rounding that matters.
struct F16 {
  static constexpr bool is_pair = false;
  static double get(Bits bits) { return from_f16(static_cast<std::uint16_t>(bits)); }
  static Bits put(double value, Rounding mode = Rounding::Nearest) { return to_f16(value, mode); }
};

struct BF16 {
  static constexpr bool is_pair = false;
  static double get(Bits bits) { return from_bf16(static_cast<std::uint16_t>(bits)); }
  static Bits put(double value, Rounding mode = Rounding::Nearest) { return to_bf16(value, mode); }
};

template <class Half>
struct Pair : Half {
  static constexpr bool is_pair = true;
};

/// Applies `function` to the values in the registers, to each half if they hold pairs.
template <class Format, class F, class... Operands>
Bits apply(F function, Operands... operands) {
  const Bits low = Format::put(function(Format::get(operands)...));
  if constexpr (Format::is_pair) {
    return low | Format::put(function(Format::get(operands >> 16)...)) << 16;
  } else {
    return low;
  }
}

/// Calls `visit` with a value of the format of one element of `type`.
template <class Visit>
Handler with_element_format(Type type, bool flush, Visit visit) {
  if (type.kind == Type::Kind::BrainFloat) return visit(BF16{});
  if (type.kind != Type::Kind::Float) return nullptr;
  if (type.bits == 16) return visit(F16{});
  if (type.bits == 64) return visit(F64{});
  return flush ? visit(FlushedF32{}) : visit(F32{});
}

template <class Visit>
Handler with_format(Type type, bool flush, Visit visit) {
  if (!type.is_pair) return with_element_format(type, flush, visit);
  return type.kind == Type::Kind::BrainFloat ? visit(Pair<BF16>{}) : visit(Pair<F16>{});
}

/// Clamps to [0, 1], with 0 for NaN, as .sat does.
template <class T>
T saturate(T value) {
  return value > 0 ? (value < 1 ? value : T{1}) : T{0};
}

}  // namespace gpusim::ptx
