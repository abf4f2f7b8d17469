// Makes a handler from a captureless function of one lane's operands.
#pragma once

#include <cfenv>
#include <type_traits>

#include "ptx/opcode.hpp"
#include "ptx/warp.hpp"

namespace gpusim::ptx {

/// `F` takes one to four `Bits`, or the instruction and two `Bits`.
template <class F>
void run_lanewise(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Bits* a = warp.row(instruction.in[0]);
  const Bits* b = warp.row(instruction.in[1]);
  const Bits* c = warp.row(instruction.in[2]);
  const Bits* d = warp.row(instruction.in[3]);
  Bits* out = warp.row(instruction.out[0]);
  const auto compute = [&](int lane) {
    if constexpr (std::is_invocable_v<F, Bits>) {
      return static_cast<Bits>(F{}(a[lane]));
    } else if constexpr (std::is_invocable_v<F, Bits, Bits>) {
      return static_cast<Bits>(F{}(a[lane], b[lane]));
    } else if constexpr (std::is_invocable_v<F, Bits, Bits, Bits>) {
      return static_cast<Bits>(F{}(a[lane], b[lane], c[lane]));
    } else if constexpr (std::is_invocable_v<F, Bits, Bits, Bits, Bits>) {
      return static_cast<Bits>(F{}(a[lane], b[lane], c[lane], d[lane]));
    } else {
      return static_cast<Bits>(F{}(instruction, a[lane], b[lane]));
    }
  };
  if (lanes == all_lanes) {
    // Rows are equal or disjoint, so lanes never depend on each other.
#pragma omp simd
    for (int lane = 0; lane < warp_size; ++lane) out[lane] = compute(lane);
  } else {
    for_each_lane(lanes, [&](int lane) { out[lane] = compute(lane); });
  }
}

template <class F>
constexpr Handler lanewise(F /*function*/) {
  return run_lanewise<F>;
}

inline void do_nothing(Warp& /*warp*/, const Instruction& /*instruction*/, LaneMask /*lanes*/) {}

/// Sign- or zero-extends the low `bytes` of a value.
inline Bits extend(Bits value, int bytes, bool is_signed) {
  const int spare = 64 - 8 * bytes;
  const Bits sign = is_signed ? Bits{1} << (63 - spare) : 0;
  return ((value & (~Bits{0} >> spare)) ^ sign) - sign;
}

/// setp and set test one of these outcomes; a comparison is the set of those that satisfy it.
enum Outcome : std::uint32_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <class T>
bool satisfies(std::uint32_t comparison, T a, T b) {
  const std::uint32_t ordered =
      (a < b ? Less : 0U) | (a == b ? Equal : 0U) | (a > b ? Greater : 0U);
  return (comparison & (ordered == 0 ? Unordered : ordered)) != 0;
}

/// Takes the comparison into `instruction.variant`, and wraps `compare` if the opcode also combines
/// the result with a predicate or returns its complement.
Handler finish_comparison(Opcode& opcode, Instruction& instruction, Handler compare);

/// Wraps `handler` to run in the host's rounding mode that matches `instruction.rounding`.
inline Handler with_host_rounding(Instruction& instruction, Handler handler) {
  if (handler == nullptr || instruction.rounding == Rounding::Nearest) return handler;
  instruction.inner = handler;
  return [](Warp& warp, const Instruction& self, LaneMask lanes) {
    constexpr std::array modes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    std::fesetround(modes[static_cast<int>(self.rounding)]);
    self.inner(warp, self, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

}  // namespace gpusim::ptx
