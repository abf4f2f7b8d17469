#pragma once

#include <cmath>

#include "zeropar/backend/cpu/reduce.hpp"

namespace zeropar::detail::cpu {

template <class T>
void compute(Workers& workers, const kernels::RmsNormForward<T>& k) {
  workers.for_rows(k.rows, k.columns, [k]<class Set>(Set set, Index row) ZEROPAR_INLINE {
    const Index start = row * k.columns;
    const T* x = (k.residual != nullptr ? k.sum : k.x) + start;
    Vec<Set> squares;
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      if (k.residual != nullptr) {
        lanes.store(k.sum + start, lanes.load(k.x + start) + lanes.load(k.residual + start));
      }
      const auto value = lanes.load(x);
      squares = multiply_add(value, value, squares);
    });
    const float inverse =
        1.0F / std::sqrt((squares.sum() / static_cast<float>(k.columns)) + k.epsilon);
    k.inverse_rms[row] = inverse;
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      lanes.store(k.y + start, lanes.load(x) * inverse * (lanes.load(k.weight) + k.offset));
    });
  });
}

/// With n = x * inverse_rms and g = dy * weight: dx = (g - n * mean(g * n)) * inverse_rms.
template <class T>
void compute(Workers& workers, const kernels::RmsNormBackward<T>& kernel) {
  const BandedSums sums(workers, kernel.rows, kernel.columns);
  const auto run_band = [&]<class Set>(Set set, Range band) ZEROPAR_INLINE {
    const auto k = kernel;
    float* dweight = sums.partial(band);
    for (Index row = band.begin; row < band.end; ++row) {
      const Index start = row * k.columns;
      const float inverse = k.inverse_rms[row];
      Vec<Set> overlap;
      for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
        const auto product = lanes.load(k.dy + start) * lanes.load(k.x + start) * inverse;
        overlap = multiply_add(product, (lanes.load(k.weight) + k.offset), overlap);
        lanes.store(dweight, lanes.load(dweight) + product);
      });
      if (k.dx == nullptr) continue;
      const float pull = overlap.sum() / static_cast<float>(k.columns) * inverse;
      for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
        const auto scaled = lanes.load(k.dy + start) * (lanes.load(k.weight) + k.offset);
        const auto dx = (scaled - (lanes.load(k.x + start) * pull)) * inverse;
        lanes.store(k.dx + start, k.accumulate_dx ? dx + lanes.load(k.dx + start) : dx);
      });
    }
  };
  workers.for_ranges(kernel.rows, sums.band_rows(), run_band);
  if (kernel.dweight != nullptr) sums.finish(kernel.dweight, kernel.accumulate_dweight);
}

}  // namespace zeropar::detail::cpu
