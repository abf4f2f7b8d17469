// A kernel decoded for execution: calls inlined, names resolved, each opcode a function pointer.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/half.hpp"
#include "ptx/syntax.hpp"

namespace gpusim::ptx {

constexpr int warp_size = 32;
using LaneMask = std::uint32_t;
constexpr LaneMask all_lanes = ~LaneMask{0};

template <class F>
void for_each_lane(LaneMask lanes, F&& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

/// Registers, literals and special registers are all rows of 32 of these. Readers ignore the bits
/// above their type's width.
using Bits = std::uint64_t;
using Row = std::uint32_t;

/// The rows that every program starts with.
enum FixedRow : Row {
  ZeroRow,
  SinkRow,
  CarryRow,
  ThreadIndexRow,
  BlockSizeRow = ThreadIndexRow + 3,
  BlockIndexRow = BlockSizeRow + 3,
  GridSizeRow = BlockIndexRow + 3,
  LaneRow = GridSizeRow + 3,
  WarpRow,
  LanesBelowRow,
  LanesUpToRow,
  LanesAboveRow,
  LanesFromRow,
  OwnLaneRow,
  DynamicSharedBytesRow,
  FixedRowCount
};

// Where the state spaces appear among generic addresses: above any host pointer. Local and
// parameter addresses are always generic; shared ones are offsets until cvta adds the window.
constexpr int window_shift = 56;
constexpr Bits shared_window = Bits{0x71} << window_shift;
constexpr Bits local_window = Bits{0x72} << window_shift;
constexpr Bits parameter_window = Bits{0x73} << window_shift;

enum class Space : std::uint8_t { Generic, Global, Shared };

enum class Flow : std::uint8_t {
  Next,
  Branch,
  IndexedBranch,
  Exit,
  Trap,
  WarpCollective,  // runs once the lanes of its member mask have all arrived
  WarpBarrier,     // the same, but they may arrive at different instructions
  BlockBarrier
};

/// What an instruction does with a value that came from uninitialised shared memory.
enum class OnUndefined : std::uint8_t { Propagate, Select, Shuffle, Reject };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, LaneMask);

struct Instruction {
  static constexpr std::uint32_t nowhere = ~0U;

  Handler run = nullptr;
  Flow flow = Flow::Next;
  bool is_join = false;  // some branch reconverges here
  bool guard_negated = false;
  OnUndefined on_undefined = OnUndefined::Propagate;
  Row guard = ZeroRow;  // ZeroRow: unguarded
  std::array<Row, 4> out{SinkRow, SinkRow, SinkRow, SinkRow};
  std::array<Row, 10> in{};
  std::uint8_t outputs = 0, inputs = 0;

  // Set by the opcodes that need them.
  Space space = Space::Generic;
  Rounding rounding = Rounding::Nearest;
  std::uint8_t element_bytes = 0, elements = 1;
  std::uint8_t source_bytes = 0;
  bool is_signed = false, source_is_signed = false;
  std::uint32_t variant = 0;
  Row member_mask = ZeroRow;  // ZeroRow: the whole warp
  Handler inner = nullptr;    // for a handler that wraps another
  std::array<std::int64_t, 2> offset{};

  std::uint32_t target = nowhere;  // of a branch; a table's index for an indexed one
  std::uint32_t join = nowhere;    // where the lanes that part here meet again
  const Statement* source = nullptr;
};

struct Extent {
  std::uint32_t offset;
  std::uint32_t bytes;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<std::vector<std::uint32_t>> branch_tables;
  std::vector<std::pair<Row, Bits>> literals;
  Row rows = FixedRowCount;

  std::vector<Extent> parameters;
  std::uint32_t parameter_bytes = 0;
  std::uint32_t local_bytes = 0;
  std::uint64_t max_threads = 0;

  std::vector<Extent> shared_variables;  // with gaps between them, to catch overruns
  std::uint32_t static_shared_bytes = 0;
  std::uint32_t dynamic_shared_offset = 0;
  std::uint32_t narrowest_shared_access = 16;
};

/// Gives the device address of a module's .global or .const variable.
using PlaceVariable = std::function<std::uint64_t(const Variable&)>;

/// Rejects an unknown opcode anywhere in the kernel, whether or not a launch would reach it.
Program decode(const Module& module, std::string_view kernel, const PlaceVariable& place);

/// Sets `join` and `is_join` from the immediate post-dominators of the branches.
void find_join_points(Program& program);

}  // namespace gpusim::ptx
