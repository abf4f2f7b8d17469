#pragma once

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/rank.hpp"
#include "zeropar/zero/held.hpp"

namespace zeropar::detail {

/// A GPU rank's share of the host's memory and cores, for offloading.
template <Backend B>
class HostSide {
  using Host = HostOf<B>;

 public:
  HostSide(Rank<B>& rank, bool pins)
      : cpu_(host_beside(rank.device())),
        stream_(cpu_, StreamRole::compute),
        pageable_({[this](Index bytes) { return cpu_.allocate(bytes); },
                   [this](void* data, Index bytes) { cpu_.release(data, bytes); },
                   [this] { return cpu_.describe(); }, cpu_.capacity()}),
        pinned_({[&rank](Index bytes) { return rank.device().allocate_host(bytes); },
                 [&rank](void* data, Index bytes) { rank.device().release_host(data, bytes); },
                 [this] { return cpu_.describe(); }, cpu_.capacity()}),
        pins_(pins) {}

  /// Returns the host's stream, which runs each kernel synchronously.
  typename Host::Stream& stream() { return stream_; }
  const typename Host::Device& cpu() const { return cpu_; }

  /// Allocates a zeroed array. It is pinned only if it will be `copied` to or from the device.
  Held allocate(Index elements, DType dtype, Use use, bool copied) {
    const Index bytes = elements * size_of(dtype);
    const Buffer buffer = (copied && pins_ ? pinned_ : pageable_).allocate(bytes, use);
    stream_.run(kernels::Clear{buffer.data(), bytes});
    if constexpr (DryBackend<B>) cpu_.recording().count_on_host(use, bytes);
    return {buffer, dtype, Tier::host};
  }

 private:
  static typename Host::Device host_beside(const typename B::Device& device) {
    if constexpr (DryBackend<B>) {
      return device.host();
    } else {
      return Cpu::Device(device.options());
    }
  }

  typename Host::Device cpu_;
  typename Host::Stream stream_;
  MemoryPool pageable_, pinned_;
  bool pins_;
};

}  // namespace zeropar::detail
