#pragma once

// How long recorded work is estimated to take.

#include <algorithm>
#include <array>
#include <cmath>

#include "zeropar/comm/recorder.hpp"
#include "zeropar/train/planner/hardware.hpp"

namespace zeropar::detail {

/// Its bytes and its arithmetic add up, which also stands for the lower pace of small products.
inline double seconds_of(const KernelCost& cost, const Hardware& h) {
  const std::array rates{h.products16,  h.products32,   h.attention16,
                         h.attention32, h.exponentials, h.is_cpu ? h.products16 : h.products8};
  require(cost.arithmetic != Arithmetic::products8 || rates.back() > 0, "the hardware ", h.name,
          " has no FP8; a file can give it a rate as products8");
  return h.kernel_latency + (cost.bytes / h.memory_bandwidth) +
         (cost.operations / rates[static_cast<std::size_t>(cost.arithmetic)]);
}

/// Whether any of a rank's partners in `launch` is on another host.
inline bool crosses_hosts(const RecordedLaunch& launch, int rank, const Hardware& h) {
  const std::vector<int>& members = *launch.members;
  const auto is_far = [&](int other) {
    return other / h.ranks_per_host != rank / h.ranks_per_host;
  };
  if (!launch.calls.front().is_transfer()) return is_far(members.front()) || is_far(members.back());
  return std::ranges::any_of(
      launch.calls, [&](const Collective& call) { return is_far(members[to_size(call.peer)]); });
}

/// Collectives move their bytes as a ring does, over the network cards of all members on a host,
/// and take as many hops as a tree. Sends and receives go on at once.
inline double seconds_of(const RecordedLaunch& launch, int rank, const Hardware& h) {
  const std::vector<int>& members = *launch.members;
  const int host = rank / h.ranks_per_host;
  if (launch.calls.front().is_transfer()) {
    std::array<double, 2> directions{};
    double latency = h.link_latency;
    for (const Collective& call : launch.calls) {
      const bool near = members[to_size(call.peer)] / h.ranks_per_host == host;
      directions[call.kind == Collective::Kind::send ? 0 : 1] +=
          times(call.count, size_of(call.dtype)) / (near ? h.link_bandwidth : h.network_bandwidth);
      if (!near) latency = h.network_latency;
    }
    return latency + std::max(directions[0], directions[1]);
  }
  const auto first_on = [&](int which) {
    return std::lower_bound(members.begin(), members.end(), Index{which} * h.ranks_per_host);
  };
  const auto near = static_cast<double>(first_on(host + 1) - first_on(host));
  const auto size = static_cast<double>(members.size());
  const double bandwidth =
      near == size ? h.link_bandwidth : std::min(h.link_bandwidth, near * h.network_bandwidth);
  double seconds = std::ceil(std::log2(size)) * (near == size ? h.link_latency : h.network_latency);
  for (const Collective& call : launch.calls) {
    const double bytes = times(call.count, size_of(call.dtype));
    if (call.kind == Collective::Kind::all_to_all) {
      seconds +=
          bytes * std::max((near - 1) / h.link_bandwidth, (size - near) / h.network_bandwidth);
    } else {
      seconds += bytes * (size - 1) * (call.kind == Collective::Kind::all_reduce ? 2 / size : 1) /
                 bandwidth;
    }
  }
  return seconds;
}

}  // namespace zeropar::detail
