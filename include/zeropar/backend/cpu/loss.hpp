#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

inline void compute(Workers& /*workers*/, const kernels::CountTargets& k) {
  double total = 0.0;
  for (Index row = 0; row < k.targets.rows; ++row) {
    total += static_cast<double>(k.targets.weight(row));
  }
  *k.total += static_cast<float>(total);
}

template <class T>
void compute(Workers& workers, const kernels::SummarizeLogits<T>& k) {
  workers.for_rows(k.targets.rows, k.columns, [k]<class Set>(Set set, Index row) ZEROPAR_INLINE {
    const T* logits = k.logits + (row * k.columns);
    Vec<Set> largest(minus_infinity);
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      largest = maximum(lanes.load(logits, minus_infinity), largest);
    });
    const float max = largest.max();
    // A shard of nothing but -inf sums to zero, where subtracting its maximum would give a NaN.
    const float shift = std::max(max, std::numeric_limits<float>::lowest());
    const kernels::Smoothing smoothing = k.targets.smoothing;
    Vec<Set> sum, all;
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      sum = sum + exponential(lanes.load(logits, minus_infinity) - shift);
      if (smoothing.on_each != 0.0F) all = all + lanes.load(logits);
    });
    const Index label = k.targets.labels[row] - k.first_column;
    const bool is_here = label >= 0 && label < k.columns;
    const float own = is_here ? smoothing.on_label * to_float(logits[label]) : 0.0F;
    k.summaries[row] = {max, sum.sum(), own + (smoothing.on_each * all.sum())};
  });
}

inline void compute(Workers& /*workers*/, const kernels::CrossEntropyForward& k) {
  double total = 0.0;
  for (Index row = 0; row < k.targets.rows; ++row) total += static_cast<double>(k.finish_row(row));
  *k.total += static_cast<float>(total);
}

template <class T>
void compute(Workers& workers, const kernels::CrossEntropyBackward<T>& k) {
  workers.for_rows(k.targets.rows, k.columns, [k](auto set, Index row) ZEROPAR_INLINE {
    const T* logits = k.logits + (row * k.columns);
    T* dlogits = k.dlogits + (row * k.columns);
    const float weight = k.targets.weight(row);
    if (weight == 0.0F) {
      std::fill_n(dlogits, k.columns, T{});
      return;
    }
    const float scale = weight * *k.seed;
    const float log_sum_exp = k.log_sum_exp[row];
    const Index label = k.targets.labels[row] - k.first_column;
    const bool is_here = label >= 0 && label < k.columns;
    const float target = is_here ? to_float(logits[label]) : 0.0F;  // before it is overwritten
    const kernels::Smoothing smoothing = k.targets.smoothing;
    const float pull = smoothing.pull(log_sum_exp) * scale, floor = smoothing.on_each * scale;
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      lanes.store(dlogits, (exponential(lanes.load(logits) - log_sum_exp) * pull) - floor);
    });
    if (is_here) dlogits[label] = from_float<T>(smoothing.at_label(target, log_sum_exp) * scale);
  });
}

}  // namespace zeropar::detail::cpu
