// Integer, bit and predicate arithmetic. Results may leave anything above their type's width.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "ptx/ops/lanewise.hpp"

namespace gpusim::ptx {
namespace {

using U32 = std::uint32_t;

template <class T>
constexpr U32 width = 8 * sizeof(T);

/// The value of type T in a register, extended to 64 bits.
template <class T>
Bits widen(Bits bits) {
  return static_cast<Bits>(static_cast<T>(bits));
}

template <class T>
Bits high_product(Bits a, Bits b) {
  if constexpr (sizeof(T) < 8) {
    return widen<T>(a) * widen<T>(b) >> width<T>;
  } else {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
    return static_cast<Bits>(Wide{static_cast<T>(a)} * static_cast<T>(b) >> 64);
  }
}

Bits low_bits(Bits count) { return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1; }

// Division by zero has an unspecified result on the device and does not trap.
template <class T>
Bits divide(Bits a, Bits b) {
  if (static_cast<T>(b) == 0) return ~Bits{0};
  if (std::is_signed_v<T> && widen<T>(b) == ~Bits{0}) return 0 - a;
  return static_cast<Bits>(static_cast<T>(a) / static_cast<T>(b));
}

template <class T>
Bits shift_right(Bits a, U32 count) {
  if constexpr (std::is_signed_v<T>) {
    return static_cast<Bits>(static_cast<T>(a) >> std::min(count, width<T> - 1));
  } else {
    return count >= 64 ? 0 : widen<T>(a) >> count;
  }
}

template <class T>
Bits extract_field(Bits a, Bits position, Bits length) {
  length &= 0xFF;
  const Bits field = shift_right<T>(a, position & 0xFF) & low_bits(length);
  const bool negative =
      std::is_signed_v<T> && length > 0 && length < 64 && (field >> (length - 1)) != 0;
  return negative ? field | ~low_bits(length) : field;
}

Bits insert_field(Bits field, Bits into, Bits position, Bits length) {
  position &= 0xFF;
  if (position >= 64) return into;
  const Bits mask = low_bits(length & 0xFF) << position;
  return (into & ~mask) | ((field << position) & mask);
}

template <class T>
U32 highest_significant_bit(Bits a) {
  const Bits value = widen<T>(a);
  const bool negative = std::is_signed_v<T> && (value >> 63) != 0;
  return static_cast<U32>(std::bit_width(negative ? ~value : value)) - 1;
}

Bits concatenate(Bits low, Bits high) { return high << 32 | static_cast<U32>(low); }

Bits permute_bytes(Bits a, Bits b, Bits selectors) {
  Bits result = 0;
  for (int i = 0; i < 4; ++i) {
    const Bits selector = selectors >> (4 * i);
    Bits byte = (concatenate(a, b) >> (8 * (selector & 7))) & 0xFF;
    if ((selector & 8) != 0) byte = (byte >> 7) * 0xFF;
    result |= byte << (8 * i);
  }
  return result;
}

Bits look_up_bits(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int i = 0; i < 8; ++i) {
    if (((table >> i) & 1) == 0) continue;
    result |= ((i & 4) != 0 ? a : ~a) & ((i & 2) != 0 ? b : ~b) & ((i & 1) != 0 ? c : ~c);
  }
  return result;
}

enum CarryFlag : U32 {
  Subtracts = 1,
  MultipliesLow = 2,
  MultipliesHigh = 4,
  CarryIn = 8,
  CarryOut = 16
};

template <class T>
void add_with_carry(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  using Unsigned = std::make_unsigned_t<T>;
  const U32 flags = instruction.variant;
  for_each_lane(lanes, [&](int lane) {
    Bits a = warp.row(instruction.in[0])[lane];
    Bits b = warp.row(instruction.in[1])[lane];
    if ((flags & (MultipliesLow | MultipliesHigh)) != 0) {
      a = (flags & MultipliesLow) != 0 ? a * b : high_product<T>(a, b);
      b = warp.row(instruction.in[2])[lane];
    }
    Bits& carry = warp.row(CarryRow)[lane];
    const __uint128_t left = widen<Unsigned>(a);
    const __uint128_t right =
        __uint128_t{widen<Unsigned>(b)} + ((flags & CarryIn) != 0 ? carry : 0);
    const __uint128_t result = (flags & Subtracts) != 0 ? left - right : left + right;
    if ((flags & CarryOut) != 0) carry = static_cast<Bits>(result >> width<T>) & 1;
    warp.row(instruction.out[0])[lane] = static_cast<Bits>(result);
  });
}

template <class T>
Handler select_with_carry(Opcode& opcode, Instruction& instruction) {
  U32& flags = instruction.variant;
  if (opcode.is("addc") || opcode.is("subc") || opcode.is("madc")) flags |= CarryIn;
  if (opcode.take("cc")) flags |= CarryOut;
  if (flags == 0) return nullptr;
  if (opcode.is("sub") || opcode.is("subc")) flags |= Subtracts;
  if (opcode.take("lo")) flags |= MultipliesLow;
  if (opcode.take("hi")) flags |= MultipliesHigh;
  return add_with_carry<T>;
}

/// The operations whose low bits do not depend on width or sign.
Handler select_untyped(Opcode& opcode) {
  if (opcode.is("add")) return lanewise([](Bits a, Bits b) { return a + b; });
  if (opcode.is("sub")) return lanewise([](Bits a, Bits b) { return a - b; });
  if (opcode.is("neg")) return lanewise([](Bits a) { return 0 - a; });
  if (opcode.is("and")) return lanewise([](Bits a, Bits b) { return a & b; });
  if (opcode.is("or")) return lanewise([](Bits a, Bits b) { return a | b; });
  if (opcode.is("xor")) return lanewise([](Bits a, Bits b) { return a ^ b; });
  if (opcode.is("not")) return lanewise([](Bits a) { return ~a; });
  if (opcode.is("mul") && opcode.take("lo")) return lanewise([](Bits a, Bits b) { return a * b; });
  if (opcode.is("mad") && opcode.take("lo")) {
    return lanewise([](Bits a, Bits b, Bits c) { return a * b + c; });
  }
  if (opcode.is("shl")) {
    return lanewise([](Bits a, Bits b) { return U32(b) >= 64 ? 0 : a << U32(b); });
  }
  if (opcode.is("bfi")) {
    return lanewise([](Bits a, Bits b, Bits c, Bits d) { return insert_field(a, b, c, d); });
  }
  if (opcode.is("prmt"))
    return lanewise([](Bits a, Bits b, Bits c) { return permute_bytes(a, b, c); });
  if (opcode.is("lop3")) {
    return lanewise([](Bits a, Bits b, Bits c, Bits d) { return look_up_bits(a, b, c, d); });
  }
  return nullptr;
}

/// The 32-bit operations whose bit counts either clamp at 32 or wrap.
template <bool Clamp>
Handler select_counted(Opcode& opcode) {
  static constexpr auto count = [](Bits n) { return Clamp ? std::min(U32(n), 32U) : U32(n) & 31; };
  if (opcode.is("shf") && opcode.take("l")) {
    return lanewise([](Bits a, Bits b, Bits n) { return concatenate(a, b) << count(n) >> 32; });
  }
  if (opcode.is("shf") && opcode.take("r")) {
    return lanewise([](Bits a, Bits b, Bits n) { return concatenate(a, b) >> count(n); });
  }
  if (opcode.is("bmsk"))
    return lanewise([](Bits at, Bits n) { return low_bits(count(n)) << count(at); });
  if (!opcode.is("szext")) return nullptr;
  if (opcode.type().is_signed()) {
    return lanewise([](Bits a, Bits n) { return extract_field<std::int32_t>(a, 0, count(n)); });
  }
  return lanewise([](Bits a, Bits n) { return a & low_bits(count(n)); });
}

template <class T>
Handler select_bit_scan(Opcode& opcode) {
  using Unsigned = std::make_unsigned_t<T>;
  if (opcode.is("popc")) return lanewise([](Bits a) { return std::popcount(Unsigned(a)); });
  if (opcode.is("clz")) return lanewise([](Bits a) { return std::countl_zero(Unsigned(a)); });
  if (opcode.is("brev")) {
    return lanewise([](Bits a) {
      Bits reversed = 0;
      for (U32 i = 0; i < width<T>; ++i) reversed = reversed << 1 | ((a >> i) & 1);
      return reversed;
    });
  }
  if (!opcode.is("bfind")) return nullptr;
  if (!opcode.take("shiftamt"))
    return lanewise([](Bits a) { return highest_significant_bit<T>(a); });
  return lanewise([](Bits a) {
    const U32 position = highest_significant_bit<T>(a);
    return position == ~0U ? position : width<T> - 1 - position;
  });
}

template <class T>
Handler select_typed(Opcode& opcode, Instruction& instruction) {
  if (const Handler handler = select_with_carry<T>(opcode, instruction)) return handler;
  if (const Handler handler = select_untyped(opcode)) return handler;
  if (opcode.is("setp")) {
    return finish_comparison(opcode, instruction,
                             lanewise([](const Instruction& self, Bits a, Bits b) {
                               return satisfies(self.variant, T(a), T(b));
                             }));
  }
  // mul has no third operand, which therefore reads as zero.
  if ((opcode.is("mul") || opcode.is("mad")) && opcode.take("wide")) {
    return lanewise([](Bits a, Bits b, Bits c) { return widen<T>(a) * widen<T>(b) + c; });
  }
  if ((opcode.is("mul") || opcode.is("mad")) && opcode.take("hi")) {
    return lanewise([](Bits a, Bits b, Bits c) { return high_product<T>(a, b) + c; });
  }
  if (opcode.is("div")) return lanewise([](Bits a, Bits b) { return divide<T>(a, b); });
  if (opcode.is("rem")) return lanewise([](Bits a, Bits b) { return a - divide<T>(a, b) * b; });
  if (opcode.is("min")) return lanewise([](Bits a, Bits b) { return T(a) < T(b) ? a : b; });
  if (opcode.is("max")) return lanewise([](Bits a, Bits b) { return T(a) > T(b) ? a : b; });
  if (opcode.is("abs")) return lanewise([](Bits a) { return T(a) > 0 ? a : 0 - a; });
  if (opcode.is("shr")) return lanewise([](Bits a, Bits b) { return shift_right<T>(a, U32(b)); });
  if (opcode.is("bfe")) {
    return lanewise([](Bits a, Bits b, Bits c) { return extract_field<T>(a, b, c); });
  }
  if (opcode.take("clamp")) return select_counted<true>(opcode);
  if (opcode.take("wrap")) return select_counted<false>(opcode);
  return select_bit_scan<T>(opcode);
}

template <class Signed>
Handler select_sized(Opcode& opcode, Instruction& instruction) {
  return opcode.type().is_signed()
             ? select_typed<Signed>(opcode, instruction)
             : select_typed<std::make_unsigned_t<Signed>>(opcode, instruction);
}

}  // namespace

Handler select_integer(Opcode& opcode, Instruction& instruction) {
  if (opcode.type().kind == Type::Kind::Predicate) return select_untyped(opcode);
  if (!opcode.type().is_integer()) return nullptr;
  switch (opcode.type().bits) {
    case 16: return select_sized<std::int16_t>(opcode, instruction);
    case 32: return select_sized<std::int32_t>(opcode, instruction);
    case 64: return select_sized<std::int64_t>(opcode, instruction);
    default: return nullptr;
  }
}

}  // namespace gpusim::ptx
