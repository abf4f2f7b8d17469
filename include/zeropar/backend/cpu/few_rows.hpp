#pragma once

// Products of a few rows with a weight, as in generation. They take as long as reading the weight
// does, so it is read once, where it lies, and never packed.

#include <algorithm>
#include <array>

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

template <class T, class Out>
bool has_few_rows(const kernels::Gemm<T, Out>& k) {
  return k.m <= 4 && !k.transpose_a && k.transpose_b;
}

/// Needs `has_few_rows`, and n and k above zero.
template <class T, class Out>
void multiply_few_rows(Workers& workers, const kernels::Gemm<T, Out>& k) {
  // So many rows of the weight are read side by side, which keeps more loads in flight.
  constexpr Index streams = 4;
  const Index piece = round_up(ceil_div(Workers::grain, k.k), streams);
  workers.for_ranges(k.n, piece, [k]<class Set>(Set set, Range columns) ZEROPAR_INLINE {
    for (Index column = columns.begin; column < columns.end; column += streams) {
      const Index count = std::min(Index{streams}, columns.end - column);
      std::array<const T*, streams> b{};
      repeat<streams>([&](auto s) ZEROPAR_INLINE {
        b[s] = k.b + ((column + std::min<Index>(s, count - 1)) * k.k);
      });
      for (Index row = 0; row < k.m; ++row) {
        std::array<Vec<Set>, streams> dots;
        for_lanes(set, {0, k.k}, [&](auto lanes) ZEROPAR_INLINE {
          const Vec<Set> a = lanes.load(k.a + (row * k.k));
          repeat<streams>(
              [&](auto s) ZEROPAR_INLINE { dots[s] = multiply_add(a, lanes.load(b[s]), dots[s]); });
        });
        Out* c = k.c + (row * k.n) + column;
        repeat<streams>([&](auto s) ZEROPAR_INLINE {
          if (s < count)
            c[s] = from_float<Out>(dots[s].sum() + (k.accumulate ? to_float(c[s]) : 0.0F));
        });
      }
    }
  });
}

}  // namespace zeropar::detail::cpu
