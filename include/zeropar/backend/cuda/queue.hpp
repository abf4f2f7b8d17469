#pragma once

#include <cublas_v2.h>

#include <algorithm>
#include <cstddef>
#include <type_traits>
#include <vector>

#include "zeropar/backend/cuda/runtime.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::cuda {

inline void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(call, " failed: ", cublasGetStatusString(status));
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  Index shared_bytes = 0;  // dynamic shared memory
};

/// What a kernel's host side works with: a CUDA stream of the current device, its working memory
/// and its cuBLAS handle.
class Queue {
 public:
  explicit Queue(bool high_priority = false) {
    int device = 0;
    check(cudaGetDevice(&device), "cudaGetDevice");
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device),
          "cudaDeviceGetAttribute");
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                       high_priority ? highest : lowest),
          "cudaStreamCreateWithPriority");
    stream_.reset(stream);
  }

  cudaStream_t stream() const { return stream_.get(); }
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

  /// Uninitialised device memory, 256-byte aligned, for the launches of one kernel struct. It grows
  /// during warm-up; outgrown blocks are kept, since queued work or a graph may still use them.
  template <class T = float>
  T* scratch(Index count) {
    if (const Index bytes = count * bytes_of<T>; bytes > scratch_bytes_ || scratch_.empty()) {
      const Index grown = std::max({bytes, scratch_bytes_ + (scratch_bytes_ / 2), Index{1} << 16});
      scratch_.push_back(allocate(grown));
      scratch_bytes_ = grown;
    }
    return static_cast<T*>(scratch_.back().get());
  }

  /// Created on first use, with its own workspace, so that results repeat bit for bit.
  cublasHandle_t cublas() {
    if (cublas_) return cublas_.get();
    constexpr Index workspace_bytes = Index{32} << 20;
    workspace_ = allocate(workspace_bytes);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "cublasCreate");
    Owned<cublasHandle_t, cublasDestroy> owned(handle);
    check(cublasSetStream(handle, stream()), "cublasSetStream");
    check(cublasSetWorkspace(handle, workspace_.get(), to_size(workspace_bytes)),
          "cublasSetWorkspace");
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
          "cublasSetMathMode");
    cublas_ = std::move(owned);
    return handle;
  }

 private:
  using Memory = Owned<void*, cudaFree>;

  static Memory allocate(Index bytes) {
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, to_size(bytes));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      std::size_t free = 0;
      std::size_t total = 0;
      check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
      fail("out of memory: a kernel needs ", bytes, " bytes of working memory, but the GPU has ",
           free, " of ", total, " free; use a smaller micro-batch");
    }
    check(status, "cudaMalloc");
    return Memory(data);
  }

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  int multiprocessors_ = 0;
  std::vector<Memory> scratch_;
  Index scratch_bytes_ = 0;
  Memory workspace_;
  Owned<cublasHandle_t, cublasDestroy> cublas_;
};

}  // namespace zeropar::detail::cuda
