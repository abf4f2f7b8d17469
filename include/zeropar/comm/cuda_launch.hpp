#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>

#include "zeropar/comm/launch.hpp"
#include "zeropar/comm/nccl.hpp"
#include "zeropar/comm/process.hpp"

namespace zeropar::detail {

/// Under torchrun, mpirun or srun this process is one rank. Otherwise ranks are threads, with a GPU
/// each and NCCL between them, or all on one GPU with `Threads`.
template <>
struct Launcher<Cuda> {
  using Body = std::function<void(Rank<Cuda>&)>;

  static void run(const Mesh& mesh, const LaunchOptions& options, const Body& body) {
    if (const std::optional<ProcessPlace> place = process_place()) {
      run_process(*place, mesh, options, body);
    } else if (mesh.size() == 1 || options.share_device) {
      run_on_threads<Cuda>(mesh, options, body);
    } else {
      run_nccl_threads(mesh, options, body);
    }
  }

 private:
  static ncclUniqueId new_id() {
    ncclUniqueId id{};
    const ncclResult_t status = ncclGetUniqueId(&id);
    require(status == ncclSuccess, "ncclGetUniqueId failed: ", ncclGetErrorString(status));
    return id;
  }

  static void run_nccl_threads(const Mesh& mesh, const LaunchOptions& options, const Body& body) {
    std::once_flag created;
    ncclUniqueId id{};
    const auto connect = [&](ThreadJob& job, Cuda::Device& device, int rank) {
      std::call_once(created, [&] { id = new_id(); });  // after the device has been checked
      return std::make_unique<Nccl>(
          std::make_shared<NcclWatchdog>(job, device, rank, options.deadline), id, rank,
          mesh.size(), &job);
    };
    run_rank_threads<Cuda>(mesh, options, thread_devices(mesh, options), connect, body);
  }

  static void run_process(const ProcessPlace& place, const Mesh& mesh, const LaunchOptions& options,
                          const Body& body) {
    require(place.size == mesh.size(), "the mesh ", mesh, " has ", mesh.size(), " ranks, but ",
            place.size, " processes were started");
    require(!options.rendezvous.empty(), place.size,
            " processes need a path on shared storage to meet at (rendezvous, --rendezvous)");
    require(!options.share_device, "only ranks that are threads can share a GPU, but ", place.size,
            " processes were started");
    const auto connect = [&](ThreadJob& job, Cuda::Device& device, int /*thread*/) {
      const Rendezvous meeting(options.rendezvous, options.deadline);
      ncclUniqueId id{};
      if (place.rank == 0) {
        id = new_id();
        meeting.offer({id.internal, sizeof id.internal}, place.size);
      } else {
        meeting.receive(place.rank).copy(id.internal, sizeof id.internal);
      }
      return std::make_unique<Nccl>(
          std::make_shared<NcclWatchdog>(job, device, place.rank, options.deadline), id, place.rank,
          place.size, nullptr);
    };
    // A scheduler may show each process only its own GPU.
    const bool own_view =
        std::getenv("CUDA_VISIBLE_DEVICES") != nullptr && Cuda::device_count() == 1;
    const int ordinal = own_view ? 0 : place.local_rank;
    run_rank_threads<Cuda>(mesh, options, {DeviceOptions{ordinal, ordinal + 1}}, connect, body);
  }
};

}  // namespace zeropar::detail
