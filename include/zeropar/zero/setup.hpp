#pragma once

#include <map>
#include <string>
#include <utility>

#include "zeropar/comm/lane.hpp"
#include "zeropar/zero/host_side.hpp"
#include "zeropar/zero/partition.hpp"

namespace zeropar::detail {

using OffloadFiles = std::map<std::string, OffloadFile>;  // by folder

/// Whether the optimizer's state, gathered parameters or gradients are offloaded, and their folder.
inline std::pair<bool, const std::string&> offload_of(const ZeroOptions& o, Use use) {
  if (use == Use::optimizer) return {o.offload_optimizer, o.offload_paths.optimizer};
  if (use == Use::parameters) return {o.offload_parameters, o.offload_paths.parameters};
  return {o.offload_gradients, o.offload_paths.gradients};
}

inline Tier tier_of(const ZeroOptions& options, Use use) {
  const auto& [moves, folder] = offload_of(options, use);
  if (!moves) return Tier::device;
  return folder.empty() ? Tier::host : Tier::disk;
}

/// The references that every ZeRO component is constructed from. Their targets outlive the
/// components.
template <Backend B>
struct ZeroSetup {
  Rank<B>& rank;
  const Partition& partition;
  const Sharding& sharding;
  const Sharding& expert_sharding;
  const ZeroOptions& options;
  HostSide<B>* host;  // null unless a GPU offloads something
  OffloadFiles& files;

  /// Allocates a zeroed array, so that its padding stays finite through every update.
  Held allocate(Index elements, DType dtype, Use use, Tier tier = Tier::device) const {
    const Index bytes = elements * size_of(dtype);
    if (tier == Tier::device) return {allocate_cleared(rank, bytes, use), dtype};
    if (tier == Tier::host) return host->allocate(elements, dtype, use, use != Use::optimizer);
    if constexpr (DryBackend<B>) {
      rank.device().recording().count_on_disk(use, bytes);
      return {{}, dtype, tier};
    } else {
      const std::string& folder = offload_of(options, use).second;
      OffloadFile& file = files.try_emplace(folder, folder).first->second;
      return {{}, dtype, tier, &file, file.extend(bytes)};
    }
  }

  /// Issues a copy of the first elements of an offloaded array to the device.
  void load(void* device, const Held& from, Index count, typename B::Stream& stream) const {
    const Index bytes = count * size_of(from.dtype);
    if (from.tier == Tier::host) return stream.fetch(device, from.at(0), bytes);
    on_disk(from, false, bytes, [&](const std::byte* memory, Index done, Index size) {
      stream.upload(static_cast<std::byte*>(device) + done, memory, size);
    });
  }

  /// Issues a copy from the device to an offloaded array, on the compute stream.
  void save(const Held& to, const void* device, Index count) const {
    const Index bytes = count * size_of(to.dtype);
    if (to.tier == Tier::host) return rank.stream().download(to.at(0), device, bytes);
    on_disk(to, true, bytes, [&](std::byte* memory, Index done, Index size) {
      rank.stream().download(memory, static_cast<const std::byte*>(device) + done, size);
      rank.stream().synchronize();
    });
  }

  /// Returns the array if it is on the device, and otherwise a copy of its first `count` elements.
  Held on_device(const Held& array, Index count) const {
    if (array.tier == Tier::device) return array;
    Held copy{rank.memory().allocate(count * size_of(array.dtype), Use::buffers), array.dtype};
    load(copy.at(0), array, count, rank.stream());
    return copy;
  }

 private:
  template <class Visit>
  void on_disk([[maybe_unused]] const Held& array, [[maybe_unused]] bool writes, Index bytes,
               [[maybe_unused]] const Visit& visit) const {
    if constexpr (DryBackend<B>) {
      rank.stream().use_disk(bytes);
    } else {
      array.file->visit(writes, array.start, bytes, visit);
    }
  }
};

}  // namespace zeropar::detail
