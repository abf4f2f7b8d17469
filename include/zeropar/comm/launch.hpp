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

#include "zeropar/comm/process/place.hpp"
#include "zeropar/comm/rank.hpp"
#include "zeropar/comm/threads.hpp"
#include "zeropar/core/unit_settings.hpp"

// The target zeropar::mpi defines this macro.
#ifdef ZEROPAR_WITH_MPI
#include "zeropar/comm/mpi/mpi.hpp"
#include "zeropar/comm/mpi/post.hpp"
#endif

namespace zeropar {

/// The options of `launch`.
struct LaunchOptions {
  /// The number of CPU threads per rank. 0 divides the cores evenly among the ranks.
  int threads = 0;
  /// How long a rank waits for its peers in one collective before the job fails.
  std::chrono::milliseconds deadline = std::chrono::minutes(10);
  /// For CUDA, this puts all ranks on the first GPU, so that one GPU can run any layout.
  bool share_device = false;
  /// For CUDA, a path on shared storage through which the processes of a job find each other
  /// without MPI. Processes on a single host do not need it.
  std::string rendezvous{};
  /// For CUDA, this chooses which implementation of attention runs.
  AttentionKernels attention = AttentionKernels::automatic;
  /// Runs all ranks as threads of this process, even under mpirun, srun or torchrun.
  bool ignores_launcher = false;
};

namespace detail {

inline std::optional<ProcessPlace> process_place(const LaunchOptions& options) {
  return options.ignores_launcher ? std::nullopt : process_place();
}

/// One device for each rank, when all of them are threads of this process.
inline std::vector<DeviceOptions> thread_devices(const Mesh& mesh, const LaunchOptions& options) {
  require(mesh.size() <= kernels::max_summands, "the mesh ", mesh, " has ", mesh.size(),
          " ranks, but one process runs at most ", kernels::max_summands);
  std::vector<DeviceOptions> devices(to_size(mesh.size()));
  for (int rank = 0; rank < mesh.size(); ++rank) {
    devices[to_size(rank)] = {.local_rank = rank,
                              .local_ranks = mesh.size(),
                              .threads = options.threads,
                              .share_device = options.share_device,
                              .attention = options.attention};
  }
  return devices;
}

/// Runs `body` on a thread for each device. `connect(device, thread)` gives its communicator.
template <Backend B, class Connect>
void run_rank_threads(ThreadJob& job, const Mesh& mesh, const std::vector<DeviceOptions>& devices,
                      const Connect& connect, const std::function<void(Rank<B>&)>& body) {
  const auto count = static_cast<int>(devices.size());
  std::latch all_idle(count);
  const auto run = [&](int index) {
    std::optional<typename B::Device> device;
    std::optional<Rank<B>> rank;
    try {
      device.emplace(devices[to_size(index)]);
      body(rank.emplace(mesh, *device, connect(*device, index)));
    } catch (...) {
      job.fail(std::current_exception());
      if (rank) rank->abort(std::current_exception());
    }
    if (rank) rank->drain();
    job.mark_returned(index);
    all_idle.arrive_and_wait();  // until then a peer may still be reading this rank's memory
    rank.reset();                // Freeing memory waits for the device, which may be stuck.
    device.reset();
    job.mark_ended();
  };
  std::vector<std::jthread> threads;
  int started = 0;
  try {
    for (; started < count; ++started) threads.emplace_back(run, started);
  } catch (...) {
    job.fail(std::current_exception());
    all_idle.count_down(count - started);
  }
  if (!job.await_ends(started))
    end_failed_process(job, "the process ends, because a rank of the failed job is stuck");
  threads.clear();
  job.rethrow();
}

template <Backend B>
void run_on_threads(const Mesh& mesh, const LaunchOptions& options,
                    const std::function<void(Rank<B>&)>& body) {
  const std::vector<DeviceOptions> devices = thread_devices(mesh, options);
  ThreadJob job(mesh.size(), options.deadline);
  const auto connect = [&](typename B::Device& device, int rank) {
    std::vector<int> everyone(to_size(mesh.size()));
    std::iota(everyone.begin(), everyone.end(), 0);
    return std::make_unique<Threads<B>>(job, device, everyone, rank);
  };
  run_rank_threads<B>(job, mesh, devices, connect, body);
}

/// Runs `body` as this process's one rank, and returns when every process has done so.
template <Backend B, class Monitor, class Connect>
void run_as_process(Monitor& monitor, const Mesh& mesh, const DeviceOptions& device,
                    const Connect& connect, const std::function<void(Rank<B>&)>& body) {
  run_rank_threads<B>(monitor.job(), mesh, {device}, connect, [&](Rank<B>& rank) {
    body(rank);
    rank.synchronize();
    monitor.part();
  });
}

/// Null if MPI can connect the processes.
inline const char* why_no_mpi([[maybe_unused]] const ProcessPlace& place) {
  depend_on(every_unit_or_none_must_have_mpi);
#ifdef ZEROPAR_WITH_MPI
  return place.serves_mpi ? nullptr
                          : "their launcher does not serve MPI, as mpirun and srun --mpi=pmix do";
#else
  return "this program was built without MPI (zeropar::mpi)";
#endif
}

template <Backend B>
void run_on_mpi(const ProcessPlace& place, const Mesh& mesh,
                [[maybe_unused]] const LaunchOptions& options,
                [[maybe_unused]] const std::function<void(Rank<B>&)>& body) {
  const char* obstacle = why_no_mpi(place);
  if (obstacle != nullptr) {
    fail(place.size, " processes were started, which on the CPU need MPI, but ", obstacle,
         "; a single process runs all ranks as threads");
  }
  mesh.require_size(place.size);
#ifdef ZEROPAR_WITH_MPI
  MpiSession session(place, options.deadline);
  MpiPost post(session);
  std::string no_greeting;
  Monitor monitor(post, draw_up_roster(post, place, no_greeting, options.deadline), place.process,
                  options.deadline, /*audits=*/false);
  const Roster::Entry& mine = monitor.roster()[monitor.rank()];
  const DeviceOptions device{.local_rank = place.local_rank.value_or(mine.local_rank),
                             .local_ranks = mine.local_ranks,
                             .threads = options.threads,
                             .cores = std::max(mine.cores, 1)};
  const auto connect = [&](auto&, int) { return std::make_unique<Mpi<B>>(session, monitor); };
  run_as_process<B>(monitor, mesh, device, connect, body);
  session.close();
#endif
}

/// How a back end's ranks are started and connected. A back end with a transport of its own
/// specialises this.
template <Backend B>
struct Launcher {
  static void run(const Mesh& mesh, const LaunchOptions& options,
                  const std::function<void(Rank<B>&)>& body) {
    require(options.rendezvous.empty(),
            "a rendezvous is for CUDA processes; on this back end ranks are threads, or processes "
            "that MPI connects");
    if (const std::optional<ProcessPlace> place = process_place(options)) {
      run_on_mpi<B>(*place, mesh, options, body);
    } else {
      run_on_threads<B>(mesh, options, body);
    }
  }
};

template <Backend B>
void run_ranks(const Mesh& mesh, const LaunchOptions& options,
               const std::function<void(Rank<B>&)>& body) {
  mesh.validate();
  checked_deadline(options.deadline, "launch");
  Launcher<B>::run(mesh, options, body);
}

}  // namespace detail

/// Calls `body(rank)` once for each rank of `mesh`, concurrently, and returns when all are done.
/// Under mpirun, srun or torchrun each process is one rank; otherwise the ranks are threads.
///
/// If one rank throws, the others get the exception at their next collective, and `launch` rethrows
/// it. In other processes it arrives as an `Error` with the same text.
template <Backend B, class Body>
void launch(const Mesh& mesh, const LaunchOptions& options, Body&& body) {
  detail::run_ranks<B>(mesh, options, [&body](Rank<B>& rank) { body(rank); });
}

template <Backend B, class Body>
void launch(const Mesh& mesh, Body&& body) {
  launch<B>(mesh, LaunchOptions{}, body);
}

}  // namespace zeropar
