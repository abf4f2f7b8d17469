#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/core/arena.hpp"

namespace zeropar {

/// The categories by which device memory is counted. `optimizer` includes the master weights.
/// `buffers` are gathered weights, transient gradients and workspaces.
enum class Use : std::uint8_t { parameters, gradients, optimizer, activations, buffers };

/// The bytes that one rank has requested, for each `Use` and in total.
struct MemoryUsage {
  std::array<Index, 5> bytes{};
  Index total = 0;

  Index operator[](Use use) const { return bytes[static_cast<std::size_t>(use)]; }
  Index& operator[](Use use) { return bytes[static_cast<std::size_t>(use)]; }
  bool operator==(const MemoryUsage&) const = default;
};

/// Lists the bytes of each use, for messages.
inline std::string to_string(const MemoryUsage& u) {
  return detail::concat(u[Use::parameters], " bytes of parameters, ", u[Use::gradients],
                        " of gradients, ", u[Use::optimizer], " of optimizer state, ",
                        u[Use::activations], " of activations and ", u[Use::buffers],
                        " of buffers");
}

/// A reference-counted handle to device memory. The last handle returns the memory to its pool.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::shared_ptr<std::byte> data) : data_(std::move(data)) {}

  /// Wraps memory that belongs to the caller. Such a buffer is never `unique`, so no operation
  /// overwrites it.
  static Buffer borrow(const void* data) {
    return Buffer({std::shared_ptr<std::byte>(), static_cast<std::byte*>(const_cast<void*>(data))});
  }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }

  /// Returns a handle to the same allocation that starts `bytes` further on.
  Buffer at(Index bytes) const { return Buffer({data_, data_.get() + bytes}); }

  /// Returns whether this is the only handle to the memory, so that it is safe to overwrite.
  bool unique() const { return data_.use_count() == 1; }

  explicit operator bool() const { return data_ != nullptr; }

 private:
  std::shared_ptr<std::byte> data_;
};

/// One rank's pool of device memory, ordered by its compute stream. A buffer may be released while
/// work on that stream still uses it, because its next user runs later on the same stream. If you
/// use a buffer on another stream, make the compute stream wait for that work before you release
/// it.
class MemoryPool {
 public:
  static constexpr Index alignment = 256;

  struct System {
    std::function<void*(Index bytes)> allocate;  // aligned; null when memory is exhausted
    std::function<void(void* data, Index bytes)> release;
    std::function<std::string()> describe;  // the device and its capacity, for errors
    Index capacity;        // a limit, since a system that overcommits kills instead of refusing
    Index lazy_bytes = 0;  // the segment size to aim for, if untouched memory costs nothing
  };

  explicit MemoryPool(System system) : system_(std::move(system)) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { trim(); }

  /// Returns uninitialised memory. If the device has too little, it throws with a breakdown by use.
  Buffer allocate(Index bytes, Use use) {
    const Index padded = detail::round_up(std::max<Index>(bytes, 1), alignment);
    const bool small = padded <= small_segment / 2;
    const bool lasts = use == Use::parameters || use == Use::optimizer;
    detail::Arena& arena = small ? small_ : lasts ? lasting_ : passing_;
    detail::Arena::Piece piece = arena.take(padded);
    if (piece.data == nullptr) {
      grow(arena, small ? small_segment : padded);
      piece = arena.take(padded);
    }
    return lend(arena, piece, padded, bytes, use);
  }

  template <class T>
  Buffer allocate(Index elements, Use use = Use::activations) {
    return allocate(elements * bytes_of<T>, use);
  }

  /// Calls `record`, which captures a graph, and returns buffers that hold all the memory that it
  /// may have used and released. Keep them while the graph lives, since it reuses those addresses.
  template <class Record>
  std::vector<Buffer> hold_memory_of(const Record& record) {
    recording_ = true;
    try {
      record();
    } catch (...) {
      recording_ = false;
      throw;
    }
    recording_ = false;
    std::vector<Buffer> held;
    for (detail::Arena* arena : {&small_, &passing_}) {
      while (const Index bytes = arena->first_gap()) {
        held.push_back(lend(*arena, arena->take(bytes), bytes, bytes, Use::activations));
      }
    }
    return held;
  }

  /// Returns unused segments to the system.
  void trim() {
    if (recording_) return;
    for (detail::Arena* arena : {&small_, &lasting_, &passing_}) {
      arena->drop_free_segments([&](std::byte* data, Index bytes) {
        system_.release(data, bytes);
        reserved_ -= bytes;
      });
    }
  }

  const MemoryUsage& live() const { return live_; }

  /// Returns the peak of each use, and the peak of the total.
  const MemoryUsage& peak() const { return peak_; }
  void reset_peak() { peak_ = live_; }

  Index system_allocations() const { return system_allocations_; }

  /// Returns the pool that recycles a step's small host objects: handles, tape nodes and closures.
  std::pmr::memory_resource& host_objects() { return host_objects_; }

 private:
  static constexpr Index small_segment = Index{1} << 20;
  static constexpr Index slack = Index{128} << 20;

  Buffer lend(detail::Arena& arena, detail::Arena::Piece piece, Index padded, Index bytes,
              Use use) {
    count(use, bytes);
    const auto release = [this, &arena, piece, padded, bytes, use](std::byte*) {
      arena.give_back(piece, padded);
      count(use, -bytes);
    };
    return Buffer(std::shared_ptr<std::byte>(piece.data, release,
                                             std::pmr::polymorphic_allocator<>(&host_objects_)));
  }

  void grow(detail::Arena& arena, Index needed) {
    // When shapes vary, outgrown segments would pile up without end.
    if (reserved_ > (peak_.total * 3 / 2) + slack + system_.lazy_bytes) trim();
    // In one long segment, freed neighbours merge into room for a larger buffer.
    Index bytes =
        needed * std::max<Index>(1, &arena == &passing_ ? system_.lazy_bytes / needed : 1);
    const auto request = [&] {
      return bytes <= system_.capacity - reserved_ ? system_.allocate(bytes) : nullptr;
    };
    void* data = request();
    if (data == nullptr) {
      trim();
      bytes = needed;
      data = request();
    }
    if (data == nullptr) {
      detail::fail("out of memory: ", bytes, " more bytes are needed on ", system_.describe(),
                   ". This rank holds ", live_,
                   "; use a higher ZeRO stage, more ranks or a smaller micro-batch");
    }
    arena.add_segment(static_cast<std::byte*>(data), bytes);
    reserved_ += bytes;
    ++system_allocations_;
  }

  void count(Use use, Index bytes) {
    peak_[use] = std::max(peak_[use], live_[use] += bytes);
    peak_.total = std::max(peak_.total, live_.total += bytes);
  }

  System system_;
  std::pmr::unsynchronized_pool_resource host_objects_;
  // Apart, so that neither a scalar nor a weight pins a segment that activations could reuse.
  detail::Arena small_, lasting_, passing_;
  MemoryUsage live_, peak_;
  Index reserved_ = 0;
  bool recording_ = false;
  Index system_allocations_ = 0;
};

}  // namespace zeropar
