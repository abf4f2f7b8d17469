#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "zeropar/backend/backend.hpp"
#include "zeropar/comm/mesh.hpp"
#include "zeropar/core/allocator.hpp"

// What cudaStream_t, cublasHandle_t and ncclComm_t point to, so that this header needs no toolkit.
struct CUstream_st;    // NOLINT(readability-identifier-naming)
struct cublasContext;  // NOLINT(readability-identifier-naming)
struct ncclComm;       // NOLINT(readability-identifier-naming)

namespace zeropar {

/// What a rank borrows beside the NCCL communicator.
struct CudaAttachOptions {
  /// On which the rank computes, in order with the caller's own work there.
  CUstream_st* stream = nullptr;
  /// The default is one of the rank's own.
  cublasContext* cublas = nullptr;
  /// The default is `cudaMalloc`.
  Allocator allocator{};
  /// The default is data parallelism over the whole communicator.
  std::optional<Mesh> mesh{};
  /// How long a collective may take before the rank fails.
  std::chrono::milliseconds deadline = std::chrono::minutes(10);
  /// Called once, on another thread, when the rank fails: the place to call `ncclCommAbort`.
  std::function<void()> on_failure{};
  /// Whose attention kernels run.
  AttentionKernels attention = AttentionKernels::automatic;
};

}  // namespace zeropar
