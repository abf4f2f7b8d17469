#pragma once

#include "zeropar/backend/cuda/sweep.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

template <class T>
__global__ void adamw_kernel(kernels::AdamWUpdate<T> k, SweepOf<float> sweep) {
  if (k.state->skipped != 0) return;
  const math::AdamWFactors factors = k.factors();
  sweep.for_each([&](auto lanes) {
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

template <class T>
void compute(Queue& queue, const kernels::AdamWUpdate<T>& k) {
  launch_sweep(queue, adamw_kernel<T>, k, k.count, k.master, k.mean, k.variance, k.gradient,
               k.rounded);
}

}  // namespace zeropar::detail::cuda
