#pragma once

// This header is optional, because it needs a LibTorch with CUDA.

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "zeropar/interop/torch.hpp"

namespace zeropar {

/// Returns options for `attach` that use torch's current stream and its caching allocator.
inline CudaAttachOptions torch_attach_options() {
  namespace caching = c10::cuda::CUDACachingAllocator;
  at::globalContext().lazyInitDevice(at::kCUDA);  // The allocator does not start by itself.
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  const auto allocate = [stream](Index bytes) -> void* {
    try {
      return caching::raw_alloc_with_stream(detail::to_size(bytes), stream);
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;  // The rank then frees what it can, or says what its memory is used for.
    }
  };
  return {.stream = stream,
          .allocator = {allocate, [](void* data, Index) { caching::raw_delete(data); }}};
}

}  // namespace zeropar
