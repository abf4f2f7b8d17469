// The runtime's calls that allocate, free and identify memory.
#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim {
namespace {

using Kind = Allocation::Kind;
using AllocationPtr = std::shared_ptr<Allocation>;

/// Null for an empty request.
AllocationPtr allocate_on_device(Machine& machine, Kind kind, int device, std::size_t bytes,
                                 void** result) {
  required(result) = nullptr;
  machine.require_healthy(device);
  if (bytes == 0) return nullptr;
  std::size_t& in_use = machine.devices[device].bytes_in_use;
  if (bytes > machine.settings.memory_bytes - std::min(in_use, machine.settings.memory_bytes)) {
    throw Refusal{cudaErrorMemoryAllocation};
  }
  AllocationPtr allocation = machine.memory.allocate(kind, device, bytes);
  in_use += bytes;
  ++machine.counters.device_allocations;
  *result = reinterpret_cast<void*>(allocation->base);
  return allocation;
}

AllocationPtr begin_free(Machine& machine, void* pointer) {
  AllocationPtr allocation = machine.memory.find(address_of(pointer));
  if (!allocation || !allocation->on_device() || allocation->base != address_of(pointer)) {
    reject(pointer, " is not the start of a device allocation");
  }
  if (std::exchange(allocation->free_requested, true))
    reject("double free of ", allocation->describe());
  machine.devices[allocation->device].bytes_in_use -= allocation->size;
  return allocation;
}

StreamPtr uncaptured_stream(Machine& machine, cudaStream_t handle) {
  StreamPtr stream = machine.stream(handle);
  if (stream->capture)
    reject_during_capture(*stream->capture, "the simulator has no graph memory nodes");
  return stream;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return cuda_call(__func__, [&](Machine& machine) {
    forbid_unsafe_call_during_capture();
    allocate_on_device(machine, Kind::Device, this_thread().device, bytes, pointer);
  });
}

cudaError_t cudaFree(void* pointer) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (pointer == nullptr) return;
    forbid_unsafe_call_during_capture();
    const AllocationPtr allocation = begin_free(machine, pointer);
    // It may wait for the device, so it does, which can deadlock; it need not, so it orders
    // nothing.
    if (allocation->kind == Kind::Device) machine.drain(allocation->device);
    machine.memory.release(*allocation);
  });
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t bytes, cudaStream_t handle) {
  return cuda_call(__func__, [&](Machine& machine) {
    const StreamPtr stream = uncaptured_stream(machine, handle);
    const AllocationPtr allocation =
        allocate_on_device(machine, Kind::StreamOrdered, stream->device, bytes, pointer);
    if (!allocation) return;
    allocation->state = Allocation::State::Promised;
    Step step = [allocation](Execution& execution) {
      if (allocation->state == Allocation::State::Freed) {
        reject("stream hazard: ", allocation->describe(),
               " was freed first, with no event between them");
      }
      allocation->state = Allocation::State::Live;
      execution.memory.claim(*allocation);
      return true;
    };
    machine.submit(stream, {"cudaMallocAsync", [&] { return step; }});
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t handle) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (pointer == nullptr) return;
    const StreamPtr stream = uncaptured_stream(machine, handle);
    Step step = [&machine, allocation = begin_free(machine, pointer)](Execution& execution) {
      execution.memory.claim(*allocation);
      execution.commit();
      machine.memory.release(*allocation);
      return true;
    };
    machine.submit(stream, {"cudaFreeAsync", [&] { return step; }});
  });
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned /*flags*/) {
  return cuda_call(__func__, [&](Machine& machine) {
    forbid_unsafe_call_during_capture();
    required(pointer) = nullptr;
    if (bytes == 0) return;
    if (bytes > 1ULL << 40) throw Refusal{cudaErrorMemoryAllocation};
    ++machine.counters.host_allocations;
    *pointer = machine.memory.allocate(Kind::Pinned, this_thread().device, bytes)->contents.data();
  });
}

cudaError_t cudaMallocHost(void** pointer, std::size_t bytes) {
  return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void* pointer) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (pointer == nullptr) return;
    forbid_unsafe_call_during_capture();
    const AllocationPtr allocation = machine.memory.find(address_of(pointer));
    if (!allocation || allocation->kind != Kind::Pinned ||
        allocation->base != address_of(pointer)) {
      reject(pointer, " is not the start of a pinned buffer");
    }
    if (!allocation->pending_copies.expired() &&
        machine.devices[allocation->device].poison == cudaSuccess) {
      reject(allocation->describe(), " is freed while an asynchronous copy still needs it");
    }
    machine.memory.release(*allocation);
  });
}

cudaError_t cudaHostGetDevicePointer(void** device_pointer, void* host_pointer,
                                     unsigned /*flags*/) {
  return cuda_call(__func__, [&](Machine& machine) {
    const AllocationPtr allocation = machine.memory.find(address_of(host_pointer));
    if (!allocation || allocation->kind != Kind::Pinned)
      reject(host_pointer, " is not pinned memory");
    required(device_pointer) = host_pointer;
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return cuda_call(__func__, [&](Machine& machine) {
    required(total) = machine.settings.memory_bytes;
    required(free) = *total - std::min(*total, machine.devices[this_thread().device].bytes_in_use);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return cuda_call(__func__, [&](Machine& machine) {
    required(attributes) = {};
    attributes->type = cudaMemoryTypeUnregistered;
    attributes->device = cudaInvalidDeviceId;
    const AllocationPtr allocation = machine.memory.find(address_of(pointer));
    if (!allocation || allocation->free_requested || !allocation->holds(address_of(pointer), 1))
      return;
    attributes->type = allocation->kind == Kind::Pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = allocation->device;
    attributes->devicePointer = const_cast<void*>(pointer);
    if (allocation->kind == Kind::Pinned) attributes->hostPointer = const_cast<void*>(pointer);
  });
}
