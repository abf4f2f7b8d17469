#include "ptx/grid.hpp"

#include <algorithm>
#include <cfenv>
#include <numeric>
#include <random>

#include "core/violation.hpp"
#include "ptx/warp.hpp"

namespace gpusim::ptx {
namespace {

std::uint64_t volume(Dimensions size) { return std::uint64_t{size[0]} * size[1] * size[2]; }

Dimensions coordinates(std::uint64_t index, Dimensions size) {
  return {static_cast<std::uint32_t>(index % size[0]),
          static_cast<std::uint32_t>(index / size[0] % size[1]),
          static_cast<std::uint32_t>(index / size[0] / size[1])};
}

std::string spell(Dimensions at) { return text("(", at[0], ",", at[1], ",", at[2], ")"); }

/// The calling thread may have turned on flush-to-zero for its own arithmetic.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

class Grid {
 public:
  Grid(const Program& program, const Launch& launch, Access& global, std::uint64_t seed)
      : launch_(launch),
        threads_(static_cast<int>(volume(launch.block))),
        warps_((threads_ + warp_size - 1) / warp_size),
        block_{program, launch.parameters, global,
               SharedMemory(program, launch.dynamic_shared_bytes, static_cast<int>(warps_.size())),
               statistics_},
        local_memory_(warps_.size() * warp_size * program.local_bytes),
        random_(static_cast<std::uint32_t>(seed)) {
    // Kept between launches, which the simulator's lock serialises: fresh pages would cost more
    // than a small kernel does.
    static auto& register_file = *new std::vector<Bits>;
    const std::size_t per_warp = std::size_t{program.rows} * warp_size;
    register_file.resize(std::max(register_file.size(), per_warp * warps_.size()));
    for (std::size_t index = 0; index < warps_.size(); ++index) {
      Warp& warp = warps_[index];
      warp.block = &block_;
      warp.index = static_cast<int>(index);
      warp.registers = register_file.data() + index * per_warp;
      warp.local_memory = local_memory_.data() + index * warp_size * program.local_bytes;
      fill_launch_constants(warp);
    }
  }

  KernelStatistics run() {
    // A stride coprime to the count visits every block once, with no table of them.
    const std::uint64_t blocks = volume(launch_.grid);
    std::uint64_t stride = random_() % blocks + 1;
    while (std::gcd(stride, blocks) != 1) ++stride;
    std::uint64_t index = random_() % blocks;
    for (std::uint64_t done = 0; done < blocks; ++done, index = (index + stride) % blocks) {
      const Dimensions position = coordinates(index, launch_.grid);
      try {
        run_block(position);
      } catch (const Violation& violation) {
        const Statement& source = *running_->current->source;
        const auto thread = coordinates(running_->thread(running_->current_lane), launch_.block);
        reject_as(violation.status, violation.what(), " [block ", spell(position), ", thread ",
                  spell(thread), ", ", source.name, " at PTX line ", source.line, "]");
      }
    }
    statistics_.launches = 1;
    statistics_.distinct_bytes_read = block_.global.distinct_bytes(false);
    statistics_.distinct_bytes_written = block_.global.distinct_bytes(true);
    return statistics_;
  }

 private:
  static void fill(Warp& warp, Row row, Bits value) {
    std::fill_n(warp.row(row), warp_size, value);
  }

  void fill_launch_constants(Warp& warp) const {
    for (const auto& [row, value] : block_.program.literals) fill(warp, row, value);
    fill(warp, ZeroRow, 0);
    fill(warp, WarpRow, warp.index);
    fill(warp, DynamicSharedBytesRow, launch_.dynamic_shared_bytes);
    for (Row axis = 0; axis < 3; ++axis) {
      fill(warp, BlockSizeRow + axis, launch_.block[axis]);
      fill(warp, GridSizeRow + axis, launch_.grid[axis]);
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      const Dimensions at = coordinates(warp.thread(lane), launch_.block);
      for (Row axis = 0; axis < 3; ++axis) warp.row(ThreadIndexRow + axis)[lane] = at[axis];
      const LaneMask own = 1U << lane;
      warp.row(LaneRow)[lane] = lane;
      warp.row(OwnLaneRow)[lane] = own;
      warp.row(LanesBelowRow)[lane] = own - 1;
      warp.row(LanesUpToRow)[lane] = own | (own - 1);
      warp.row(LanesFromRow)[lane] = ~(own - 1);
      warp.row(LanesAboveRow)[lane] = ~(own | (own - 1));
    }
  }

  void start(Warp& warp, Dimensions position) const {
    for (Row axis = 0; axis < 3; ++axis) fill(warp, BlockIndexRow + axis, position[axis]);
    warp.live = all_lanes >> std::max(0, warp.thread(warp_size) - threads_);
    warp.paths.assign(1, {0, warp.live});
    warp.joins.clear();
    warp.copies_in_flight.clear();
    warp.undefined.clear();
    warp.instructions_run = 0;
  }

  void run_block(Dimensions position) {
    block_.shared.begin_block();
    std::ranges::fill(local_memory_, std::byte{0xFF});
    std::vector<Warp*> unfinished;
    for (Warp& warp : warps_) {
      start(warp, position);
      unfinished.push_back(&warp);
    }
    while (!unfinished.empty()) {
      std::ranges::shuffle(unfinished, random_);
      for (Warp* warp : unfinished) {
        running_ = warp;
        warp->run();
      }
      std::erase_if(unfinished, [](const Warp* warp) { return warp->live == 0; });
      if (!unfinished.empty()) pass_barrier(unfinished);
    }
    for (const Warp& warp : warps_) statistics_.warp_instructions += warp.instructions_run;
  }

  void pass_barrier(const std::vector<Warp*>& waiting) {
    const std::uint32_t pc = waiting[0]->paths[0].pc;
    const Instruction& barrier = block_.program.code[pc];
    block_.voters = block_.votes = 0;
    for (Warp* warp : waiting) {
      running_ = warp;
      warp->current = &block_.program.code[warp->paths[0].pc];
      if (warp->current != &barrier) {
        reject("divergent barrier: warp ", waiting[0]->index, " waits at another one, on line ",
               barrier.source->line);
      }
      block_.voters += std::popcount(warp->live);
      block_.votes += std::popcount(warp->live & warp->true_lanes(barrier.in[1]));
    }
    for (Warp* warp : waiting) {
      barrier.run(*warp, barrier, warp->live);
      ++warp->paths[0].pc;
    }
    block_.shared.block_barrier();
  }

  const Launch& launch_;
  int threads_;
  std::vector<Warp> warps_;
  KernelStatistics statistics_;
  Block block_;
  std::vector<std::byte> local_memory_;
  std::minstd_rand random_;
  Warp* running_ = nullptr;
};

}  // namespace

KernelStatistics run_grid(const Program& program, const Launch& launch, Access& global,
                          std::uint64_t seed) {
  const DefaultFloatEnvironment environment;
  return Grid(program, launch, global, seed).run();
}

}  // namespace gpusim::ptx
