// Every allocation that a device can name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "memory/history.hpp"

namespace gpusim {

inline std::uint64_t address_of(const void* pointer) {
  return reinterpret_cast<std::uint64_t>(pointer);
}

/// Zeroed pages that cost nothing until they are touched.
class Pages {
 public:
  Pages() = default;
  explicit Pages(std::size_t bytes);
  std::byte* data() const { return data_.get(); }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

struct Allocation {
  enum class Kind { Device, StreamOrdered, Pinned, ModuleConstant };
  enum class State { Promised, Live, Freed };

  Kind kind = Kind::Device;
  State state = State::Live;
  int device = 0;
  std::uint64_t base = 0;
  std::size_t size = 0;
  bool free_requested = false;
  std::uint64_t simulated_writes = 0;
  std::weak_ptr<void> pending_copies;  // pinned only: each unfinished copy owns a share
  Pages contents;
  Pages written;  // nonzero for each initialised byte; absent where the host writes unseen
  History history;

  bool holds(std::uint64_t address, std::size_t bytes) const {
    return address - base <= size && bytes <= size - (address - base);
  }
  bool on_device() const { return kind == Kind::Device || kind == Kind::StreamOrdered; }
  std::string describe() const;
};

/// Device addresses lie in a region that the host cannot touch, are separated by gaps and are never
/// reused, so that a stray or stale pointer cannot land on valid memory.
class AddressSpace {
 public:
  std::shared_ptr<Allocation> allocate(Allocation::Kind kind, int device, std::size_t bytes);
  void release(Allocation& allocation);

  /// The allocation, live or not, that holds `address` or is next to it; null for other host
  /// memory.
  std::shared_ptr<Allocation> find(std::uint64_t address) const;

 private:
  std::map<std::uint64_t, std::shared_ptr<Allocation>> allocations_;
  std::uint64_t used_ = 0;
};

}  // namespace gpusim
