#pragma once

#include <array>
#include <cstdint>
#include <deque>

#include "zeropar/zero/setup.hpp"

namespace zeropar::detail {

/// Streams windows of arrays from any tier to the side that runs the update, and writes them back.
/// It is triple-buffered: while one window is updated, the next is loaded and the previous is
/// stored.
template <Backend B, std::size_t Arrays>
class Conveyor {
 public:
  struct Cargo {
    Held array{};  // from the window's start
    Index count = 0;
    bool reads = false, writes = false;
  };
  using Load = std::array<Cargo, Arrays>;

  /// `side` is the device or the host. `most` is the number of elements in the largest window.
  Conveyor(const ZeroSetup<B>& zero, Tier side, Index most)
      : zero_(zero), side_(side), most_(most) {
    for (int s = 0; s < 3; ++s) slots_.emplace_back(zero.rank.device());
  }

  /// Allocates host staging memory in advance, since pinning it in a step could wait for the
  /// device.
  void expect_to_move(std::size_t array) {
    for (Slot& slot : slots_) {
      if (side_ == Tier::host)
        slot.staging[array] =
            aligned(zero_.host->allocate(staging_floats(), DType::fp32, Use::buffers, true).buffer);
    }
  }

  void request(std::size_t turn, const Load& load) {
    Slot& slot = slots_[turn % slots_.size()];
    await_departure(slot);
    slot.load = load;
    for (std::size_t i = 0; i < Arrays; ++i) {
      if (!moves(load[i])) continue;
      if (!slot.staging[i])
        slot.staging[i] =
            aligned(zero_.rank.memory().template allocate<float>(staging_floats(), Use::buffers));
      if (load[i].reads) move(slot, i, false);
    }
    if (side_ == Tier::host) zero_.rank.stream().record(slot.arrived);
  }

  /// Waits for the window, and returns each array's part of it in memory that the kernels can use.
  std::array<Held, Arrays> receive(std::size_t turn) {
    Slot& slot = slots_[turn % slots_.size()];
    if (side_ == Tier::host) slot.arrived.synchronize();
    std::array<Held, Arrays> windows;
    for (std::size_t i = 0; i < Arrays; ++i) {
      slot.transfers[i].finish();
      const Cargo& cargo = slot.load[i];
      windows[i] = moves(cargo) ? Held{slot.staging[i], cargo.array.dtype, side_} : cargo.array;
    }
    return windows;
  }

  void dispatch(std::size_t turn) {
    Slot& slot = slots_[turn % slots_.size()];
    for (std::size_t i = 0; i < Arrays; ++i) {
      if (moves(slot.load[i]) && slot.load[i].writes) move(slot, i, true);
    }
    if (side_ == Tier::host) zero_.rank.stream().record(slot.sent);
    slot.load = {};
  }

  /// Waits for all dispatched writes, and frees the device's staging memory for activations.
  void drain() {
    for (Slot& slot : slots_) {
      await_departure(slot);
      if (side_ == Tier::device) slot.staging = {};
    }
  }

 private:
  struct Slot {
    explicit Slot(typename B::Device& device) : arrived(device), sent(device) {}

    Load load{};
    std::array<Buffer, Arrays> staging{};
    std::array<OffloadFile::Transfer, Arrays> transfers{};  // after the memory that they use
    typename B::Event arrived, sent;
  };

  Index staging_floats() const { return most_ + (2 * OffloadFile::block / bytes_of<float>); }

  static Buffer aligned(const Buffer& buffer) {
    const auto address = reinterpret_cast<std::uintptr_t>(buffer.data());
    return buffer.at(static_cast<Index>(-address % OffloadFile::block));
  }

  bool moves(const Cargo& cargo) const { return cargo.count > 0 && cargo.array.tier != side_; }

  void await_departure(Slot& slot) {
    if (side_ == Tier::host) slot.sent.synchronize();
    for (OffloadFile::Transfer& transfer : slot.transfers) transfer.finish();
  }

  void move(Slot& slot, std::size_t i, bool leaves) {
    const Held& array = slot.load[i].array;
    const Index count = slot.load[i].count, bytes = count * size_of(array.dtype);
    std::byte* near = slot.staging[i].data();
    typename B::Stream& stream = zero_.rank.stream();
    if (array.tier == Tier::device) {
      leaves ? stream.fetch(array.at(0), near, bytes) : stream.download(near, array.at(0), bytes);
    } else if (!DryBackend<B> && array.tier == Tier::disk && (B::is_host || side_ == Tier::host)) {
      array.file->start(slot.transfers[i], leaves, near, array.start, bytes);
    } else {
      leaves ? zero_.save(array, near, count) : zero_.load(near, array, count, stream);
    }
  }

  ZeroSetup<B> zero_;
  Tier side_;
  Index most_;
  std::deque<Slot> slots_;
};

}  // namespace zeropar::detail
