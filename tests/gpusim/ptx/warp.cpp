// Divergence and reconvergence. Lanes that part at a branch wait for each other at its
// post-dominator, unless that would keep them from a shuffle or barrier that others stand at.
#include "ptx/warp.hpp"

#include <algorithm>

#include "core/violation.hpp"

namespace gpusim::ptx {
namespace {

using Path = Warp::Path;

// Warps run one after another, so a loop that waits for another warp or block would never end.
constexpr std::uint64_t instruction_limit = 1ULL << 30;

const Instruction& instruction_at(const Warp& warp, Path path) {
  return warp.block->program.code[path.pc];
}

LaneMask enabled_lanes(const Warp& warp, const Instruction& instruction, LaneMask lanes) {
  if (instruction.guard == ZeroRow) return lanes;
  const LaneMask set = warp.true_lanes(instruction.guard);
  return lanes & (instruction.guard_negated ? ~set : set);
}

/// The live lanes that `lanes` must wait for at a warp-level instruction.
LaneMask members(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  if (instruction.member_mask == ZeroRow) return lanes == 0 ? 0 : warp.live;
  const Bits* masks = warp.row(instruction.member_mask);
  LaneMask named = 0;
  for_each_lane(lanes, [&](int lane) {
    named |= static_cast<LaneMask>(masks[lane]);
    if (((masks[lane] >> lane) & 1) != 0) return;
    warp.current_lane = lane;
    reject("the lane is not in its own member mask ", hex(static_cast<LaneMask>(masks[lane])));
  });
  return named & warp.live;
}

void track_undefined(Warp& warp, const Instruction& instruction, LaneMask reached, LaneMask lanes) {
  std::vector<LaneMask>& undefined = warp.undefined;
  LaneMask tainted = 0;
  for (int i = 0; i < instruction.inputs; ++i) tainted |= undefined[instruction.in[i]];
  LaneMask misused = undefined[instruction.guard] & reached;
  if (instruction.on_undefined == OnUndefined::Reject) misused |= tainted & lanes;
  if (misused != 0) {
    warp.current_lane = std::countr_zero(misused);
    reject("use of a value from uninitialised shared memory, or shuffled from an absent lane");
  }
  if (instruction.on_undefined == OnUndefined::Shuffle) return;
  if (instruction.on_undefined == OnUndefined::Select) {
    const LaneMask first = warp.true_lanes(instruction.in[2]);
    tainted = (undefined[instruction.in[0]] & first) | (undefined[instruction.in[1]] & ~first) |
              undefined[instruction.in[2]];
  }
  for (int i = 0; i < instruction.outputs; ++i) {
    LaneMask& output = undefined[instruction.out[i]];
    output = (output & ~lanes) | (tainted & lanes);
  }
}

void expect_join(Warp& warp, const Instruction& branch, LaneMask lanes) {
  const auto covers = [&](Path join) {
    return join.pc == branch.join && (lanes & ~join.lanes) == 0;
  };
  if (branch.join != Instruction::nowhere && std::ranges::none_of(warp.joins, covers)) {
    warp.joins.push_back({branch.join, lanes});
  }
}

void branch_by_index(Warp& warp, const Instruction& branch, LaneMask lanes) {
  const auto& table = warp.block->program.branch_tables[branch.target];
  for_each_lane(lanes, [&](int lane) {
    const auto index = static_cast<std::uint32_t>(warp.row(branch.in[0])[lane]);
    if (index >= table.size()) reject("branch index ", index, " is outside its table");
    warp.paths.push_back({table[index], 1U << lane});
  });
}

/// Runs one path until it splits, ends or must wait, and puts what remains back in `warp.paths`.
void advance(Warp& warp, Path path) {
  const Instruction* code = warp.block->program.code.data();
  while (true) {
    const Instruction& instruction = code[path.pc];
    warp.current = &instruction;
    ++warp.instructions_run;
    const LaneMask lanes = enabled_lanes(warp, instruction, path.lanes);
    const LaneMask skipping = path.lanes & ~lanes;
    const bool must_wait = instruction.flow >= Flow::WarpCollective && lanes != 0 &&
                           (instruction.flow == Flow::BlockBarrier ||
                            (members(warp, instruction, lanes) & ~lanes) != 0);
    if (!warp.undefined.empty()) [[unlikely]] {
      track_undefined(warp, instruction, path.lanes, must_wait ? 0 : lanes);
    }

    if (lanes == 0) {
      ++path.pc;
    } else if (instruction.run != nullptr && !must_wait) {
      instruction.run(warp, instruction, lanes);
      ++path.pc;
    } else if (instruction.flow == Flow::Branch && skipping == 0) {
      path.pc = instruction.target;
      if (warp.instructions_run > instruction_limit) reject("the warp seems to loop for ever");
    } else {
      if (must_wait) {
        warp.paths.push_back({path.pc, lanes});
      } else if (instruction.flow == Flow::Exit) {
        warp.live &= ~lanes;
      } else if (instruction.flow == Flow::Branch) {
        warp.paths.push_back({instruction.target, lanes});
      } else {
        branch_by_index(warp, instruction, lanes);
      }
      if (!must_wait) expect_join(warp, instruction, path.lanes);
      if (skipping != 0) warp.paths.push_back({path.pc + 1, skipping});
      return;
    }
    if (code[path.pc].is_join && !warp.joins.empty()) {
      warp.paths.push_back(path);
      return;
    }
  }
}

void merge_paths(Warp& warp) {
  std::ranges::sort(warp.paths, {}, &Path::pc);
  for (std::size_t i = warp.paths.size(); i-- > 1;) {
    if (warp.paths[i].pc != warp.paths[i - 1].pc) continue;
    warp.paths[i - 1].lanes |= std::exchange(warp.paths[i].lanes, 0);
  }
  std::erase_if(warp.paths, [](Path path) { return path.lanes == 0; });
  std::erase_if(warp.joins, [&](Path join) {
    LaneMask missing = join.lanes & warp.live;
    for (const Path path : warp.paths) missing &= path.pc == join.pc ? ~path.lanes : all_lanes;
    return missing == 0;
  });
}

bool holds(Path join, Path path) { return join.pc == path.pc && (join.lanes & path.lanes) != 0; }

bool can_advance(Warp& warp, Path path) {
  if (std::ranges::any_of(warp.joins, [&](Path join) { return holds(join, path); })) return false;
  const Instruction& instruction = instruction_at(warp, path);
  if (instruction.flow < Flow::WarpCollective) return true;
  warp.current = &instruction;
  if (enabled_lanes(warp, instruction, path.lanes) != path.lanes) return true;
  return instruction.flow != Flow::BlockBarrier &&
         (members(warp, instruction, path.lanes) & ~path.lanes) == 0;
}

/// __syncwarp calls in different branches satisfy each other.
bool release_warp_barriers(Warp& warp) {
  LaneMask arrived = 0;
  LaneMask named = 0;
  for (const Path path : warp.paths) {
    if (instruction_at(warp, path).flow != Flow::WarpBarrier) continue;
    arrived |= path.lanes;
    named |= members(warp, instruction_at(warp, path), path.lanes);
  }
  if (arrived == 0 || (named & ~arrived) != 0) return false;
  warp.block->shared.warp_barrier(warp.index, arrived | ~warp.live);
  for (Path& path : warp.paths) path.pc += (path.lanes & arrived) != 0 ? 1 : 0;
  return true;
}

bool abandon_innermost_join(Warp& warp) {
  for (auto join = warp.joins.end(); join != warp.joins.begin();) {
    --join;
    if (std::ranges::none_of(warp.paths, [&](Path path) { return holds(*join, path); })) continue;
    warp.joins.erase(join);
    return true;
  }
  return false;
}

[[noreturn]] void report_deadlock(Warp& warp) {
  std::string where;
  for (const Path path : warp.paths) {
    const Statement& source = *instruction_at(warp, path).source;
    where +=
        text("; lanes ", hex(path.lanes), " wait at ", source.name, " (line ", source.line, ")");
  }
  warp.current = &instruction_at(warp, warp.paths[0]);
  warp.current_lane = std::countr_zero(warp.paths[0].lanes);
  reject("divergent warp: lanes that must arrive together never do", where);
}

}  // namespace

void Warp::run() {
  while (true) {
    merge_paths(*this);
    const auto next = std::ranges::find_if(paths, [&](Path p) { return can_advance(*this, p); });
    if (next != paths.end()) {
      const Path path = *next;
      paths.erase(next);
      advance(*this, path);
    } else if (!release_warp_barriers(*this) && !abandon_innermost_join(*this)) {
      if (paths.empty()) return;
      if (paths.size() == 1 && instruction_at(*this, paths[0]).flow == Flow::BlockBarrier) return;
      report_deadlock(*this);
    }
  }
}

}  // namespace gpusim::ptx
