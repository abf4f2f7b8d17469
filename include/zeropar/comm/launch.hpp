#pragma once

#include <chrono>
#include <functional>
#include <latch>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "zeropar/comm/rank.hpp"
#include "zeropar/comm/threads.hpp"

namespace zeropar {

struct LaunchOptions {
  /// CPU threads per rank; 0 shares the cores evenly.
  int threads = 0;
  /// How long a rank waits for its peers in one collective before the job fails.
  std::chrono::milliseconds deadline = std::chrono::minutes(10);
  /// CUDA: put all ranks on the first GPU, so that one GPU can run any layout.
  bool share_device = false;
  /// CUDA: a path on shared storage at which ranks that are processes meet.
  std::string rendezvous{};
};

namespace detail {

/// One device for each rank, when all of them are threads of this process.
inline std::vector<DeviceOptions> thread_devices(const Mesh& mesh, const LaunchOptions& options) {
  require(mesh.size() <= kernels::max_summands, "the mesh ", mesh, " has ", mesh.size(),
          " ranks, but one process runs at most ", kernels::max_summands);
  std::vector<DeviceOptions> devices(to_size(mesh.size()));
  for (int rank = 0; rank < mesh.size(); ++rank) {
    devices[to_size(rank)] = {rank, mesh.size(), options.threads, options.share_device};
  }
  return devices;
}

/// Runs `body` on a thread for each device. `connect(job, device, thread)` gives its communicator.
template <Backend B, class Connect>
void run_rank_threads(const Mesh& mesh, const LaunchOptions& options,
                      const std::vector<DeviceOptions>& devices, const Connect& connect,
                      const std::function<void(Rank<B>&)>& body) {
  const auto count = static_cast<int>(devices.size());
  ThreadJob job(count, options.deadline);
  std::latch all_idle(count);
  const auto run = [&](int index) {
    std::optional<typename B::Device> device;
    std::optional<Rank<B>> rank;
    try {
      device.emplace(devices[to_size(index)]);
      body(rank.emplace(mesh, *device, connect(job, *device, index)));
    } catch (...) {
      job.fail(std::current_exception());
      if (rank) rank->abort(std::current_exception());
    }
    if (rank) rank->drain();
    job.mark_returned(index);
    all_idle.arrive_and_wait();  // until then a peer may still be reading this rank's memory
  };
  std::vector<std::jthread> threads;
  int started = 0;
  try {
    for (; started < count; ++started) threads.emplace_back(run, started);
  } catch (...) {
    job.fail(std::current_exception());
    all_idle.count_down(count - started);
  }
  threads.clear();
  job.rethrow();
}

template <Backend B>
void run_on_threads(const Mesh& mesh, const LaunchOptions& options,
                    const std::function<void(Rank<B>&)>& body) {
  const auto connect = [&](ThreadJob& job, typename B::Device& device, int rank) {
    std::vector<int> everyone(to_size(mesh.size()));
    std::iota(everyone.begin(), everyone.end(), 0);
    return std::make_unique<Threads<B>>(job, device, everyone, rank);
  };
  run_rank_threads<B>(mesh, options, thread_devices(mesh, options), connect, body);
}

/// How a back end's ranks are started and connected. A back end with a transport of its own
/// specialises this.
template <Backend B>
struct Launcher {
  static void run(const Mesh& mesh, const LaunchOptions& options,
                  const std::function<void(Rank<B>&)>& body) {
    require(options.rendezvous.empty(),
            "a rendezvous is for CUDA processes; on this back end ranks are threads");
    run_on_threads<B>(mesh, options, body);
  }
};

}  // namespace detail

/// Calls `body(rank)` once for each rank of `mesh`, concurrently, and returns when all are done.
/// If one throws, the others get that exception at their next collective, and so does the caller.
template <Backend B, class Body>
void launch(const Mesh& mesh, const LaunchOptions& options, Body&& body) {
  mesh.validate();
  detail::require(options.deadline.count() > 0 && options.deadline <= std::chrono::years(1),
                  "launch: the deadline must be between 1 ms and a year, not ",
                  options.deadline.count(), " ms");
  detail::Launcher<B>::run(mesh, options, [&body](Rank<B>& rank) { body(rank); });
}

template <Backend B, class Body>
void launch(const Mesh& mesh, Body&& body) {
  launch<B>(mesh, LaunchOptions{}, body);
}

}  // namespace zeropar
