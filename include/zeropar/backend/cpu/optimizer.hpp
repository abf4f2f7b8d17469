#pragma once

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

template <class T>
void compute(Workers& workers, const kernels::AdamWUpdate<T>& k) {
  if (k.state->skipped != 0) return;
  workers.for_elements(k.count, [k, factors = k.factors()](auto lanes) ZEROPAR_INLINE {
    auto weight = lanes.load(k.master);
    auto mean = lanes.load(k.mean);
    auto variance = lanes.load(k.variance);
    math::adamw(factors, lanes.load(k.gradient), weight, mean, variance);
    lanes.store(k.master, weight);
    lanes.store(k.mean, mean);
    lanes.store(k.variance, variance);
    if (k.rounded != nullptr) lanes.store(k.rounded, weight);
  });
}

}  // namespace zeropar::detail::cpu
