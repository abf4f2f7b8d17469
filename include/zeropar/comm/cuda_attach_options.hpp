#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "zeropar/backend/backend.hpp"
#include "zeropar/comm/mesh.hpp"
#include "zeropar/core/allocator.hpp"

// These are the types that cudaStream_t, cublasHandle_t and ncclComm_t point to. Declaring them
// here keeps this header independent of the CUDA toolkit.
struct CUstream_st;    // NOLINT(readability-identifier-naming)
struct cublasContext;  // NOLINT(readability-identifier-naming)
struct ncclComm;       // NOLINT(readability-identifier-naming)

namespace zeropar {

/// The options of `attach` for an NCCL communicator.
struct CudaAttachOptions {
  /// The stream on which the rank computes. Its work is ordered with your own work on that stream.
  CUstream_st* stream = nullptr;
  /// A cuBLAS handle to borrow. By default the rank creates its own.
  cublasContext* cublas = nullptr;
  /// The allocator of device memory. The default is `cudaMalloc`.
  Allocator allocator{};
  /// The default is data parallelism over the whole communicator.
  std::optional<Mesh> mesh{};
  /// How long a collective may take before the rank fails.
  std::chrono::milliseconds deadline = std::chrono::minutes(10);
  /// The rank calls this once, on another thread, when it fails. Call `ncclCommAbort` from it.
  std::function<void()> on_failure{};
  /// Chooses which implementation of attention runs.
  AttentionKernels attention = AttentionKernels::automatic;
};

}  // namespace zeropar
