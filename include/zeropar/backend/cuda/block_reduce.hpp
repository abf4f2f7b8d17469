#pragma once

// Reductions in a fixed order over the threads of a block that share `threadIdx.y`. `blockDim.x` is
// a multiple of 32 chosen at run time, which rules out CUB's block-wide form. Every thread of the
// block must make the call, and each receives the result.

#include <cub/warp/warp_reduce.cuh>

#include "zeropar/backend/cuda/sweep.hpp"

namespace zeropar::detail::cuda {

template <class Join>
ZEROPAR_DEVICE float reduce_across(float value, Join join) {
  constexpr int most_warps = 32;
  using WarpReduce = cub::WarpReduce<float>;
  __shared__ typename WarpReduce::TempStorage storage[most_warps];
  __shared__ float of_warp[most_warps];

  const unsigned warps = blockDim.x / warp_threads;
  const unsigned first = threadIdx.y * warps;
  const unsigned warp = first + (threadIdx.x / warp_threads);
  value = WarpReduce(storage[warp]).Reduce(value, join);
  if (threadIdx.x % warp_threads == 0) of_warp[warp] = value;
  __syncthreads();
  float result = of_warp[first];
#pragma unroll 4
  for (unsigned w = 1; w < warps; ++w) result = join(result, of_warp[first + w]);
  __syncthreads();  // the next call writes `of_warp` again
  return result;
}

ZEROPAR_DEVICE float sum_across(float value) {
  return reduce_across(value, [](float a, float b) { return a + b; });
}

ZEROPAR_DEVICE float max_across(float value) {
  return reduce_across(value, [](float a, float b) { return fmaxf(a, b); });
}

inline constexpr int most_row_threads = 512;

/// A block for each row, with enough packs to a thread to repay the work done once for the row.
inline LaunchShape block_per_row(Index rows, Index packs) {
  constexpr Index packs_per_thread = 8;
  constexpr Index most_blocks = Index{1} << 30;
  const Index threads = round_up(ceil_div(packs, packs_per_thread), warp_threads);
  return {extents(std::min(rows, most_blocks)),
          extents(std::clamp<Index>(threads, warp_threads, most_row_threads))};
}

ZEROPAR_DEVICE Turns rows_of_block() { return {blockIdx.x, gridDim.x}; }

}  // namespace zeropar::detail::cuda
