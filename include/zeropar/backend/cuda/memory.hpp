#pragma once

// Overloads for plain structs are templates too, so a unit holds only the kernels that it runs.

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

inline void compute(Queue& queue, const kernels::Clear& k) {
  if (k.bytes == 0) return;
  check(cudaMemsetAsync(k.data, 0, to_size(k.bytes), queue.stream()), "cudaMemsetAsync");
}

template <int Bytes>
__global__ void copy_rows_kernel(kernels::Copy k) {
  const Index column = own_column<Bytes>();
  if (column >= k.bytes) return;
  auto* to = static_cast<std::byte*>(k.to) + column;
  const auto* from = static_cast<const std::byte*>(k.from) + column;
  own_rows().until(k.rows, [&](Index row) {
    store_pack(to + (row * k.to_pitch), load_pack<Bytes>(from + (row * k.from_pitch)));
  });
}

/// One unbroken run may lie on any device or on the host. Rows with gaps go through a kernel, which
/// has none of cudaMemcpy2D's limits on the pitch, but reaches a peer only with peer access on.
template <std::same_as<kernels::Copy> Copy>
void compute(Queue& queue, const Copy& k) {
  if (k.bytes == 0 || k.rows == 0) return;
  if (k.rows == 1 || (k.to_pitch == k.bytes && k.from_pitch == k.bytes)) {
    check(
        cudaMemcpyAsync(k.to, k.from, to_size(k.rows * k.bytes), cudaMemcpyDefault, queue.stream()),
        "cudaMemcpyAsync");
    return;
  }
  const auto launch = [&](auto kernel, Index bytes) {
    queue.launch(kernel, ColumnTiling{}.shape(queue, k.rows, k.bytes / bytes), k);
  };
  const std::uintptr_t offsets = reinterpret_cast<std::uintptr_t>(k.to) |
                                 reinterpret_cast<std::uintptr_t>(k.from) |
                                 static_cast<std::uintptr_t>(k.bytes | k.to_pitch | k.from_pitch);
  if (offsets % 16 == 0) {
    launch(copy_rows_kernel<16>, 16);
  } else if (offsets % 2 == 0) {
    launch(copy_rows_kernel<2>, 2);
  } else {
    launch(copy_rows_kernel<1>, 1);
  }
}

template <class Fill>
__global__ void fill_kernel(Fill k, SweepOf<float> sweep) {
  sweep.for_each([&](auto lanes) { lanes.store(k.data, k.value); });
}

template <std::same_as<kernels::Fill> Fill>
void compute(Queue& queue, const Fill& k) {
  launch_sweep(queue, fill_kernel<Fill>, k, k.count, k.data);
}

/// A tile passes through shared memory, so that both its loads and its stores run along rows.
template <class T>
__global__ void transpose_kernel(kernels::Transpose<T> k, Index tiles) {
  constexpr int side = warp_threads;
  __shared__ T held[side][side + (4 / sizeof(T))];  // the spare word moves each row to other banks
  const unsigned lane = threadIdx.x;
  Turns{blockIdx.x, gridDim.x}.until(tiles, [&](Index number) {
    const auto tile = k.tile(number, side);
    for (unsigned row = threadIdx.y; row < tile.rows && lane < tile.columns; row += blockDim.y)
      held[row][lane] = tile.from[(row * tile.from_pitch) + lane];
    __syncthreads();
    for (unsigned row = threadIdx.y; row < tile.columns && lane < tile.rows; row += blockDim.y)
      tile.to[(row * tile.to_pitch) + lane] = held[lane][row];
    __syncthreads();
  });
}

template <class T>
void compute(Queue& queue, const kernels::Transpose<T>& k) {
  const Index tiles = k.tiles(warp_threads);
  const dim3 grid = sweep_shape(queue, tiles * sweep_threads).grid;
  queue.launch(transpose_kernel<T>, {grid, extents(warp_threads, sweep_threads / warp_threads)}, k,
               tiles);
}

/// Bound by the generator's arithmetic, so packs would gain nothing.
template <class Initialize>
__global__ void initialize_kernel(Initialize k) {
  Turns::in_grid().until(k.count, [&](Index i) { k.data[i] = k.value(i); });
}

template <std::same_as<kernels::Initialize> Initialize>
void compute(Queue& queue, const Initialize& k) {
  queue.launch(initialize_kernel<Initialize>, sweep_shape(queue, k.count), k);
}

}  // namespace zeropar::detail::cuda
