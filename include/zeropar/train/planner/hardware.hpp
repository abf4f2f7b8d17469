#pragma once

#include <string>

#include "zeropar/core/dtype.hpp"

namespace zeropar {

/// What one rank achieves while all are busy. Rates are per second, and times in seconds.
struct Hardware {
  std::string name;
  /// Its ranks are on the CPU back end, where transfers take the cores from the computation.
  bool is_cpu = false;
  double memory = 0;                        // bytes that a rank may fill
  double products16 = 0, products32 = 0;    // FLOPs of matrix products, by the operands' bits
  double attention16 = 0, attention32 = 0;  // the same for attention
  double exponentials = 0;                  // elements of an activation function or a softmax
  double memory_bandwidth = 0;
  double kernel_latency = 0;
  int ranks_per_host = 1;
  /// Bytes in each direction, and the latency of one hop.
  double link_bandwidth = 0, link_latency = 0;
  double network_bandwidth = 0, network_latency = 0;  // between hosts
  /// For offloading: copies between the device and the host, and the host's update.
  double copy_bandwidth = 0, host_bandwidth = 0;
  /// Collectives of different groups can run at the same time, as `Rank::groups_overlap` says.
  bool groups_overlap = false;
  /// Of the offload folder, for reads and writes together. The default is an assumption.
  double disk_bandwidth = 2e9;
  /// FLOPs of products with 8-bit operands; 0 if it has none. A CPU takes them as 16-bit ones.
  double products8 = 0;
};

namespace detail {

struct GpuPeaks {
  double products16, products32, memory_bandwidth, nvlink, pcie, network;
};

/// The shares of the peaks, the latencies and the host's rate are assumptions, not measurements.
inline Hardware cluster_of(const char* name, const GpuPeaks& peak, double attention_share) {
  return {.name = name,
          .memory = 74.0 * 0x1p30,  // of 80 GB, less the CUDA context, NCCL and workspaces
          .products16 = 0.75 * peak.products16,
          .products32 = 0.85 * peak.products32,
          .attention16 = attention_share * peak.products16,
          .attention32 = 0.1 * peak.products32,
          .exponentials = 0.1 * peak.products32,
          .memory_bandwidth = 0.85 * peak.memory_bandwidth,
          .kernel_latency = 3e-6,
          .ranks_per_host = 8,
          .link_bandwidth = 0.75 * peak.nvlink,
          .link_latency = 5e-6,
          .network_bandwidth = 0.9 * peak.network,
          .network_latency = 15e-6,
          .copy_bandwidth = 0.75 * peak.pcie,
          .host_bandwidth = 25e9,
          .groups_overlap = true};
}

}  // namespace detail

// The GPUs' peaks are NVIDIA's, as glennklockwood.com/garden/processors/A100 and /h100 tabulate
// them.

/// Hosts of eight A100 SXM 80 GB, with 200 Gb/s of network for each.
inline Hardware a100_cluster() {
  return detail::cluster_of("A100", {312e12, 19.5e12, 2039e9, 300e9, 32e9, 25e9}, 0.4);
}

/// Hosts of eight H100 SXM, with 400 Gb/s of network for each.
inline Hardware h100_cluster() {
  Hardware h100 = detail::cluster_of("H100", {989.4e12, 66.9e12, 3350e9, 450e9, 64e9, 50e9}, 0.25);
  h100.products8 = 2 * h100.products16;
  return h100;
}

}  // namespace zeropar
