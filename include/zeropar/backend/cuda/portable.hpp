#pragma once

#include <concepts>

#include "zeropar/backend/cuda/block_reduce.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::cuda {

template <class Kernel>
__global__ void __launch_bounds__(sweep_threads) per_item_kernel(Kernel kernel, Index items) {
  Turns::in_grid().until(items, [&](Index item) { kernel(item); });
}

template <std::derived_from<PerItem> Kernel>
void compute(Queue& queue, const Kernel& kernel) {
  queue.launch(per_item_kernel<Kernel>, sweep_shape(queue, kernel.items()), kernel, kernel.items());
}

/// A row is all aligned packs, or all single elements.
template <int Width>
struct AcrossRow {
  Index packs, singles;
  Index slot_bytes = 0;  // of shared memory, for each kept row; 0 if they do not fit

  static ZEROPAR_DEVICE bool leads() { return threadIdx.x == 0; }

  /// Each thread reads back only what it has written, so this needs no barrier.
  template <class T>
  ZEROPAR_DEVICE const T* keep(int slot, const T* row) const {
    if (slot_bytes == 0) return row;
    extern __shared__ uint4 kept_rows[];
    T* copy = reinterpret_cast<T*>(kept_rows + (slot * slot_bytes / 16));
    each([&]<int Count>(Lanes<Count> lanes) {
      *reinterpret_cast<Pack<T, Count>*>(copy + lanes.first) = load_pack<Count>(row + lanes.first);
    });
    return copy;
  }

  template <class Body>
  ZEROPAR_DEVICE void each(const Body& body) const {
    Turns::in_block().until(packs, [&](Index pack) { body(Lanes<Width>{pack * Width}); });
    Turns::in_block().until(singles, [&](Index column) { body(Lanes<1>{column}); });
  }

  template <class Term>
  ZEROPAR_DEVICE float sum(const Term& term) const {
    float own = 0.0F;
    each([&](auto lanes) { own += term(lanes).sum(); });
    return sum_across(own);
  }

  template <class Term>
  ZEROPAR_DEVICE float max(const Term& term) const {
    float own = -INFINITY;
    each([&](auto lanes) { own = fmaxf(own, term(lanes).max()); });
    return max_across(own);
  }
};

template <class Kernel, int Width>
__global__ void __launch_bounds__(most_row_threads)
    per_row_kernel(Kernel kernel, AcrossRow<Width> across) {
  rows_of_block().until(kernel.rows, [&](Index row) { kernel(row, across); });
}

template <std::derived_from<kernels::PerRow> Kernel>
void compute(Queue& queue, const Kernel& kernel) {
  constexpr int width = pack_width<typename Kernel::Element>;
  const bool packed = kernel.columns % width == 0 && kernel.addresses() % 16 == 0;
  AcrossRow<width> across{packed ? kernel.columns / width : 0, packed ? 0 : kernel.columns};
  LaunchShape shape = block_per_row(kernel.rows, across.packs + across.singles);
  if constexpr (requires { kernel.kept_rows(); }) {
    constexpr Index room = Index{44} << 10;  // beside the reductions', within the default 48 KiB
    const Index bytes = round_up(kernel.columns * bytes_of<typename Kernel::Element>, 16);
    across.slot_bytes = kernel.kept_rows() * bytes <= room ? bytes : 0;
    shape.shared_bytes = kernel.kept_rows() * across.slot_bytes;
  }
  queue.launch(per_row_kernel<Kernel, width>, shape, kernel, across);
}

}  // namespace zeropar::detail::cuda
