// The last error, and the names of the errors that the simulator returns.
#include <utility>

#include "runtime/machine.hpp"

namespace {

struct ErrorText {
  cudaError_t error;
  const char* name;
  const char* description;
};

#define GPUSIM_ERROR(error, description) \
  ErrorText { error, #error, description }
constexpr std::array error_texts{
    GPUSIM_ERROR(cudaSuccess, "no error"),
    GPUSIM_ERROR(cudaErrorInvalidValue, "invalid argument"),
    GPUSIM_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    GPUSIM_ERROR(cudaErrorInvalidConfiguration, "invalid launch configuration"),
    GPUSIM_ERROR(cudaErrorInvalidPitchValue, "invalid pitch"),
    GPUSIM_ERROR(cudaErrorInsufficientDriver, "the CUDA driver is missing or too old"),
    GPUSIM_ERROR(cudaErrorInvalidDeviceFunction, "not a device function"),
    GPUSIM_ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    GPUSIM_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    GPUSIM_ERROR(cudaErrorNoKernelImageForDevice, "no kernel image for this device"),
    GPUSIM_ERROR(cudaErrorPeerAccessUnsupported, "these devices have no peer access"),
    GPUSIM_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    GPUSIM_ERROR(cudaErrorIllegalState, "not possible in the present state"),
    GPUSIM_ERROR(cudaErrorNotReady, "device not ready"),
    GPUSIM_ERROR(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
    GPUSIM_ERROR(cudaErrorLaunchFailure, "the device faulted; gpusim has printed why"),
    GPUSIM_ERROR(cudaErrorStreamCaptureUnsupported, "not permitted while a stream is capturing"),
    GPUSIM_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture"),
    GPUSIM_ERROR(cudaErrorStreamCaptureUnjoined, "the capture has unjoined work"),
    GPUSIM_ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    GPUSIM_ERROR(cudaErrorStreamCaptureWrongThread, "the capture belongs to another thread")};
#undef GPUSIM_ERROR

ErrorText text_of(cudaError_t error) {
  for (const ErrorText& entry : error_texts) {
    if (entry.error == error) return entry;
  }
  return {error, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

using namespace gpusim;

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }

const char* cudaGetErrorString(cudaError_t error) { return text_of(error).description; }

cudaError_t cudaPeekAtLastError() {
  cuda_call(__func__, [](Machine& machine) { machine.require_healthy(this_thread().device); });
  return this_thread().last_error;
}

cudaError_t cudaGetLastError() {
  cudaPeekAtLastError();
  return std::exchange(this_thread().last_error, cudaSuccess);
}
