// cvt between every pair of integer and floating-point types.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "ptx/ops/formats.hpp"
#include "ptx/ops/lanewise.hpp"

namespace gpusim::ptx {
namespace {

enum Adjustment : std::uint32_t { ToIntegral = 1, Saturate = 2, Relu = 4 };

template <class Format>
constexpr bool is_half = std::is_same_v<Format, F16> || std::is_same_v<Format, BF16>;

Bits source_integer(const Instruction& instruction, Bits bits) {
  return extend(bits, instruction.source_bytes, instruction.source_is_signed);
}

Bits largest_result(const Instruction& instruction) {
  return ~Bits{0} >> (64 - 8 * instruction.element_bytes + (instruction.is_signed ? 1 : 0));
}

double round_to_integral(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::Zero: return std::trunc(value);
    case Rounding::Down: return std::floor(value);
    case Rounding::Up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

/// Out-of-range values clamp. NaN gives 0, or the top bit alone where either side has 64 bits.
Bits to_integer(const Instruction& instruction, double value) {
  if (std::isnan(value)) {
    const bool wide = instruction.element_bytes == 8 || instruction.source_bytes == 8;
    return wide ? Bits{1} << (8 * instruction.element_bytes - 1) : 0;
  }
  value = round_to_integral(value, instruction.rounding);
  const Bits largest = largest_result(instruction);
  if (value >= static_cast<double>(largest)) return largest;
  if (!instruction.is_signed) return value > 0 ? static_cast<Bits>(value) : 0;
  return static_cast<Bits>(
      static_cast<std::int64_t>(std::max(value, -static_cast<double>(largest) - 1)));
}

template <class To, class T>
Bits encode(const Instruction& instruction, T value) {
  if constexpr (is_half<To>) {
    return To::put(static_cast<double>(value), instruction.rounding);
  } else {
    return To::put(static_cast<decltype(To::get(0))>(value));
  }
}

template <class To, class From>
Bits between_floats(const Instruction& instruction, Bits bits) {
  double value = From::get(bits);
  if ((instruction.variant & ToIntegral) != 0)
    value = round_to_integral(value, instruction.rounding);
  if ((instruction.variant & Saturate) != 0) value = saturate(value);
  if ((instruction.variant & Relu) != 0 && value < 0) value = 0;
  return encode<To>(instruction, value);
}

Handler select_between_integers(Opcode& opcode) {
  if (!opcode.take("sat")) {
    return lanewise([](const Instruction& self, Bits a, Bits /*unused*/) {
      return extend(source_integer(self, a), self.element_bytes, self.is_signed);
    });
  }
  return lanewise([](const Instruction& self, Bits a, Bits /*unused*/) {
    const Bits value = source_integer(self, a);
    const Bits largest = largest_result(self);
    if (!self.source_is_signed || (value >> 63) == 0) return std::min(value, largest);
    return self.is_signed ? std::max(value, ~largest) : 0;
  });
}

template <class To>
Handler select_to_float(Opcode& opcode, bool flush) {
  if (opcode.type(1).is_integer()) {
    return lanewise([](const Instruction& self, Bits a, Bits /*unused*/) {
      const Bits value = source_integer(self, a);
      return self.source_is_signed ? encode<To>(self, static_cast<std::int64_t>(value))
                                   : encode<To>(self, value);
    });
  }
  if constexpr (is_half<To>) {
    if (opcode.type(0).is_pair) {
      return lanewise([](const Instruction& self, Bits high, Bits low) {
        return between_floats<To, F32>(self, high) << 16 | between_floats<To, F32>(self, low);
      });
    }
  }
  return with_element_format(opcode.type(1), flush, []<class From>(From) {
    return lanewise([](const Instruction& self, Bits a, Bits /*unused*/) {
      return between_floats<To, From>(self, a);
    });
  });
}

}  // namespace

Handler select_conversion(Opcode& opcode, Instruction& instruction) {
  const Type to = opcode.type(0);
  const Type from = opcode.type(1);
  if (!opcode.is("cvt") || from.is_pair) return nullptr;
  instruction.element_bytes = to.bytes();
  instruction.is_signed = to.is_signed();
  instruction.source_bytes = from.bytes();
  instruction.source_is_signed = from.is_signed();
  if (to.is_integer() && from.is_integer()) return select_between_integers(opcode);

  const int rounding = opcode.take_one_of({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
  instruction.rounding = static_cast<Rounding>(std::max(rounding, 0) % 4);
  if (rounding >= 4) instruction.variant |= ToIntegral;
  if (opcode.take("sat")) instruction.variant |= Saturate;
  if (opcode.take("relu")) instruction.variant |= Relu;
  const bool flush = opcode.take("ftz");
  if (to.is_integer()) {
    return with_element_format(from, flush, []<class From>(From) {
      return lanewise([](const Instruction& self, Bits a, Bits /*unused*/) {
        return to_integer(self, From::get(a));
      });
    });
  }
  const Handler handler = with_element_format(
      to, flush, [&]<class To>(To) { return select_to_float<To>(opcode, flush); });
  return rounding >= 4 ? handler : with_host_rounding(instruction, handler);
}

}  // namespace gpusim::ptx
