#pragma once

#include <cstdint>

#include "zeropar/core/memory.hpp"
#include "zeropar/zero/offload_file.hpp"

namespace zeropar::detail {

/// Where an array lives. On the CPU back end, memory counts as the device.
enum class Tier : std::uint8_t { device, host, disk };

/// One of ZeRO's arrays, on the device, on the host or on disk. One on disk has no address.
struct Held {
  Buffer buffer{};
  DType dtype = DType::fp32;
  Tier tier = Tier::device;
  OffloadFile* file = nullptr;  // null in a dry run
  Index start = 0;              // in that file

  explicit operator bool() const { return buffer || tier == Tier::disk; }
  std::byte* at(Index element) const { return buffer.data() + (element * size_of(dtype)); }
  float* floats(Index element = 0) const { return buffer.data<float>() + element; }

  /// The same array from this element on.
  Held from(Index element) const {
    const Index bytes = element * size_of(dtype);
    return {tier == Tier::disk ? Buffer() : buffer.at(bytes), dtype, tier, file, start + bytes};
  }
};

}  // namespace zeropar::detail
