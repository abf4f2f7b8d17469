// The runtime's calls that choose, describe and connect devices.
#include "runtime/devices.hpp"

#include <cstdio>

#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim {
namespace {

void require_device(const Machine& machine, int device) {
  if (device < 0 || device >= machine.settings.devices) throw Refusal{cudaErrorInvalidDevice};
}

cudaDeviceProp properties_of(const Machine& machine, int device) {
  require_device(machine, device);
  const Settings& settings = machine.settings;
  cudaDeviceProp result{};
  std::snprintf(result.name, sizeof result.name, "Simulated sm_%d GPU",
                settings.compute_capability);
  result.uuid.bytes[0] = static_cast<char>(device + 1);
  result.pciBusID = device + 1;
  result.major = settings.compute_capability / 10;
  result.minor = settings.compute_capability % 10;
  result.totalGlobalMem = settings.memory_bytes;
  result.multiProcessorCount = settings.multiprocessors;
  result.warpSize = 32;
  result.maxThreadsPerBlock = result.maxThreadsDim[0] = result.maxThreadsDim[1] = 1024;
  result.maxThreadsDim[2] = 64;
  result.maxGridSize[0] = 0x7FFFFFFF;
  result.maxGridSize[1] = result.maxGridSize[2] = 65535;
  result.maxThreadsPerMultiProcessor = 2048;
  result.maxBlocksPerMultiProcessor = 32;
  result.regsPerBlock = result.regsPerMultiprocessor = 65536;
  result.sharedMemPerBlock = default_shared_limit;
  result.sharedMemPerBlockOptin = shared_ceiling(settings.compute_capability);
  result.sharedMemPerMultiprocessor = result.sharedMemPerBlockOptin + 1024;
  result.l2CacheSize = 40 << 20;
  result.memoryBusWidth = 5120;
  result.asyncEngineCount = 2;
  result.unifiedAddressing = result.concurrentKernels = result.canMapHostMemory = 1;
  result.memoryPoolsSupported = result.streamPrioritiesSupported = 1;
  return result;
}

int attribute_of(const cudaDeviceProp& device, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return device.major;
    case cudaDevAttrComputeCapabilityMinor: return device.minor;
    case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
    case cudaDevAttrWarpSize: return device.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return device.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return device.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return device.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return device.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return device.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return device.maxGridSize[2];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return device.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return device.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return device.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return device.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return static_cast<int>(device.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(device.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return static_cast<int>(device.sharedMemPerMultiprocessor);
    case cudaDevAttrL2CacheSize: return device.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return device.memoryBusWidth;
    case cudaDevAttrClockRate: return 1'410'000;
    case cudaDevAttrMemoryClockRate: return 1'215'000;
    case cudaDevAttrPciBusId: return device.pciBusID;
    case cudaDevAttrPciDeviceId: return device.pciDeviceID;
    case cudaDevAttrPciDomainId: return device.pciDomainID;
    case cudaDevAttrAsyncEngineCount: return device.asyncEngineCount;
    case cudaDevAttrUnifiedAddressing: return device.unifiedAddressing;
    case cudaDevAttrConcurrentKernels: return device.concurrentKernels;
    case cudaDevAttrCanMapHostMemory: return device.canMapHostMemory;
    case cudaDevAttrMemoryPoolsSupported: return device.memoryPoolsSupported;
    case cudaDevAttrStreamPrioritiesSupported: return device.streamPrioritiesSupported;
    default: reject("the simulator does not know attribute ", static_cast<int>(attribute));
  }
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaGetDeviceCount(int* count) {
  if (count != nullptr) *count = 0;
  return cuda_call(__func__, [&](Machine& machine) { required(count) = machine.settings.devices; });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return static_cast<cudaError_t>(
      guarded_call(__func__, cudaErrorInvalidValue, [&](Machine& machine) {
        const int chosen = machine.settings.driver_version;
        required(version) = !machine.settings.has_driver ? 0
                            : chosen != 0                ? chosen
                                                         : CUDART_VERSION;
      }));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return static_cast<cudaError_t>(guarded_call(
      __func__, cudaErrorInvalidValue, [&](Machine&) { required(version) = CUDART_VERSION; }));
}

cudaError_t cudaGetDevice(int* device) {
  return cuda_call(__func__, [&](Machine&) { required(device) = this_thread().device; });
}

cudaError_t cudaSetDevice(int device) {
  return cuda_call(__func__, [&](Machine& machine) {
    require_device(machine, device);
    this_thread().device = device;
    machine.devices[device].has_context = true;
  });
}

/// The one call of the driver's API. Programs find it with dlsym.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return guarded_call(__func__, cudaErrorInvalidValue, [&](Machine& machine) {
    require_device(machine, device);
    required(flags) = 0;
    required(active) = machine.devices[device].has_context ? 1 : 0;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return cuda_call(
      __func__, [&](Machine& machine) { required(properties) = properties_of(machine, device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cuda_call(__func__, [&](Machine& machine) {
    required(value) = attribute_of(properties_of(machine, device), attribute);
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return cuda_call(__func__, [&](Machine& machine) {
    require_device(machine, device);
    require_device(machine, peer);
    required(can) = device != peer && machine.settings.peer_access ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return cuda_call(__func__, [&](Machine& machine) {
    require_device(machine, peer);
    if (flags != 0) reject("flags must be 0");
    if (peer == this_thread().device)
      reject_as(cudaErrorInvalidDevice, "a device is not its own peer");
    if (!machine.settings.peer_access) throw Refusal{cudaErrorPeerAccessUnsupported};
    std::uint64_t& peers = machine.devices[this_thread().device].peers;
    if (((peers >> peer) & 1) != 0) throw Refusal{cudaErrorPeerAccessAlreadyEnabled};
    peers |= 1ULL << peer;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return cuda_call(__func__, [&](Machine& machine) {
    forbid_device_synchronization_during_capture(this_thread().device);
    machine.inform_host(machine.drain(this_thread().device));
    machine.require_healthy(this_thread().device);
  });
}
