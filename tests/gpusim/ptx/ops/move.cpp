// Moves, selections, address-space conversions, and the tail that comparisons share.
#include <map>

#include "ptx/ops/lanewise.hpp"

namespace gpusim::ptx {
namespace {

void pack(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const int bytes = instruction.element_bytes;
  for_each_lane(lanes, [&](int lane) {
    Bits packed = 0;
    for (int i = 0; i < instruction.inputs; ++i) {
      packed |= extend(warp.row(instruction.in[i])[lane], bytes, false) << (8 * bytes * i);
    }
    warp.row(instruction.out[0])[lane] = packed;
  });
}

void unpack(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const int bytes = instruction.element_bytes;
  for_each_lane(lanes, [&](int lane) {
    const Bits packed = warp.row(instruction.in[0])[lane];
    for (int i = 0; i < instruction.outputs; ++i) {
      warp.row(instruction.out[i])[lane] = extend(packed >> (8 * bytes * i), bytes, false);
    }
  });
}

Handler select_mov(const Opcode& opcode, Instruction& instruction) {
  const int parts = std::max(instruction.inputs, instruction.outputs);
  if (parts == 1) return lanewise([](Bits a) { return a; });
  instruction.element_bytes = opcode.type().bytes() / parts;
  if (instruction.element_bytes == 0) return nullptr;
  return instruction.inputs > 1 ? pack : unpack;
}

Handler select_cvta(Opcode& opcode) {
  const bool from_generic = opcode.take("to");
  if (opcode.take_one_of({"global", "const", "local", "param"}) >= 0) {
    return lanewise([](Bits a) { return a; });
  }
  if (opcode.take_one_of({"shared", "shared::cta"}) < 0) return nullptr;
  if (from_generic) return lanewise([](Bits a) { return a - shared_window; });
  return lanewise([](Bits a) { return shared_window + static_cast<std::uint32_t>(a); });
}

Handler select_isspacep(Opcode& opcode) {
  constexpr Bits window_bits = ~Bits{0} << window_shift;
  switch (opcode.take_one_of({"global", "shared", "local"})) {
    case 0: return lanewise([](Bits a) { return (a & window_bits) == 0; });
    case 1: return lanewise([](Bits a) { return (a & window_bits) == shared_window; });
    case 2: return lanewise([](Bits a) { return (a & window_bits) == local_window; });
    default: return nullptr;
  }
}

// Above the comparison in `variant`: the truth table of (result, predicate operand).
constexpr int table_shift = 4;

void compare_and_combine(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LaneMask operand = warp.true_lanes(instruction.in[2]);
  instruction.inner(warp, instruction, lanes);
  for_each_lane(lanes, [&](int lane) {
    const auto combine = [&](Bits result) {
      const Bits index = 2 * (result & 1) + ((operand >> lane) & 1);
      return (instruction.variant >> (table_shift + index)) & 1;
    };
    const Bits result = warp.row(instruction.out[0])[lane];
    // For a pair, the second output is the upper halves' result; otherwise it is the complement.
    warp.row(instruction.out[1])[lane] = combine(instruction.elements == 2 ? result >> 1 : ~result);
    warp.row(instruction.out[0])[lane] = combine(result);
  });
}

}  // namespace

Handler finish_comparison(Opcode& opcode, Instruction& instruction, Handler compare) {
  static const std::map<std::string_view, std::uint32_t> comparisons = {
      {"eq", Equal},
      {"ne", Less | Greater},
      {"lt", Less},
      {"le", Less | Equal},
      {"gt", Greater},
      {"ge", Greater | Equal},
      {"lo", Less},
      {"ls", Less | Equal},
      {"hi", Greater},
      {"hs", Greater | Equal},
      {"equ", Unordered | Equal},
      {"neu", Unordered | Less | Greater},
      {"ltu", Unordered | Less},
      {"leu", Unordered | Less | Equal},
      {"gtu", Unordered | Greater},
      {"geu", Unordered | Greater | Equal},
      {"num", Less | Equal | Greater},
      {"nan", Unordered}};
  for (const auto& [name, outcomes] : comparisons) {
    if (opcode.take(name)) instruction.variant = outcomes;
  }
  if (instruction.variant == 0) return nullptr;
  if (instruction.inputs == 2 && instruction.outputs == 1) return compare;
  if (!opcode.is("setp")) return nullptr;
  constexpr std::array<std::uint32_t, 4> tables{0b1100, 0b1000, 0b1110, 0b0110};
  instruction.variant |= tables[opcode.take_one_of({"and", "or", "xor"}) + 1] << table_shift;
  instruction.inner = compare;
  return compare_and_combine;
}

Handler select_move(Opcode& opcode, Instruction& instruction) {
  if (opcode.is("mov")) return select_mov(opcode, instruction);
  if (opcode.is("cvta")) return select_cvta(opcode);
  if (opcode.is("isspacep")) return select_isspacep(opcode);
  if (!opcode.is("selp")) return nullptr;
  instruction.on_undefined = OnUndefined::Select;
  return lanewise([](Bits a, Bits b, Bits choice) { return (choice & 1) != 0 ? a : b; });
}

}  // namespace gpusim::ptx
