#pragma once

#include <concepts>
#include <cub/block/block_scan.cuh>

#include "zeropar/backend/cuda/portable.hpp"

namespace zeropar::detail::cuda {

struct ScanningBlock {
  static constexpr int size = 256;

  static ZEROPAR_DEVICE Index member() { return threadIdx.x; }

  static ZEROPAR_DEVICE kernels::Scans::Count count(bool flag) {
    using Scan = cub::BlockScan<int, size, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    kernels::Scans::Count counted{};
    Scan(storage).ExclusiveSum(flag ? 1 : 0, counted.before, counted.all);
    __syncthreads();  // the next call writes the storage again
    return counted;
  }
};

template <class Kernel>
__global__ void __launch_bounds__(ScanningBlock::size) scan_kernel(Kernel kernel, Index items) {
  rows_of_block().until(items, [&](Index item) { kernel.scan(item, ScanningBlock{}); });
}

template <std::derived_from<PerItem> Kernel>
  requires std::derived_from<Kernel, kernels::Scans>
void compute(Queue& queue, const Kernel& kernel) {
  const Index items = kernel.items();
  queue.launch(scan_kernel<Kernel>, {block_per_row(items, 1).grid, ScanningBlock::size}, kernel,
               items);
}

}  // namespace zeropar::detail::cuda
