// A block's shared memory, with the bookkeeping that finds races in it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ptx/program.hpp"

namespace gpusim::ptx {

/// Two accesses by different threads are ordered only by a block barrier, or by a __syncwarp that
/// names both. Shuffles and lockstep order nothing.
class SharedMemory {
 public:
  SharedMemory(const Program& program, std::uint32_t dynamic_bytes, int warps);

  void begin_block();
  void block_barrier() { barrier_time_ = ++now_; }
  void warp_barrier(int warp, LaneMask lanes);

  /// Null if some of the bytes were never written.
  const std::byte* read(std::uint32_t offset, std::uint32_t bytes, int thread);
  std::byte* write(std::uint32_t offset, std::uint32_t bytes, int thread);
  std::byte* update_atomically(std::uint32_t offset, std::uint32_t bytes, int thread);
  /// Nobody may touch the bytes until `finish_async_write`.
  std::byte* begin_async_write(std::uint32_t offset, std::uint32_t bytes, int thread);
  void finish_async_write(std::uint32_t offset, std::uint32_t bytes);

 private:
  enum class State : std::uint8_t { Outside, Undefined, InFlight, Written, WrittenAtomically };
  static constexpr std::uint8_t several_warps = 0xFF;

  /// Covers as many bytes as the kernel's narrowest access.
  struct Cell {
    std::uint32_t write_time = 0;
    std::uint32_t read_time = 0;
    LaneMask reader_lanes = 0;
    std::uint16_t writer = 0;
    std::uint8_t reader_warp = 0;
    State state = State::Outside;
  };

  struct WarpSyncs {
    std::uint32_t whole_warp = 0;
    std::array<std::array<std::uint32_t, warp_size>, warp_size> pairs{};
  };

  std::pair<Cell*, Cell*> cells_of(std::uint32_t offset, std::uint32_t bytes);
  bool is_ordered(int earlier_thread, std::uint32_t time, int thread) const;
  void check_last_write(const Cell& cell, int thread, const char* verb) const;
  std::byte* store(std::uint32_t offset, std::uint32_t bytes, int thread, State state);
  std::size_t offset_of(const Cell& cell) const { return (&cell - cells_.data()) << cell_shift_; }

  int cell_shift_;
  std::vector<Extent> extents_;
  std::vector<std::byte> data_;
  std::vector<Cell> cells_;
  std::vector<WarpSyncs> syncs_;
  std::uint32_t now_ = 0;
  std::uint32_t barrier_time_ = 0;
};

}  // namespace gpusim::ptx
