// The state of a running warp, and of the block around it.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "gpusim/control.hpp"
#include "memory/access.hpp"
#include "ptx/program.hpp"
#include "ptx/shared_memory.hpp"

namespace gpusim::ptx {

struct Block {
  const Program& program;
  std::span<const std::byte> parameters;
  Access& global;
  SharedMemory shared;
  KernelStatistics& statistics;
  // The predicates given to the current bar.red.
  int voters = 0;
  int votes = 0;
};

struct AsyncCopy {
  int lane;
  std::uint32_t group;
  Extent destination;
};

struct Warp {
  /// Lanes that execute together.
  struct Path {
    std::uint32_t pc;
    LaneMask lanes;
  };

  Block* block = nullptr;
  int index = 0;
  Bits* registers = nullptr;
  std::byte* local_memory = nullptr;

  LaneMask live = 0;
  std::vector<Path> paths;
  std::vector<Path> joins;  // lanes that parted at a branch, and where they wait for each other
  std::uint64_t instructions_run = 0;

  std::vector<AsyncCopy> copies_in_flight;
  std::array<std::uint32_t, warp_size> committed_groups{};

  /// Per row, the lanes whose value came from uninitialised shared memory; empty if none has.
  /// Compilers load such values speculatively, so only a use that has an effect is an error.
  std::vector<LaneMask> undefined;

  // For messages.
  const Instruction* current = nullptr;
  int current_lane = 0;

  Bits* row(Row index_of_row) const { return registers + std::size_t{index_of_row} * warp_size; }
  int thread(int lane) const { return index * warp_size + lane; }

  LaneMask true_lanes(Row predicate) const {
    const Bits* values = row(predicate);
    LaneMask result = 0;
    for (int lane = 0; lane < warp_size; ++lane) result |= LaneMask(values[lane] & 1) << lane;
    return result;
  }

  void mark_undefined(Row index_of_row, int lane) {
    undefined.resize(block->program.rows);
    if (index_of_row != SinkRow) undefined[index_of_row] |= 1U << lane;
  }

  /// Runs until every live lane stands at one block barrier, or none is left.
  void run();
};

}  // namespace gpusim::ptx
