// The only way for an operation to reach memory: checks each access and remembers its footprint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory/address_space.hpp"

namespace gpusim {

/// A union of byte ranges, cheap to add to.
class RangeSet {
 public:
  void add(Range range);
  /// Sorted and disjoint.
  const std::vector<Range>& merged();
  std::uint64_t bytes();

 private:
  std::vector<Range> ranges_;
  std::size_t merge_at_ = 4096;
};

class Access {
 public:
  /// Bit d of `reachable_devices` allows the memory of device d.
  Access(const AddressSpace& space, std::uint64_t reachable_devices)
      : space_(space), reachable_devices_(reachable_devices) {}

  /// Copy engines reach every device without peer access.
  void reach_all_devices() { reachable_devices_ = ~0ULL; }

  const std::byte* read(std::uint64_t address, std::size_t bytes);
  std::byte* write(std::uint64_t address, std::size_t bytes);
  /// Counts as a write, and leaves the bytes uninitialised and filled with NaNs.
  void discard(std::uint64_t address, std::size_t bytes);
  /// These count as writes, without touching the bytes.
  void claim(std::uint64_t address, std::size_t bytes) { touch(address, bytes, true); }
  void claim(Allocation& allocation);
  /// Copies bytes together with their state: moving uninitialised padding is no error.
  void copy(std::uint64_t to, std::uint64_t from, std::size_t bytes);

  std::uint64_t distinct_bytes(bool written);

  /// Enters the footprint so far into the histories, rejecting races with other streams.
  void commit(const StampPtr& stamp, const Clock& clock);

 private:
  struct Footprint {
    Allocation* allocation;
    RangeSet reads, writes;
  };

  Footprint& footprint_of(Allocation& allocation);
  Allocation& touch(std::uint64_t address, std::size_t bytes, bool is_write);
  Allocation& validate(std::uint64_t address, std::size_t bytes, bool is_write) const;

  const AddressSpace& space_;
  std::uint64_t reachable_devices_;
  std::vector<Footprint> footprints_;
};

}  // namespace gpusim
