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
    // Request this even if the job needs no NCCL: once a GPU is in use, later jobs cannot set it.
    const bool ordered = request_launch_order();
    if (const std::optional<ProcessPlace> place = process_place(options)) {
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
    const char* obstacle = why_no_mpi(place);
    if (!options.rendezvous.empty() || (obstacle != nullptr && place.on_one_host)) {
      require_gpu(place, options);
      FilePost post(place,
                    options.rendezvous.empty() ? local_rendezvous(place) : options.rendezvous,
                    options.deadline);
      return run_connected(post, place, mesh, options, ordered, body);
    }
    if (obstacle != nullptr) {
      fail(place.size, " processes need a path on shared storage to meet at (rendezvous, ",
           "--rendezvous), because ", obstacle);
    }
#ifdef ZEROPAR_WITH_MPI
    require_gpu(place, options);
    MpiSession session(place, options.deadline);
    MpiPost post(session);
    run_connected(post, place, mesh, options, ordered, body);
    session.close();
#endif
  }

  /// A scheduler may show each process only its own GPU.
  static bool sees_only_its_own_gpu() {
    return is_set("CUDA_VISIBLE_DEVICES") && Cuda::device_count() == 1;
  }

  /// NCCL reaches a GPU that CUDA_VISIBLE_DEVICES leaves out, but not one that a control group
  /// hides. There every process calls its own GPU 0. Slurm does that when it binds GPUs to tasks.
  static std::string sole_gpu() {
    if (!sees_only_its_own_gpu()) return "";
    const auto text = [](const char* name) { return is_set(name) ? std::getenv(name) : ""; };
    const std::string resources =
        concat(text("SLURMD_TRES_BIND"), text("SLURM_TRES_BIND"), text("SLURM_TRES_PER_TASK"));
    const bool is_bound =
        is_set("SLURM_GPUS_PER_TASK") || resources.find("gpu") != std::string::npos;
    return concat(text("NCCL_HOSTID"), "/", is_bound ? "bound" : text("CUDA_VISIBLE_DEVICES"));
  }

  static DeviceOptions device_of(int local_rank, const LaunchOptions& launch) {
    const int ordinal = sees_only_its_own_gpu() ? 0 : local_rank;
    return {.local_rank = ordinal, .local_ranks = ordinal + 1, .attention = launch.attention};
  }

  /// Checks the GPU before the rendezvous, since NCCL would fail later with a worse message.
  static void require_gpu(const ProcessPlace& place, const LaunchOptions& launch) {
    if (!place.local_rank && place.process != 0 && Cuda::device_count() > 0) return;
    const Cuda::Device device(device_of(place.local_rank.value_or(0), launch));
  }

  static void run_connected(Post& post, const ProcessPlace& place, const Mesh& mesh,
                            const LaunchOptions& options, bool ordered, const Body& body) {
    ncclUniqueId id = place.process == 0 ? new_id() : ncclUniqueId{};
    std::string greeting(id.internal, sizeof id.internal);
    Monitor monitor(post, draw_up_roster(post, place, greeting, options.deadline, sole_gpu()),
                    place.process, options.deadline, /*audits=*/true);
    greeting.copy(id.internal, sizeof id.internal);
    const Roster& roster = monitor.roster();
    const int rank = monitor.rank();
    const auto connect = [&](Cuda::Device& device, int /*thread*/) {
      const auto hiding = std::ranges::find(roster.ranks, true, &Roster::Entry::hides_gpu);
      if (hiding != roster.ranks.end()) {
        fail("the processes on ", roster.hosts[to_size(hiding->host)],
             " see only one GPU each, but NCCL needs to see all that the job has on a host; with "
             "srun use --gpus-per-node in place of --gpus-per-task, and otherwise let "
             "CUDA_VISIBLE_DEVICES list them all");
      }
      const NcclWatchdog::Options watching{
          .rank = rank, .deadline = options.deadline, .monitor = &monitor, .ends_process = true};
      return std::make_unique<Nccl>(std::make_shared<NcclWatchdog>(monitor.job(), device, watching),
                                    id, rank, place.size, nullptr, ordered);
    };
    const int local_rank = place.local_rank.value_or(roster[rank].local_rank);
    run_as_process<Cuda>(monitor, mesh, device_of(local_rank, options), connect, body);
  }
};

}  // namespace zeropar::detail
