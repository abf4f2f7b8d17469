#pragma once

// How threads share a matrix when each keeps to one pack of columns and walks down the rows.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "zeropar/backend/cuda/sweep.hpp"

namespace zeropar::detail::cuda {

/// Whether rows of `columns` elements are whole, aligned packs in all the arrays. Null ones pass.
template <int Width, class... Ts>
bool rows_are_packs(Index columns, const Ts*... arrays) {
  return columns % Width == 0 &&
         ((reinterpret_cast<std::uintptr_t>(arrays) % pack_alignment<Ts, Width> == 0) && ...);
}

/// Calls `launch(width)` with the constant `Width` if the rows allow it, and else with 1.
template <int Width, class Launch, class... Ts>
void with_row_width(const Launch& launch, Index columns, const Ts*... arrays) {
  if (rows_are_packs<Width>(columns, arrays...)) {
    launch(std::integral_constant<int, Width>{});
  } else {
    launch(std::integral_constant<int, 1>{});
  }
}

/// The power of two, at most `most`, that covers `packs`.
inline Index threads_across(Index packs, Index most) {
  return static_cast<Index>(std::bit_ceil(to_size(std::min(packs, most))));
}

struct ColumnTiling {
  int threads = sweep_threads;
  int most_across = sweep_threads;
  int blocks_per_multiprocessor = resident_sweep_blocks * 4;
  int least_rows_per_thread = 1;  // to repay what a thread does once

  /// x runs across the packs of a row and y down the rows, in the block and in the grid.
  LaunchShape shape(const Queue& queue, Index rows, Index packs) const {
    constexpr Index most_bands = 65535;
    const Index across = threads_across(packs, most_across);
    const Index down = threads / across;
    const Index strips = ceil_div(packs, across);
    const Index blocks = Index{queue.multiprocessors()} * blocks_per_multiprocessor;
    const Index bands = std::min({ceil_div(rows, down * least_rows_per_thread),
                                  blocks / std::max<Index>(strips, 1), most_bands});
    return {extents(strips, std::max<Index>(bands, 1)), extents(across, down)};
  }
};

/// The first of this thread's columns. It may lie beyond the matrix.
template <int Width>
ZEROPAR_DEVICE Index own_column() {
  return Turns::in_grid().first * Width;
}

ZEROPAR_DEVICE Turns own_rows() {
  return {(Index{blockIdx.y} * blockDim.y) + threadIdx.y, Index{gridDim.y} * blockDim.y};
}

}  // namespace zeropar::detail::cuda
