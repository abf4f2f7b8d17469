// Groups, and the calls that communicate.
#include "nccl/group.hpp"

#include <algorithm>

#include "nccl/launch.hpp"

namespace gpusim::nccl {
namespace {

struct Group {
  int depth = 0;
  std::vector<Operation> operations;
  std::vector<CommunicatorPtr> setups;
  ncclResult_t first_error = ncclSuccess;
};

thread_local Group open_group;

void submit_by_device(Machine& machine, const std::vector<Operation>& operations) {
  std::map<int, std::vector<Operation>> by_device;
  for (const Operation& operation : operations)
    by_device[operation.communicator->device].push_back(operation);
  for (auto& [device, launch] : by_device) submit_launch(machine, std::move(launch));
}

void end_group(Machine& machine) {
  const Group group = std::exchange(open_group, {});
  if (group.first_error != ncclSuccess) throw Refusal{group.first_error};
  if (!group.setups.empty()) {
    if (!group.operations.empty())
      reject_as(ncclInvalidUsage, "a group mixes initialisation with communication");
    finish_calls(machine, group.setups);
    return;
  }
  if (std::ranges::all_of(group.operations,
                          [](const Operation& one) { return one.communicator->blocking; })) {
    submit_by_device(machine, group.operations);
    return;
  }
  // A non-blocking call reaches its streams only at the second poll, so an early event misses it.
  const auto finish = [&machine, operations = group.operations, polls = std::make_shared<int>(0)] {
    if (*polls == 2) return true;
    // NCCL's own thread waits for room in the queue, so the call stays in progress meanwhile.
    if (std::ranges::any_of(operations,
                            [&](const Operation& one) { return machine.is_full(*one.stream); })) {
      machine.run_one();
      return false;
    }
    if (++*polls == 2) submit_by_device(machine, operations);
    return *polls == 2;
  };
  for (const Operation& operation : group.operations) operation.communicator->pending = finish;
  throw Refusal{ncclInProgress};
}

ncclResult_t communicate(const char* name, const Signature& signature, const void* input,
                         void* output, ncclComm_t handle, cudaStream_t stream) {
  const ncclResult_t result = nccl_call(name, [&](Machine& machine) {
    const Operation operation{signature, ready_communicator(handle), address_of(input),
                              address_of(output), machine.stream(stream)};
    operation.validate(machine);
    if (operation.stream->is_per_thread && !operation.communicator->blocking) {
      reject("a non-blocking communicator launches from a thread of its own, where ",
             "cudaStreamPerThread is another stream");
    }
    open_group.operations.push_back(operation);
    if (open_group.depth == 0) end_group(machine);
  });
  if (open_group.depth > 0 && open_group.first_error == ncclSuccess)
    open_group.first_error = result;
  return result;
}

}  // namespace

void finish_setup(Machine& machine, const CommunicatorPtr& communicator) {
  open_group.setups.push_back(communicator);
  if (open_group.depth == 0) end_group(machine);
}

}  // namespace gpusim::nccl

using namespace gpusim;
using namespace gpusim::nccl;

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, [](Machine& machine) {
    if (open_group.depth == 0) reject_as(ncclInvalidUsage, "this thread has no open group");
    if (--open_group.depth == 0) end_group(machine);
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::AllReduce, count, type, reduction}, input, output, handle,
                     stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t handle,
                               cudaStream_t stream) {
  return communicate(__func__, {Kind::ReduceScatter, count, type, reduction}, input, output, handle,
                     stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::AllGather, count, type}, input, output, handle, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::Broadcast, count, type, ncclSum, root}, input, output, handle,
                     stream);
}

ncclResult_t ncclReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::Reduce, count, type, reduction, root}, input, output, handle,
                     stream);
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::Send, count, type, ncclSum, peer}, input, nullptr, handle,
                     stream);
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return communicate(__func__, {Kind::Recv, count, type, ncclSum, peer}, nullptr, output, handle,
                     stream);
}
