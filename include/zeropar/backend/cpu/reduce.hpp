#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

/// The sum of `term(lanes)` over `count` elements. Short fp32 runs are joined in fp64.
template <class Term>
float sum_of(Workers& workers, Index count, const Term& term) {
  constexpr Index piece = 4096;
  const Index pieces = ceil_div(count, piece);
  float* partial = workers.shared().reserve(pieces);
  workers.for_ranges(count, piece, [&]<class Set>(Set set, Range range) ZEROPAR_INLINE {
    Vec<Set> sum;
    for_lanes(set, range, [&](auto lanes) ZEROPAR_INLINE { sum = sum + term(lanes); });
    partial[range.begin / piece] = sum.sum();
  });
  double total = 0.0;
  for (Index p = 0; p < pieces; ++p) total += static_cast<double>(partial[p]);
  return static_cast<float>(total);
}

/// The largest of the magnitudes `term(lanes)` over `count` elements, or a NaN among them.
template <class Term>
float largest_of(Workers& workers, Index count, const Term& term) {
  const Index pieces = ceil_div(count, Workers::grain);
  float* partial = workers.shared().reserve(pieces);
  workers.for_ranges(count, Workers::grain, [&]<class Set>(Set set, Range range) ZEROPAR_INLINE {
    Vec<Set> largest;
    for_lanes(set, range,
              [&](auto lanes) ZEROPAR_INLINE { largest = larger_magnitude(largest, term(lanes)); });
    float own = 0.0F;
    for (int i = 0; i < Set::lanes; ++i) own = kernels::larger(largest.lane(i), own);
    partial[range.begin / Workers::grain] = own;
  });
  return std::accumulate(partial, partial + pieces, 0.0F, kernels::larger);
}

/// Column sums taken in bands of rows: each band is one task and owns one row of partial sums.
class BandedSums {
 public:
  BandedSums(Workers& workers, Index rows, Index columns)
      : workers_(workers),
        columns_(columns),
        band_rows_(std::max<Index>(32, ceil_div(rows, 128))),
        bands_(ceil_div(rows, band_rows_)),
        partial_(workers.shared().reserve(bands_ * columns)) {
    std::fill_n(partial_, bands_ * columns, 0.0F);
  }

  Index band_rows() const { return band_rows_; }
  float* partial(Range band) const { return partial_ + (band.begin / band_rows_ * columns_); }

  void finish(float* sums, bool accumulate) const {
    workers_.for_elements(columns_, [*this, sums, accumulate](auto lanes) ZEROPAR_INLINE {
      decltype(lanes.load(sums)) sum;
      for (Index band = 0; band < bands_; ++band) {
        sum = sum + lanes.load(partial_ + (band * columns_));
      }
      lanes.store(sums, accumulate ? lanes.load(sums) + sum : sum);
    });
  }

 private:
  Workers& workers_;
  Index columns_, band_rows_, bands_;
  float* partial_;
};

template <class T>
void compute(Workers& workers, const kernels::ColumnSum<T>& k) {
  const auto product = [k](auto lanes, Index offset) ZEROPAR_INLINE {
    const auto a = lanes.load(k.a + offset);
    return k.b != nullptr ? a * lanes.load(k.b + offset) : a;
  };
  if (k.columns == 1) {
    const float sum =
        sum_of(workers, k.rows, [&](auto lanes) ZEROPAR_INLINE { return product(lanes, 0); });
    *k.sums = k.accumulate ? *k.sums + sum : sum;
    return;
  }
  const BandedSums sums(workers, k.rows, k.columns);
  workers.for_ranges(k.rows, sums.band_rows(), [&](auto set, Range band) ZEROPAR_INLINE {
    float* partial = sums.partial(band);
    for (Index row = band.begin; row < band.end; ++row) {
      for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
        lanes.store(partial, lanes.load(partial) + product(lanes, row * k.columns));
      });
    }
  });
  sums.finish(k.sums, k.accumulate);
}

/// A task walks down a strip of columns, whose results so far stay in the cache.
template <class T>
void compute(Workers& workers, const kernels::ReduceColumns<T>& all) {
  constexpr Index strip = 2048;
  const Index strips = ceil_div(all.inner, strip);
  workers.parallel_for(all.outer * strips, strip, [&](Index task, float* so_far) {
    vectorized(workers.isa(), [&](auto set) ZEROPAR_INLINE {
      const kernels::ReduceColumns<T> k = all;
      const Index outer = task / strips, first = task % strips * strip;
      const Range columns{0, std::min(strip, k.inner - first)};
      std::fill_n(so_far, columns.end, k.neutral());
      for (Index row = outer * k.extent; row < (outer + 1) * k.extent; ++row) {
        for_lanes(set, columns, [&](auto lanes) ZEROPAR_INLINE {
          lanes.store(so_far,
                      k.join(lanes.load(so_far), lanes.load(k.x + (row * k.inner) + first)));
        });
      }
      for_lanes(set, columns, [&](auto lanes) ZEROPAR_INLINE {
        lanes.store(k.y + (outer * k.inner) + first, lanes.load(so_far) * k.scale);
      });
    });
  });
}

template <class T>
void compute(Workers& workers, const kernels::Total<T>& k) {
  *k.total += sum_of(workers, k.count, [k](auto lanes) ZEROPAR_INLINE { return lanes.load(k.x); });
}

template <class T>
void compute(Workers& workers, const kernels::SquaredDistance<T>& k) {
  *k.total += sum_of(workers, k.count, [k](auto lanes) ZEROPAR_INLINE {
    auto difference = lanes.load(k.x);
    if (k.target != nullptr) difference = difference - lanes.load(k.target);
    return difference * difference;
  });
}

template <class T>
void compute(Workers& workers, const kernels::NormPart<T>& k) {
  const auto unscaled = [x = k.x, factor = 1.0F / *k.scale](auto lanes)
                            ZEROPAR_INLINE { return magnitude(lanes.load(x) * factor); };
  if (std::isinf(k.order)) {
    *k.total = kernels::larger(largest_of(workers, k.count, unscaled), *k.total);
    return;
  }
  *k.total += sum_of(workers, k.count, [unscaled, order = k.order](auto lanes) ZEROPAR_INLINE {
    return math::power(unscaled(lanes), order);
  });
}

}  // namespace zeropar::detail::cpu
