#pragma once

// A kernel shows what it stores to a gauge, and all its threads call `finish` at the end.

#include <cstdint>

#include "zeropar/backend/cuda/sweep.hpp"

namespace zeropar::detail::cuda {

struct NoGauge {
  template <int Width>
  ZEROPAR_DEVICE void see(const Vec<Width>& /*values*/) {}
  ZEROPAR_DEVICE void finish() const {}
};

/// Raises *largest to the largest magnitude, once that is rounded to bf16. Magnitudes are in the
/// order of their bits, with the NaNs last, and a maximum does not depend on the atomics' order.
struct LargestGauge {
  float* largest;
  std::uint32_t own = 0;

  template <int Width>
  ZEROPAR_DEVICE void see(const Vec<Width>& values) {
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      const std::uint32_t bits = from_bits<std::uint32_t>(values.values[i]) & 0x7fffffffU;
      own = bits > own ? bits : own;
    }
  }

  /// The block must have whole warps.
  ZEROPAR_DEVICE void finish() const {
    __shared__ std::uint32_t of_block;
    const unsigned thread = (threadIdx.y * blockDim.x) + threadIdx.x;
    if (thread == 0) of_block = 0;
    __syncthreads();
    const std::uint32_t of_warp = __reduce_max_sync(~0U, own);
    if (thread % warp_threads == 0) atomicMax(&of_block, of_warp);
    __syncthreads();
    if (thread == 0)
      atomicMax(reinterpret_cast<unsigned*>(largest), unsigned{bf16_bits(of_block)} << 16);
  }
};

}  // namespace zeropar::detail::cuda
