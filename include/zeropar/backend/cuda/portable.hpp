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

  static ZEROPAR_DEVICE bool leads() { return threadIdx.x == 0; }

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
  const AcrossRow<width> across{packed ? kernel.columns / width : 0, packed ? 0 : kernel.columns};
  queue.launch(per_row_kernel<Kernel, width>,
               block_per_row(kernel.rows, across.packs + across.singles), kernel, across);
}

}  // namespace zeropar::detail::cuda
