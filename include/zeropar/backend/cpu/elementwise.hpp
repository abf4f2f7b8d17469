#pragma once

#include <algorithm>

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

template <kernels::Sweeps Kernel>
void compute(Workers& workers, const Kernel& k) {
  if (!kernels::is_idle(k)) workers.for_elements(k.count, k);
}

template <class T>
void compute(Workers& workers, const kernels::AddMany<T>& k) {
  workers.for_elements(k.count, [y = k.y, x = &k.x[0], n = k.summands](auto lanes) ZEROPAR_INLINE {
    auto sum = lanes.load(x[0]);
    for (int s = 1; s < n; ++s) sum = sum + lanes.load(x[s]);
    lanes.store(y, sum);
  });
}

/// Some columns of one row. Everything is copied first, so that the stores cannot alias it.
template <class Set, kernels::Maps Kernel>
ZEROPAR_INLINE inline void map_row(const Kernel& k, Index row, Range columns) {
  using T = typename Kernel::Element;
  Index starts[Kernel::inputs + 1];
  k.layout.locate(row, starts);
  T* out[Kernel::outputs];
  const T* in[Kernel::inputs];
  Vec<Set> fixed[Kernel::inputs];
  repeat<Kernel::outputs>([&](auto i) ZEROPAR_INLINE {
    out[i] = k.out[i] != nullptr ? k.out[i] + starts[0] : nullptr;
  });
  repeat<Kernel::inputs>([&](auto i) ZEROPAR_INLINE {
    in[i] = k.in[i] != nullptr ? k.in[i] + starts[i + 1] : nullptr;
    const bool repeats = in[i] != nullptr && k.layout.repeats[i + 1];
    fixed[i] = repeats ? to_float(*std::exchange(in[i], nullptr)) : k.constants[i];
  });
  const auto function = k.function;
  for_lanes(Set{}, columns, [&](auto lanes) ZEROPAR_INLINE {
    Vec<Set> x[Kernel::inputs], y[Kernel::outputs];
    repeat<Kernel::inputs>([&](auto i) ZEROPAR_INLINE {
      x[i] = fixed[i];
      if (in[i] != nullptr) x[i] = lanes.load(in[i]);
    });
    Kernel::apply(function, y, x);
    repeat<Kernel::outputs>([&](auto i) ZEROPAR_INLINE {
      if (out[i] != nullptr) lanes.store(out[i], y[i]);
    });
  });
}

/// A task takes several short rows, or a piece of a long one.
template <kernels::Maps Kernel>
void compute(Workers& workers, const Kernel& k) {
  const Index columns = k.layout.columns;
  if (columns == 0) return;
  const Index pieces = ceil_div(columns, Workers::grain);
  const auto work = [&]<class Set>(Set, Range range) ZEROPAR_INLINE {
    for (Index unit = range.begin; unit < range.end; ++unit) {
      const Index row = pieces == 1 ? unit : unit / pieces;
      const Index first = (unit - (row * pieces)) * Workers::grain;
      map_row<Set>(k, row, {first, std::min(columns, first + Workers::grain)});
    }
  };
  workers.for_ranges(k.layout.rows * pieces, ceil_div(Workers::grain, columns), work);
}

}  // namespace zeropar::detail::cpu
