// The calls that create, inspect and end communicators.
#include <string_view>
#include <thread>

#include "nccl/group.hpp"
#include "runtime/capture.hpp"

namespace gpusim::nccl {
namespace {

bool wants_blocking(const ncclConfig_t* config, bool inherited) {
  if (config == nullptr) return inherited;
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  if (config->magic != initial.magic)
    reject("the config does not start from NCCL_CONFIG_INITIALIZER");
  if (config->blocking == 0 && simulated_version() / 100 == 226)
    reject_as(ncclInvalidUsage, "NCCL 2.26 can hang at random in non-blocking mode");
  // Only a null config inherits. One that leaves the field unset gets the default.
  return config->blocking != 0;
}

std::string id_text(const ncclUniqueId& id) {
  std::string result(id.internal, strnlen(id.internal, sizeof id.internal));
  constexpr std::string_view prefix = "gpusim-nccl-";
  if (!result.starts_with(prefix) ||
      result.find_first_not_of("0123456789-", prefix.size()) != std::string::npos) {
    reject("the id did not come from ncclGetUniqueId");
  }
  return result;
}

/// Returns true once the communicator's operations have finished, running some work meanwhile.
std::function<bool()> flush_of(Machine& machine, Communicator& communicator) {
  return [&machine, &communicator] {
    if (communicator.outstanding > 0) machine.run_one();
    return communicator.outstanding == 0;
  };
}

void close(ncclComm_t handle, Communicator& communicator, bool failed) {
  communicator.closed = true;
  communicator.pending = nullptr;
  if (failed) communicator.error = ncclInvalidUsage;  // for a thread that still waits in a call
  communicator.mailbox.close();
  communicators().erase(handle);
}

}  // namespace
}  // namespace gpusim::nccl

using namespace gpusim;
using namespace gpusim::nccl;

void gpusim::inject_nccl_error(int device) {
  const std::lock_guard lock(Machine::instance().mutex);
  last_error_text() = "an injected failure of a remote rank";
  for (const auto& [handle, communicator] : communicators()) {
    if (communicator->device != device) continue;
    communicator->stalled = true;
    if (simulated_version() >= NCCL_VERSION(2, 19, 0)) communicator->error = ncclRemoteError;
  }
}

void gpusim::stall_nccl(int device) {
  const std::lock_guard lock(Machine::instance().mutex);
  for (const auto& [handle, communicator] : communicators()) {
    if (communicator->device == device) communicator->stalled = true;
  }
}

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call(__func__, [&](Machine&) { required(version) = simulated_version(); });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&](Machine&) {
    required(id) = {};
    new_communicator_id().copy(id->internal, sizeof id->internal - 1);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call(__func__, [&](Machine& machine) {
    required(handle) = nullptr;
    if (!machine.settings.has_driver || machine.settings.devices == 0)
      throw Refusal{ncclUnhandledCudaError};
    if (rank < 0 || rank >= size) reject("rank ", rank, " is outside a communicator of ", size);
    forbid_unsafe_call_during_capture();
    const CommunicatorPtr communicator =
        begin_init(id_text(id), rank, size, this_thread().device, wants_blocking(config, true));
    *handle = register_communicator(communicator);
    try {
      finish_setup(machine, communicator);
    } catch (...) {
      // Only a non-blocking init leaves a handle behind when it does not succeed.
      if (communicator->blocking) close(std::exchange(*handle, nullptr), *communicator, false);
      throw;
    }
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return nccl_call(__func__, [&](Machine& machine) {
    required(child) = nullptr;
    if (color < 0 && color != NCCL_SPLIT_NOCOLOR) reject("the colour is ", color);
    forbid_unsafe_call_during_capture();
    const CommunicatorPtr parent = ready_communicator(handle);
    begin_split(parent, color, key, wants_blocking(config, parent->blocking), child);
    try {
      finish_setup(machine, parent);
    } catch (const Refusal& refusal) {
      // Like NCCL's, a non-blocking split reports success at once; only the parent's state tells.
      if (refusal.status != ncclInProgress) throw;
    }
  });
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* count) {
  return nccl_call(__func__,
                   [&](Machine&) { required(count) = ready_communicator(handle)->size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  return nccl_call(__func__, [&](Machine&) { required(rank) = ready_communicator(handle)->rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* device) {
  return nccl_call(__func__,
                   [&](Machine&) { required(device) = ready_communicator(handle)->device; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return nccl_call(__func__,
                   [&](Machine&) { required(state) = poll_state(*find_communicator(handle)); });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return nccl_call(__func__, [&](Machine& machine) {
    const CommunicatorPtr communicator = ready_communicator(handle);
    communicator->finalized = true;
    communicator->pending = flush_of(machine, *communicator);
    finish_setup(machine, communicator);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return nccl_call(__func__, [&](Machine& machine) {
    if (handle == nullptr) return;
    const CommunicatorPtr communicator = find_communicator(handle);
    if (communicator->error != ncclSuccess)
      reject_as(ncclInvalidUsage, "a failed communicator needs ncclCommAbort");
    if (communicator->pending) reject_as(ncclInvalidUsage, "an earlier call is still in progress");
    if (communicator->graph_share.use_count() > 1) {
      reject_as(ncclInvalidUsage,
                "a graph that captured the communicator still exists: destroy it first");
    }
    machine.wait_until([&] { return communicator->outstanding == 0; });
    close(handle, *communicator, false);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  bool hangs = false;
  const ncclResult_t status = nccl_call(__func__, [&](Machine& machine) {
    if (handle == nullptr) return;
    const CommunicatorPtr communicator = find_communicator(handle);
    hangs = machine.settings.nccl_abort_hangs ||
            (communicator->stalled && simulated_version() == NCCL_VERSION(2, 25, 1));
    if (!hangs) close(handle, *communicator, true);
    if (this_thread().device != communicator->device) {
      reject_as(ncclInvalidUsage, "the communicator is on device ", communicator->device,
                ", but NCCL would open a context on the current device, ", this_thread().device);
    }
  });
  if (!hangs) return status;
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled CUDA error";
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "a remote process exited or the network failed";
    case ncclInProgress: return "operation in progress";
    default: return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  thread_local std::string copy;
  const std::lock_guard lock(Machine::instance().mutex);
  copy = last_error_text();
  return copy.c_str();
}
