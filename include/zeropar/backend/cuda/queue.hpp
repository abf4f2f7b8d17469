#pragma once

#include <cublasLt.h>

#include <optional>
#include <type_traits>

#include "zeropar/backend/cuda/blas.hpp"
#include "zeropar/backend/cuda/cudnn/session.hpp"
#include "zeropar/backend/cuda/working_memory.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  Index shared_bytes = 0;  // dynamic shared memory
};

/// What a kernel's host side works with: a CUDA stream of the current device, its working memory
/// and its handles of cuBLAS and cuDNN.
class Queue {
 public:
  Queue(Device& device, StreamRole role) : device_(device), scratch_(device), workspace_(device) {
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "cudaGetDevice");
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, ordinal),
          "cudaDeviceGetAttribute");
    if (role == StreamRole::compute && device.loans().stream) {
      stream_ = *device.loans().stream;
      return;
    }
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking,
                                       role == StreamRole::side ? highest : lowest),
          "cudaStreamCreateWithPriority");
    own_stream_.reset(stream_);
  }

  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    if (device_.stuck()) std::ignore = blas_lt_.release();  // Destroying it waits for the device.
  }

  Device& device() const { return device_; }
  cudaStream_t stream() const { return stream_; }
  int multiprocessors() const { return multiprocessors_; }

  bool capturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream(), &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

  /// An empty grid launches nothing. The attribute is set here, beside the launch, because each
  /// translation unit has its own copy of a kernel.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const LaunchShape& shape,
              std::type_identity_t<Parameters>... arguments) const {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
    const void* function = reinterpret_cast<const void*>(kernel);
    if (shape.shared_bytes > 48 * Index{1024}) {
      check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shape.shared_bytes)),
            "cudaFuncSetAttribute");
    }
    void* addresses[] = {static_cast<void*>(&arguments)...};
    check(cudaLaunchKernel(function, shape.grid, shape.block, addresses,
                           to_size(shape.shared_bytes), stream()),
          "a kernel launch");
  }

  /// Uninitialised device memory, 256-byte aligned, for the launches of one kernel struct.
  template <class T = float>
  T* scratch(Index count) {
    return static_cast<T*>(scratch_.at_least(count * bytes_of<T>));
  }

  /// Calls `use(handle)`, whose work then belongs to this stream.
  template <class Use>
  void with_cublas(const Use& use) {
    if (!blas_) {
      const bool own = device_.loans().cublas == nullptr;
      blas_.emplace(device_, stream_, own ? blas_workspace() : nullptr);
    }
    blas_->run(use);
  }

  void* blas_workspace() { return workspace_.at_least(Blas::workspace_bytes); }

  cublasLtHandle_t cublas_lt() {
    if (!blas_lt_) {
      device_.require_fp8();
      cublasLtHandle_t handle = nullptr;
      check(cublasLtCreate(&handle), "cublasLtCreate");
      blas_lt_.reset(handle);
    }
    return blas_lt_.get();
  }

  detail::cudnn::Session& cudnn() { return cudnn_ ? *cudnn_ : cudnn_.emplace(device_, stream_); }

 private:
  Device& device_;
  cudaStream_t stream_ = nullptr;
  Owned<cudaStream_t, cudaStreamDestroy> own_stream_;
  int multiprocessors_ = 0;
  WorkingMemory scratch_;
  WorkingMemory workspace_;  // of cuBLAS
  std::optional<Blas> blas_;
  Owned<cublasLtHandle_t, cublasLtDestroy> blas_lt_;
  std::optional<detail::cudnn::Session> cudnn_;
};

}  // namespace zeropar::detail::cuda
