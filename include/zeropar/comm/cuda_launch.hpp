#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>

#include "zeropar/comm/launch.hpp"
#include "zeropar/comm/nccl.hpp"
#include "zeropar/comm/nccl_order.hpp"
#include "zeropar/comm/process/file_post.hpp"

namespace zeropar::detail {

/// Under torchrun, mpirun or srun this process is one rank. Otherwise ranks are threads, with a GPU
/// each and NCCL between them, or all on one GPU with `Threads`.
template <>
struct Launcher<Cuda> {
  using Body = std::function<void(Rank<Cuda>&)>;

  static void run(const Mesh& mesh, const LaunchOptions& options, const Body& body) {
    // Also for a job that needs no NCCL: once a GPU is in use, it is too late for later jobs.
    const bool ordered = request_launch_order();
    if (const std::optional<ProcessPlace> place = process_place()) {
      run_process(*place, mesh, options, ordered, body);
    } else if (mesh.size() == 1 || options.share_device) {
      run_on_threads<Cuda>(mesh, options, body);
    } else {
      run_nccl_threads(mesh, options, ordered, body);
    }
  }

 private:
  static ncclUniqueId new_id() {
    ncclUniqueId id{};
    const ncclResult_t status = ncclGetUniqueId(&id);
    require(status == ncclSuccess, "ncclGetUniqueId failed: ", ncclGetErrorString(status));
    return id;
  }

  static void run_nccl_threads(const Mesh& mesh, const LaunchOptions& options, bool ordered,
                               const Body& body) {
    NcclVersion().require_supported();
    const std::vector<DeviceOptions> devices = thread_devices(mesh, options);
    ThreadJob job(mesh.size(), options.deadline);
    std::once_flag created;
    ncclUniqueId id{};
    const auto connect = [&](Cuda::Device& device, int rank) {
      std::call_once(created, [&] { id = new_id(); });  // after the device has been checked
      const NcclWatchdog::Options watching{
          .rank = rank, .deadline = options.deadline, .ends_process = true};
      return std::make_unique<Nccl>(std::make_shared<NcclWatchdog>(job, device, watching), id, rank,
                                    mesh.size(), &job, ordered);
    };
    run_rank_threads<Cuda>(job, mesh, devices, connect, body);
  }

  static void run_process(const ProcessPlace& place, const Mesh& mesh, const LaunchOptions& options,
                          bool ordered, const Body& body) {
    mesh.require_size(place.size);
    NcclVersion().require_supported();
    require(!options.share_device, "only ranks that are threads can share a GPU, but ", place.size,
            " processes were started");
    if (!options.rendezvous.empty()) {
      const DeviceOptions device = checked_device(place, options);
      FilePost post(place, options.rendezvous, options.deadline);
      return run_connected(post, place, device, mesh, options, ordered, body);
    }
    if (const char* obstacle = why_no_mpi(place)) {
      fail(place.size, " processes need a path on shared storage to meet at (rendezvous, ",
           "--rendezvous), because ", obstacle);
    }
#ifdef ZEROPAR_WITH_MPI
    const DeviceOptions device = checked_device(place, options);
    MpiSession session(place, options.deadline);
    MpiPost post(session);
    run_connected(post, place, device, mesh, options, ordered, body);
    MpiSession::close();
#endif
  }

  /// A scheduler may show each process only its own GPU.
  static bool sees_only_its_own_gpu() {
    return std::getenv("CUDA_VISIBLE_DEVICES") != nullptr && Cuda::device_count() == 1;
  }

  static const char* advice_on_hidden_gpus(const Monitor& monitor) {
    if (!sees_only_its_own_gpu() || monitor.roster()[monitor.rank()].local_ranks == 1) return "";
    return "; this process sees only one GPU, but NCCL needs to see all that the job has on the "
           "host, so with srun use --gpus-per-node instead of --gpus-per-task";
  }

  /// Checked before the meeting, where NCCL would fail with a worse message.
  static DeviceOptions checked_device(const ProcessPlace& place, const LaunchOptions& launch) {
    const int ordinal = sees_only_its_own_gpu() ? 0 : place.local_rank;
    const DeviceOptions options{
        .local_rank = ordinal, .local_ranks = ordinal + 1, .attention = launch.attention};
    const Cuda::Device device(options);
    return options;
  }

  static void run_connected(Post& post, const ProcessPlace& place, const DeviceOptions& gpu,
                            const Mesh& mesh, const LaunchOptions& options, bool ordered,
                            const Body& body) {
    ncclUniqueId id = place.process == 0 ? new_id() : ncclUniqueId{};
    std::string greeting(id.internal, sizeof id.internal);
    Monitor monitor(post, draw_up_roster(post, place, greeting, options.deadline), place.process,
                    options.deadline, /*audits=*/true);
    greeting.copy(id.internal, sizeof id.internal);
    const auto connect = [&](Cuda::Device& device, int /*thread*/) {
      const int rank = monitor.rank();
      const NcclWatchdog::Options watching{.rank = rank,
                                           .deadline = options.deadline,
                                           .monitor = &monitor,
                                           .ends_process = true,
                                           .advice = advice_on_hidden_gpus(monitor)};
      return std::make_unique<Nccl>(std::make_shared<NcclWatchdog>(monitor.job(), device, watching),
                                    id, rank, place.size, nullptr, ordered);
    };
    run_as_process<Cuda>(monitor, mesh, gpu, connect, body);
  }
};

}  // namespace zeropar::detail
