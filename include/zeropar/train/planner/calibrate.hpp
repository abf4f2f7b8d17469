#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "zeropar/train/planner/durations.hpp"
#include "zeropar/train/planner/stopwatch.hpp"

namespace zeropar {
namespace detail {

/// Measures each figure of a `Hardware`.
template <Backend B>
class Calibration {
 public:
  Calibration(Rank<B>& rank, double seconds) : rank_(rank), watch_(rank, seconds) {
    hardware_ = Hardware{.name = rank.device().describe(),
                         .is_cpu = B::is_host,
                         .memory = static_cast<double>(rank.device().capacity()),
                         .ranks_per_host = rank.mesh().size(),
                         .groups_overlap = rank.groups_overlap()};
    measure_memory();
    hardware_.products16 = rate_of(watch_.template products<BFloat16>());
    hardware_.products32 = rate_of(watch_.template products<float>());
    hardware_.attention16 = attention<BFloat16>();
    hardware_.attention32 = attention<float>();
    hardware_.exponentials = exponentials();
    measure_links();
  }

  const Hardware& hardware() const { return hardware_; }

 private:
  /// With the time that the estimate will add for the same kernels' bytes taken out.
  double rate_of(double seconds) const {
    return watch_.cost().operations /
           std::max(seconds / 4, seconds - (watch_.cost().bytes / hardware_.memory_bandwidth));
  }

  void measure_memory() {
    const auto adding = [&](int repeats) {
      return [this, repeats](Index count) {
        return [this, repeats, count, y = watch_.template array<float>(count),
                a = watch_.template array<float>(count)] {
          for (int i = 0; i < repeats; ++i) watch_.run(kernels::Add<float>{y, y, a, count});
        };
      };
    };
    hardware_.kernel_latency = watch_.time(1, 1, adding(100)) / 100;
    const double streaming =
        watch_.time(Index{1} << 12, Index{1} << (B::is_host ? 24 : 27), adding(2));
    hardware_.memory_bandwidth = hardware_.copy_bandwidth = hardware_.host_bandwidth =
        watch_.cost().bytes / streaming;
    if constexpr (!B::is_host) {
      constexpr Index bytes = Index{1} << 24;
      const std::shared_ptr<void> pinned(rank_.device().allocate_host(bytes), [this](void* data) {
        rank_.device().release_host(data, bytes);
      });
      hardware_.copy_bandwidth = bytes / watch_.time(bytes, bytes, [&](Index) {
        return [&, from = watch_.template array<std::byte>(bytes)] {
          rank_.stream().download(pinned.get(), from, bytes);
        };
      });
      hardware_.host_bandwidth = a100_cluster().host_bandwidth;
    }
  }

  template <class T>
  double attention() {
    return rate_of(watch_.time(4, B::is_host ? 512 : 4096, [&](Index length) {
      const Index heads = std::clamp<Index>(length / 64, 1, 32);
      const kernels::AttentionShape shape{1, length, heads, heads, 64, 0.125F, true};
      const Index n = length * heads * 64;
      return [this, shape, n, in = watch_.template random_array<T>(4 * n),
              out = watch_.template array<T>(4 * n),
              sums = watch_.template array<float>(length * heads)] {
        watch_.run(kernels::AttentionForward<T>{out, sums, in, in + n, in + (2 * n), shape});
        watch_.run(kernels::AttentionBackward<T>{out + n, out + (2 * n), out + (3 * n),
                                                 in + (3 * n), in, in + n, in + (2 * n), out, sums,
                                                 shape});
      };
    }));
  }

  double exponentials() {
    return rate_of(watch_.time(Index{1} << 10, Index{1} << (B::is_host ? 22 : 26), [&](Index n) {
      return [this, n, in = watch_.template random_array<BFloat16>(2 * n),
              out = watch_.template array<BFloat16>(3 * n)] {
        watch_.run(kernels::map_values(functions::SwiGlu{}, kernels::MapLayout::dense(n), out, in,
                                       in + n));
        watch_.run(kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                          {out + n, out + (2 * n)}, out, in, in + n));
      };
    }));
  }

  void measure_links() {
    const Group& all = rank_.groups().replicas();
    hardware_.link_latency =
        watch_.link_round(all) / 2 / std::max(1.0, std::ceil(std::log2(all.size())));
    hardware_.link_bandwidth = watch_.link_bandwidth(all, Index{1} << 24);
    hardware_.network_bandwidth = hardware_.link_bandwidth;
    hardware_.network_latency = hardware_.link_latency;
  }

  Rank<B>& rank_;
  Stopwatch<B> watch_;
  Hardware hardware_;
};

}  // namespace detail

/// Benchmarks the machine that `rank` runs on, for about `seconds` per figure. It assumes that all
/// ranks are on one host. All ranks must call this together, on a mesh that has only a dp axis.
template <Backend B>
Hardware calibrate(Rank<B>& rank, double seconds = 0.5) {
  detail::require(rank.mesh().size() == rank.size(Axis::dp),
                  "calibrate needs a mesh of dp alone, not ", rank.mesh());
  return detail::Calibration<B>(rank, seconds).hardware();
}

}  // namespace zeropar
