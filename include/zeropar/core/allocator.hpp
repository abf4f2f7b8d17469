#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// Your own allocator of device memory, for `attach`. A rank requests large segments from it and
/// subdivides them itself.
struct Allocator {
  /// Returns memory of any alignment, or null if there is none left.
  std::function<void*(Index bytes)> allocate{};
  /// Frees a segment. The rank calls it only when none of its work still uses that memory.
  std::function<void(void* data, Index bytes)> release{};
};

namespace detail {

/// An `Allocator`, or none, whose memory is aligned as kernels need it.
class AlignedAllocator {
 public:
  explicit AlignedAllocator(Allocator source = {}) : source_(std::move(source)) {
    require(static_cast<bool>(source_.allocate) == static_cast<bool>(source_.release),
            "an Allocator needs both allocate and release");
  }

  explicit operator bool() const { return static_cast<bool>(source_.allocate); }

  void* allocate(Index bytes) {
    auto* origin = static_cast<std::byte*>(source_.allocate(bytes + alignment));
    if (origin == nullptr) return nullptr;
    void* data = origin + (-reinterpret_cast<std::uintptr_t>(origin) % to_size(alignment));
    origins_[data] = origin;
    return data;
  }

  void release(void* data, Index bytes) {
    source_.release(origins_.extract(data).mapped(), bytes + alignment);
  }

 private:
  static constexpr Index alignment = 256;

  Allocator source_;
  std::map<void*, void*> origins_;
};

}  // namespace detail
}  // namespace zeropar
