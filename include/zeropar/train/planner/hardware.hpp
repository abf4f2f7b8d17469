#pragma once

#include <string>

#include "zeropar/core/dtype.hpp"

namespace zeropar {

/// The performance that one rank achieves while all ranks are busy. Rates are per second, and
/// latencies are in seconds.
struct Hardware {
  std::string name;
  /// Whether the ranks use the CPU back end, where transfers compete with computation for cores.
  bool is_cpu = false;
  double memory = 0;                        // bytes that a rank may fill
  double products16 = 0, products32 = 0;    // FLOP/s of 16-bit and 32-bit matrix products
  double attention16 = 0, attention32 = 0;  // FLOP/s of 16-bit and 32-bit attention
  double exponentials = 0;                  // elements of an activation function or a softmax
  double memory_bandwidth = 0;
  double kernel_latency = 0;
  int ranks_per_host = 1;
  /// The links within a host: bytes per second in each direction, and the latency of one hop.
  double link_bandwidth = 0, link_latency = 0;
  double network_bandwidth = 0, network_latency = 0;  // between hosts
  /// For offloading: the bandwidth of copies between the device and the host, and the memory
  /// bandwidth of the optimizer's update on the host.
  double copy_bandwidth = 0, host_bandwidth = 0;
  /// Whether collectives of different groups can run concurrently; see `Rank::groups_overlap`.
  bool groups_overlap = false;
  /// The bandwidth of the offload disk, shared by reads and writes. The default is an assumption.
  double disk_bandwidth = 2e9;
  /// FLOP/s of FP8 matrix products, or 0 if the hardware has none. On a CPU they are timed as
  /// 16-bit products.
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

/// Returns the preset for hosts with eight A100 SXM 80 GB GPUs, and 200 Gb/s of network per GPU.
inline Hardware a100_cluster() {
  return detail::cluster_of("A100", {312e12, 19.5e12, 2039e9, 300e9, 32e9, 25e9}, 0.4);
}

/// Returns the preset for hosts with eight H100 SXM GPUs, and 400 Gb/s of network per GPU.
inline Hardware h100_cluster() {
  Hardware h100 = detail::cluster_of("H100", {989.4e12, 66.9e12, 3350e9, 450e9, 64e9, 50e9}, 0.25);
  h100.products8 = 2 * h100.products16;
  return h100;
}

}  // namespace zeropar
