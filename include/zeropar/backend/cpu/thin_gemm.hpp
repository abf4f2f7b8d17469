#pragma once

// Products whose result has at most eight columns or rows, as those of LoRA at its usual rank have.
// Half of each tile of the built-in GEMM would be padding, and packing the large matrix would take
// as long as the arithmetic. Here it is used where it lies, and only the small one is widened.

#include <algorithm>
#include <array>

#include "zeropar/backend/cpu/blocks.hpp"
#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

inline constexpr Index most_thin = 8;

/// For a small n: dot products of three rows of a with four columns of b at a time.
template <class T, class Out>
void multiply_narrow(Workers& workers, const kernels::Gemm<T, Out>& k) {
  constexpr Index band = 3, group = 4;
  const Rows<float> b{workers.shared().reserve(most_thin * k.k), k.k};
  clear_block(b.from(k.n), most_thin - k.n, k.k);
  if (k.transpose_b) {
    copy_block(workers.isa(), b, Rows<const T>{k.b, k.k}, k.n, k.k);
  } else {
    transpose_block(workers.isa(), b, Rows<const T>{k.b, k.n}, k.k, k.n);
  }
  const Index piece = round_up(ceil_div(Workers::grain, k.k), band);
  workers.for_ranges(k.m, piece, [k, b]<class Set>(Set set, Range rows) ZEROPAR_INLINE {
    for (Index row = rows.begin; row < rows.end; row += band) {
      const Index count = std::min(Index{band}, rows.end - row);
      std::array<const T*, band> a{};
      repeat<band>([&](auto r) ZEROPAR_INLINE {
        a[r] = k.a + ((row + std::min<Index>(r, count - 1)) * k.k);
      });
      for (Index column = 0; column < k.n; column += group) {
        typename Set::Floats dots[band * group];
        repeat<band * group>([&](auto i) ZEROPAR_INLINE { dots[i] = Vec<Set>().v; });
        const Rows<float> own = b.from(column);
        for_lanes(set, {0, k.k}, [&](auto lanes) ZEROPAR_INLINE {
          typename Set::Floats x[band];
          repeat<band>([&](auto r) ZEROPAR_INLINE { x[r] = lanes.load(a[r]).v; });
          repeat<group>([&](auto j) ZEROPAR_INLINE {
            const Vec<Set> part = lanes.load(own[j]);
            repeat<band>([&](auto r) ZEROPAR_INLINE {
              dots[(r * group) + j] =
                  multiply_add(Vec<Set>(x[r]), part, Vec<Set>(dots[(r * group) + j])).v;
            });
          });
        });
        float sums[band * group];
        repeat<band * group>([&](auto i) ZEROPAR_INLINE { sums[i] = Vec<Set>(dots[i]).sum(); });
        for (Index r = 0; r < count; ++r) {
          Out* c = k.c + ((row + r) * k.n) + column;
          for (Index j = 0; j < std::min(Index{group}, k.n - column); ++j)
            c[j] = from_float<Out>(sums[(r * group) + j] + (k.accumulate ? to_float(c[j]) : 0.0F));
        }
      }
    }
  });
}

/// For a transposed a, and a small m or n: a weight's gradient, which sums over the rows of both.
template <class T, class Out>
void multiply_thin_columns(Workers& workers, const kernels::Gemm<T, Out>& k) {
  constexpr Index piece = 96, slab = 32;
  const bool a_is_thin = k.m <= k.n;
  const Index thin = std::min(k.m, k.n), wide = std::max(k.m, k.n);
  const Rows<float> factors{workers.shared().reserve(k.k * most_thin), most_thin};
  clear_block(factors, k.k, most_thin);
  copy_block(workers.isa(), factors, Rows<const T>{a_is_thin ? k.a : k.b, thin}, k.k, thin);
  const Rows<const T> x{a_is_thin ? k.b : k.a, wide};
  workers.for_ranges(wide, piece, [=]<class Set>(Set set, Range columns) ZEROPAR_INLINE {
    float totals[most_thin][piece] = {};
    // A slab of rows stays in the cache while its columns pass.
    for (Index first = 0; first < k.k; first += slab) {
      const Index count = std::min(Index{slab}, k.k - first);
      for (Index r = first + slab; r < std::min(first + (2 * slab), k.k); ++r)
        prefetch(x[r] + columns.begin, columns.size());
      for_lanes(set, {0, columns.size()}, [&](auto lanes) ZEROPAR_INLINE {
        typename Set::Floats sums[most_thin];
        repeat<most_thin>([&](auto i) ZEROPAR_INLINE { sums[i] = lanes.load(&totals[i][0]).v; });
        const T* in = x[first] + columns.begin;
        const float* factor = factors[first];
        for (Index r = 0; r < count; ++r, in += wide, factor += most_thin) {
          const Vec<Set> part = lanes.load(in);
          repeat<most_thin>([&](auto i) ZEROPAR_INLINE {
            sums[i] = multiply_add(factor[i], part, Vec<Set>(sums[i])).v;
          });
        }
        repeat<most_thin>([&](auto i)
                              ZEROPAR_INLINE { lanes.store(&totals[i][0], Vec<Set>(sums[i])); });
      });
    }
    for (Index j = 0; j < thin; ++j) {
      for (Index i = 0; i < columns.size(); ++i) {
        Out& c = k.c[a_is_thin ? (j * wide) + columns.begin + i : ((columns.begin + i) * thin) + j];
        c = from_float<Out>(totals[j][i] + (k.accumulate ? to_float(c) : 0.0F));
      }
    }
  });
}

/// Returns false, with nothing done, unless the product is thin and long enough to gain.
template <class T, class Out>
bool multiply_if_thin(Workers& workers, const kernels::Gemm<T, Out>& k) {
  constexpr Index least_wide = 64;
  if (k.transpose_a) {
    if (k.transpose_b || std::min(k.m, k.n) > most_thin || std::max(k.m, k.n) < least_wide)
      return false;
    multiply_thin_columns(workers, k);
  } else if (k.n <= most_thin && k.k >= least_wide) {
    multiply_narrow(workers, k);
  } else {
    return false;
  }
  return true;
}

}  // namespace zeropar::detail::cpu
