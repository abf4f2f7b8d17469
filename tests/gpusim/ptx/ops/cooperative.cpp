// Shuffles, votes, warp reductions and barriers. A handler runs once all members have arrived.
#include <algorithm>

#include "core/violation.hpp"
#include "ptx/ops/lanewise.hpp"

namespace gpusim::ptx {
namespace {

using LaneValues = std::array<Bits, warp_size>;

/// A copy, because the output may be the same register.
LaneValues snapshot(const Warp& warp, Row row) {
  LaneValues values;
  std::copy_n(warp.row(row), warp_size, values.begin());
  return values;
}

LaneMask partners(const Warp& warp, const Instruction& instruction, int lane, LaneMask lanes) {
  return lanes & static_cast<LaneMask>(warp.row(instruction.member_mask)[lane]);
}

enum class Shuffle { Up, Down, Butterfly, Index };

template <Shuffle Mode>
void shuffle(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LaneValues values = snapshot(warp, instruction.in[0]);
  const LaneMask undefined = warp.undefined.empty() ? 0 : warp.undefined[instruction.in[0]];
  if (!warp.undefined.empty()) warp.undefined[instruction.out[0]] &= ~lanes;
  for_each_lane(lanes, [&](int lane) {
    const int operand = static_cast<int>(warp.row(instruction.in[1])[lane] & 31);
    const Bits control = warp.row(instruction.in[2])[lane];
    const int segment = static_cast<int>((control >> 8) & 31);
    const int limit = (lane & segment) | (static_cast<int>(control & 31) & ~segment);
    int source = (lane & segment) | (operand & ~segment);
    if constexpr (Mode == Shuffle::Up) source = lane - operand;
    if constexpr (Mode == Shuffle::Down) source = lane + operand;
    if constexpr (Mode == Shuffle::Butterfly) source = lane ^ operand;
    const bool in_range = Mode == Shuffle::Up ? source >= limit : source <= limit;
    if (!in_range) source = lane;
    warp.row(instruction.out[0])[lane] = values[source];
    warp.row(instruction.out[1])[lane] = in_range ? 1 : 0;
    // A lane that takes no part supplies an undefined value, which is harmless until it is used.
    const LaneMask defined = partners(warp, instruction, lane, lanes) & ~undefined;
    if (((defined >> source) & 1) == 0) warp.mark_undefined(instruction.out[0], lane);
  });
}

enum class Vote { All, Any, Uniform, Ballot };

void vote(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LaneMask votes = warp.true_lanes(instruction.in[0]);
  for_each_lane(lanes, [&](int lane) {
    const LaneMask voters = partners(warp, instruction, lane, lanes);
    const LaneMask ballot = votes & voters;
    Bits& out = warp.row(instruction.out[0])[lane];
    switch (static_cast<Vote>(instruction.variant)) {
      case Vote::All: out = Bits{ballot == voters}; break;
      case Vote::Any: out = Bits{ballot != 0}; break;
      case Vote::Uniform: out = Bits{ballot == 0 || ballot == voters}; break;
      case Vote::Ballot: out = ballot; break;
    }
  });
}

void match_any(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LaneValues values = snapshot(warp, instruction.in[0]);
  for_each_lane(lanes, [&](int lane) {
    LaneMask equal = 0;
    for_each_lane(partners(warp, instruction, lane, lanes), [&](int other) {
      const Bits difference =
          extend(values[lane] ^ values[other], instruction.element_bytes, false);
      equal |= LaneMask{difference == 0} << other;
    });
    warp.row(instruction.out[0])[lane] = equal;
  });
}

enum class Reduction { Add, Min, Max, And, Or, Xor };

std::int64_t combine(Reduction reduction, std::int64_t a, std::int64_t b) {
  switch (reduction) {
    case Reduction::Add: return a + b;
    case Reduction::Min: return std::min(a, b);
    case Reduction::Max: return std::max(a, b);
    case Reduction::And: return a & b;
    case Reduction::Or: return a | b;
    default: return a ^ b;
  }
}

void reduce(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LaneValues values = snapshot(warp, instruction.in[0]);
  const auto value = [&](int lane) {
    return static_cast<std::int64_t>(extend(values[lane], 4, instruction.is_signed));
  };
  for_each_lane(lanes, [&](int lane) {
    std::int64_t total = value(lane);
    for_each_lane(partners(warp, instruction, lane, lanes) & ~(1U << lane), [&](int other) {
      total = combine(static_cast<Reduction>(instruction.variant), total, value(other));
    });
    warp.row(instruction.out[0])[lane] = static_cast<Bits>(total);
  });
}

void synchronize_warp(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  // Groups with different masks may arrive together, and are not ordered against each other.
  for (LaneMask rest = lanes; rest != 0;) {
    const auto group =
        static_cast<LaneMask>(warp.row(instruction.member_mask)[std::countr_zero(rest)]);
    warp.block->shared.warp_barrier(warp.index, group);
    rest &= ~group;
  }
}

void active_mask(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.row(instruction.out[0])[lane] = lanes; });
}

void reduce_block(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Block& block = *warp.block;
  const std::array<Bits, 3> results{Bits(block.votes), block.votes == block.voters,
                                    block.votes > 0};
  for_each_lane(
      lanes, [&](int lane) { warp.row(instruction.out[0])[lane] = results[instruction.variant]; });
}

Handler select_block_barrier(Opcode& opcode, Instruction& instruction) {
  opcode.ignore({"cta", "aligned"});
  instruction.flow = Flow::BlockBarrier;
  // A further operand would be a thread count: barriers over part of a block are not implemented.
  if (opcode.take("sync")) return instruction.inputs == 1 ? do_nothing : nullptr;
  const int reduction = opcode.take_one_of({"popc", "and", "or"});
  instruction.variant = reduction;
  return opcode.take("red") && reduction >= 0 && instruction.inputs == 2 ? reduce_block : nullptr;
}

}  // namespace

Handler select_cooperative(Opcode& opcode, Instruction& instruction) {
  if (opcode.is("activemask")) return active_mask;
  if (opcode.is("nanosleep")) return do_nothing;
  if (opcode.is("trap")) return select_system_call("trap", instruction);
  const bool is_barrier = opcode.is("bar") || opcode.is("barrier");
  if (is_barrier && !opcode.take("warp")) return select_block_barrier(opcode, instruction);
  if (!opcode.take("sync") || instruction.inputs == 0) return nullptr;

  instruction.member_mask = instruction.in[instruction.inputs - 1];
  instruction.flow = is_barrier ? Flow::WarpBarrier : Flow::WarpCollective;
  instruction.on_undefined = OnUndefined::Reject;
  instruction.element_bytes = opcode.type().bytes();
  instruction.is_signed = opcode.type().is_signed();
  const auto choose = [&](std::initializer_list<std::string_view> variants, Handler handler) {
    const int variant = opcode.take_one_of(variants);
    instruction.variant = variant;
    return variant < 0 ? nullptr : handler;
  };
  if (is_barrier) return synchronize_warp;
  if (opcode.is("vote")) return choose({"all", "any", "uni", "ballot"}, vote);
  if (opcode.is("match")) return choose({"any"}, match_any);
  if (opcode.is("redux")) return choose({"add", "min", "max", "and", "or", "xor"}, reduce);
  if (!opcode.is("shfl")) return nullptr;
  instruction.on_undefined = OnUndefined::Shuffle;
  constexpr std::array<Handler, 5> shuffles{nullptr, shuffle<Shuffle::Up>, shuffle<Shuffle::Down>,
                                            shuffle<Shuffle::Butterfly>, shuffle<Shuffle::Index>};
  return shuffles[opcode.take_one_of({"up", "down", "bfly", "idx"}) + 1];
}

}  // namespace gpusim::ptx
