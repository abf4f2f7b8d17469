#pragma once

#include <algorithm>
#include <concepts>

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::cpu {

template <std::derived_from<PerItem> Kernel>
void compute(Workers& workers, const Kernel& kernel) {
  const Index items = kernel.items();
  workers.parallel_for(ceil_div(items, Kernel::grain), 0, [&](Index task, float*) {
    const Kernel own = kernel;  // a copy that stores cannot alias
    const Index end = std::min(items, (task + 1) * Kernel::grain);
    for (Index item = task * Kernel::grain; item < end; ++item) own(item);
  });
}

template <class Set>
struct AcrossRow {
  Index columns;

  ZEROPAR_INLINE static bool leads() { return true; }

  template <class T>
  ZEROPAR_INLINE static const T* keep(int /*slot*/, const T* row) {
    return row;
  }

  template <class Body>
  ZEROPAR_INLINE void each(const Body& body) const {
    for_lanes(Set{}, {0, columns}, body);
  }

  template <class Term>
  ZEROPAR_INLINE float sum(const Term& term) const {
    Vec<Set> total;
    each([&](auto lanes) ZEROPAR_INLINE { total = total + within(lanes, term(lanes), 0.0F); });
    return total.sum();
  }

  template <class Term>
  ZEROPAR_INLINE float max(const Term& term) const {
    Vec<Set> largest(minus_infinity);
    each([&](auto lanes) ZEROPAR_INLINE {
      largest = maximum(within(lanes, term(lanes), minus_infinity), largest);
    });
    return largest.max();
  }

 private:
  /// `values`, with `neutral` in the lanes past the end of the row.
  template <class Lanes>
  ZEROPAR_INLINE static Vec<Set> within([[maybe_unused]] Lanes lanes, const Vec<Set>& values,
                                        [[maybe_unused]] float neutral) {
    Vec<Set> kept = values;
    if constexpr (std::is_same_v<Lanes, SomeLanes<Set>>) {
      for (int lane = lanes.count; lane < Set::lanes; ++lane) kept.set_lane(lane, neutral);
    }
    return kept;
  }
};

template <std::derived_from<kernels::PerRow> Kernel>
void compute(Workers& workers, const Kernel& kernel) {
  workers.for_rows(kernel.rows, kernel.columns, [kernel]<class Set>(Set, Index row) ZEROPAR_INLINE {
    kernel(row, AcrossRow<Set>{kernel.columns});
  });
}

}  // namespace zeropar::detail::cpu
