#include "ptx/shared_memory.hpp"

#include <algorithm>

#include "core/violation.hpp"

namespace gpusim::ptx {

SharedMemory::SharedMemory(const Program& program, std::uint32_t dynamic_bytes, int warps)
    : cell_shift_(std::countr_zero(program.narrowest_shared_access)),
      extents_(program.shared_variables),
      data_(program.dynamic_shared_offset + dynamic_bytes),
      cells_(data_.size() >> cell_shift_),
      syncs_(warps) {
  extents_.push_back({program.dynamic_shared_offset, dynamic_bytes});
}

void SharedMemory::begin_block() {
  block_barrier();
  const std::uint32_t round_up = (1U << cell_shift_) - 1;
  for (const auto [offset, bytes] : extents_) {
    const std::uint32_t end = (offset + bytes) >> cell_shift_;
    for (std::uint32_t i = (offset + round_up) >> cell_shift_; i < end; ++i) {
      cells_[i].state = State::Undefined;
    }
  }
}

void SharedMemory::warp_barrier(int warp, LaneMask lanes) {
  ++now_;
  if (lanes == all_lanes) {
    syncs_[warp].whole_warp = now_;
    return;
  }
  for_each_lane(
      lanes, [&](int a) { for_each_lane(lanes, [&](int b) { syncs_[warp].pairs[a][b] = now_; }); });
}

std::pair<SharedMemory::Cell*, SharedMemory::Cell*> SharedMemory::cells_of(std::uint32_t offset,
                                                                           std::uint32_t bytes) {
  const std::size_t first = offset >> cell_shift_;
  const std::size_t end = first + (bytes >> cell_shift_);
  if (end > cells_.size() || cells_[first].state == State::Outside ||
      cells_[end - 1].state == State::Outside) {
    Extent nearest = extents_.front();
    for (const Extent extent : extents_) nearest = extent.offset <= offset ? extent : nearest;
    reject("out-of-bounds shared-memory access of ", bytes, " bytes at offset ",
           static_cast<std::int32_t>(offset - nearest.offset), " of a ", nearest.bytes,
           "-byte array");
  }
  return {cells_.data() + first, cells_.data() + end};
}

bool SharedMemory::is_ordered(int earlier_thread, std::uint32_t time, int thread) const {
  if (time < barrier_time_ || earlier_thread == thread) return true;
  if (earlier_thread / warp_size != thread / warp_size) return false;
  const WarpSyncs& syncs = syncs_[thread / warp_size];
  return time < syncs.whole_warp ||
         time < syncs.pairs[earlier_thread % warp_size][thread % warp_size];
}

void SharedMemory::check_last_write(const Cell& cell, int thread, const char* verb) const {
  if (cell.state == State::InFlight) {
    reject("missing cp.async wait: it ", verb, " shared address ", offset_of(cell),
           " while the copy by thread ", cell.writer, " is in flight");
  }
  if (!is_ordered(cell.writer, cell.write_time, thread)) {
    reject("shared-memory race: it ", verb, " shared address ", offset_of(cell), " that thread ",
           cell.writer, " wrote, with no barrier between them");
  }
}

const std::byte* SharedMemory::read(std::uint32_t offset, std::uint32_t bytes, int thread) {
  const auto warp = static_cast<std::uint8_t>(thread / warp_size);
  bool defined = true;
  for (auto [cell, end] = cells_of(offset, bytes); cell != end; ++cell) {
    if (cell->write_time >= barrier_time_ || cell->state == State::InFlight) {
      check_last_write(*cell, thread, "reads");
    }
    defined &= cell->state != State::Undefined;
    const bool same_warp = cell->reader_warp == warp;
    if (cell->read_time < barrier_time_ ||
        (same_warp && cell->read_time < syncs_[warp].whole_warp)) {
      cell->reader_warp = warp;
      cell->reader_lanes = 0;
    } else if (!same_warp) {
      cell->reader_warp = several_warps;
    }
    cell->reader_lanes |= 1U << (thread % warp_size);
    cell->read_time = now_;
  }
  return defined ? data_.data() + offset : nullptr;
}

std::byte* SharedMemory::store(std::uint32_t offset, std::uint32_t bytes, int thread, State state) {
  for (auto [cell, end] = cells_of(offset, bytes); cell != end; ++cell) {
    if (state == State::WrittenAtomically && cell->state == State::Undefined) {
      reject("atomic on uninitialised shared memory at address ", offset);
    }
    if (state != State::WrittenAtomically || cell->state != state) {
      check_last_write(*cell, thread, "writes");
    }
    if (cell->read_time >= barrier_time_) {
      const Cell seen = *cell;
      for_each_lane(seen.reader_lanes, [&](int lane) {
        const int reader = seen.reader_warp * warp_size + lane;
        if (is_ordered(reader, seen.read_time, thread)) return;
        reject("shared-memory race: it writes shared address ", offset, " that ",
               seen.reader_warp == several_warps ? "other warps" : text("thread ", reader),
               " read, with no barrier between them");
      });
    }
    *cell = {.write_time = now_, .writer = static_cast<std::uint16_t>(thread), .state = state};
  }
  return data_.data() + offset;
}

std::byte* SharedMemory::write(std::uint32_t offset, std::uint32_t bytes, int thread) {
  return store(offset, bytes, thread, State::Written);
}

std::byte* SharedMemory::update_atomically(std::uint32_t offset, std::uint32_t bytes, int thread) {
  return store(offset, bytes, thread, State::WrittenAtomically);
}

std::byte* SharedMemory::begin_async_write(std::uint32_t offset, std::uint32_t bytes, int thread) {
  return store(offset, bytes, thread, State::InFlight);
}

void SharedMemory::finish_async_write(std::uint32_t offset, std::uint32_t bytes) {
  for (auto [cell, end] = cells_of(offset, bytes); cell != end; ++cell) {
    cell->state = State::Written;
    cell->write_time = now_;
  }
}

}  // namespace gpusim::ptx
