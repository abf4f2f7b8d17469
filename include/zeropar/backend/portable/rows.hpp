#pragma once

// Picking rows by a table.

#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// A row counted from 1, so that a cleared table names none.
using RowNumber = std::int32_t;

/// y[row] = the sum of weights[row, term] * x[sources[row, term]], or += with `accumulate`. Null
/// `weights` count as ones.
template <Real T>
struct GatherRows : PerRow {
  using Element = T;
  T* y;
  const T* x;
  const RowNumber* sources;
  const float* weights;
  Index rows, columns;
  Index terms = 1;
  bool accumulate = false;

  std::uintptr_t addresses() const { return address_bits(y, x); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    across.each([&](auto lanes) ZEROPAR_INLINE {
      decltype(lanes.load(x)) sum;
      if (accumulate) sum = lanes.load(y + (row * columns));
      for (Index at = row * terms; at < (row + 1) * terms; ++at) {
        if (sources[at] == 0) continue;
        const float weight = weights != nullptr ? weights[at] : 1.0F;
        sum = sum + (lanes.load(x + ((sources[at] - 1) * columns)) * weight);
      }
      lanes.store(y + (row * columns), sum);
    });
  }

  KernelCost cost() const { return passes<T>(rows * columns, terms + (accumulate ? 2 : 1)); }
};

/// The gradient of those weights: dots[row] = dy[row / terms] . x[sources[row]].
template <Real T>
struct GatheredDots : PerRow {
  using Element = T;
  float* dots;
  const T* dy;
  const T* x;
  const RowNumber* sources;
  Index rows, columns, terms;

  std::uintptr_t addresses() const { return address_bits(dy, x); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index source = sources[row];
    float dot = 0.0F;
    if (source != 0) {
      dot = across.sum([&](auto lanes) ZEROPAR_INLINE {
        return lanes.load(dy + (row / terms * columns)) * lanes.load(x + ((source - 1) * columns));
      });
    }
    if (across.leads()) dots[row] = dot;
  }

  KernelCost cost() const { return passes<T>(rows * columns, 2); }
};

}  // namespace zeropar::detail::kernels
