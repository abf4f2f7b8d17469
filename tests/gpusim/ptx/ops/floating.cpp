// Floating-point arithmetic. The .approx forms are computed to the host's full precision.
#include <cmath>
#include <limits>

#include "ptx/ops/formats.hpp"
#include "ptx/ops/lanewise.hpp"

namespace gpusim::ptx {
namespace {

template <class Format, class F>
Handler unary(F /*function*/) {
  return lanewise([](Bits a) { return apply<Format>(F{}, a); });
}

template <class Format, class F>
Handler binary(F /*function*/) {
  return lanewise([](Bits a, Bits b) { return apply<Format>(F{}, a, b); });
}

template <class Format, class F>
Handler ternary(F /*function*/) {
  return lanewise([](Bits a, Bits b, Bits c) { return apply<Format>(F{}, a, b, c); });
}

/// Returns the operand that is a number, and orders -0 below +0.
template <bool Maximum, bool KeepNaN, class T>
T extremum(T a, T b) {
  if (std::isnan(a)) return KeepNaN ? a : b;
  if (std::isnan(b)) return KeepNaN ? b : a;
  return (a == b ? std::signbit(a) : a < b) == Maximum ? b : a;
}

template <class Format, bool KeepNaN>
Handler select_extremum(const Opcode& opcode) {
  using T = decltype(Format::get(0));
  if (opcode.is("max"))
    return binary<Format>([](T a, T b) { return extremum<true, KeepNaN>(a, b); });
  return binary<Format>([](T a, T b) { return extremum<false, KeepNaN>(a, b); });
}

template <class Format>
Handler select_function(Opcode& opcode) {
  using T = decltype(Format::get(0));
  if (opcode.is("div") && opcode.take("approx")) {
    // The documented quirk of the fast division: a divisor above 2^126 gives zero.
    return binary<Format>([](T a, T b) { return std::abs(b) > T(0x1p126) ? a * (0 / b) : a / b; });
  }
  opcode.ignore({"approx", "full"});
  if (opcode.is("div")) return binary<Format>([](T a, T b) { return a / b; });
  if (opcode.is("rcp")) return unary<Format>([](T a) { return 1 / a; });
  if (opcode.is("sqrt")) return unary<Format>([](T a) { return std::sqrt(a); });
  if (opcode.is("rsqrt")) return unary<Format>([](T a) { return 1 / std::sqrt(a); });
  if (opcode.is("ex2")) return unary<Format>([](T a) { return std::exp2(a); });
  if (opcode.is("lg2")) return unary<Format>([](T a) { return std::log2(a); });
  if (opcode.is("sin")) return unary<Format>([](T a) { return std::sin(a); });
  if (opcode.is("cos")) return unary<Format>([](T a) { return std::cos(a); });
  if (opcode.is("tanh")) return unary<Format>([](T a) { return std::tanh(a); });
  return nullptr;
}

template <class Format>
Handler select_arithmetic(Opcode& opcode) {
  using T = decltype(Format::get(0));
  if (opcode.take("sat")) {
    if (opcode.is("add")) return binary<Format>([](T a, T b) { return saturate(a + b); });
    if (opcode.is("sub")) return binary<Format>([](T a, T b) { return saturate(a - b); });
    if (opcode.is("mul")) return binary<Format>([](T a, T b) { return saturate(a * b); });
    if (!opcode.is("fma")) return nullptr;
    return ternary<Format>([](T a, T b, T c) { return saturate(std::fma(a, b, c)); });
  }
  if (opcode.is("add")) return binary<Format>([](T a, T b) { return a + b; });
  if (opcode.is("sub")) return binary<Format>([](T a, T b) { return a - b; });
  if (opcode.is("mul")) return binary<Format>([](T a, T b) { return a * b; });
  if (opcode.is("fma") || opcode.is("mad")) {
    return ternary<Format>([](T a, T b, T c) { return std::fma(a, b, c); });
  }
  if (opcode.is("neg")) return unary<Format>([](T a) { return -a; });
  if (opcode.is("abs")) return unary<Format>([](T a) { return std::abs(a); });
  if (opcode.is("copysign")) return binary<Format>([](T a, T b) { return std::copysign(b, a); });
  if (opcode.is("min") || opcode.is("max")) {
    return opcode.take("NaN") ? select_extremum<Format, true>(opcode)
                              : select_extremum<Format, false>(opcode);
  }
  return select_function<Format>(opcode);
}

template <class Format>
Handler select_testp(Opcode& opcode) {
  switch (opcode.take_one_of({"finite", "infinite", "number", "notanumber"})) {
    case 0: return lanewise([](Bits a) { return std::isfinite(Format::get(a)); });
    case 1: return lanewise([](Bits a) { return std::isinf(Format::get(a)); });
    case 2: return lanewise([](Bits a) { return !std::isnan(Format::get(a)); });
    case 3: return lanewise([](Bits a) { return std::isnan(Format::get(a)); });
    default: return nullptr;
  }
}

/// Bit 0 is the result for the value or its lower half, bit 1 for its upper half.
template <class Format>
Bits compare(const Instruction& instruction, Bits a, Bits b) {
  const Bits low = satisfies(instruction.variant, Format::get(a), Format::get(b));
  if constexpr (!Format::is_pair) return low;
  const Bits high = satisfies(instruction.variant, Format::get(a >> 16), Format::get(b >> 16));
  return low | high << 1;
}

template <class Format>
Handler select_comparison(Opcode& opcode, Instruction& instruction) {
  instruction.elements = Format::is_pair ? 2 : 1;
  Handler handler = nullptr;
  if (opcode.is("setp")) {
    handler = lanewise(
        [](const Instruction& self, Bits a, Bits b) { return compare<Format>(self, a, b); });
  } else if (opcode.type(0).is_integer() || opcode.type(0) == opcode.type(1)) {
    // set writes all ones for true, or 1.0 if its result is floating-point.
    instruction.is_signed = opcode.type(0).is_integer();
    handler = lanewise([](const Instruction& self, Bits a, Bits b) {
      const Bits truth = !self.is_signed ? Format::put(1) : Format::is_pair ? 0xFFFF : ~Bits{0};
      const Bits results = compare<Format>(self, a, b);
      return (results & 1) * truth | (results >> 1) * truth << 16;
    });
  }
  return handler == nullptr ? nullptr : finish_comparison(opcode, instruction, handler);
}

}  // namespace

Handler select_floating(Opcode& opcode, Instruction& instruction) {
  const Type type = opcode.type(opcode.is("set") ? 1 : 0);
  const int rounding = opcode.take_one_of({"rn", "rz", "rm", "rp"});
  instruction.rounding = static_cast<Rounding>(std::max(rounding, 0));
  return with_format(type, opcode.take("ftz"), [&]<class Format>(Format) {
    if (opcode.is("setp") || opcode.is("set"))
      return select_comparison<Format>(opcode, instruction);
    if (opcode.is("testp")) return select_testp<Format>(opcode);
    return with_host_rounding(instruction, select_arithmetic<Format>(opcode));
  });
}

}  // namespace gpusim::ptx
