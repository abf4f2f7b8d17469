#pragma once

// Each row of logits finds its own first aligned element, so an odd vocabulary still moves in
// packs.

#include <cfloat>
#include <cmath>
#include <concepts>

#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/reduce.hpp"

namespace zeropar::detail::cuda {

struct TargetWeights {
  kernels::Targets targets;

  Index parallelism() const { return targets.rows; }
  ZEROPAR_DEVICE float own_sum() const {
    float sum = 0.0F;
    Turns::in_grid().until(targets.rows, [&](Index row) { sum += targets.weight(row); });
    return sum;
  }
};

template <std::same_as<kernels::CountTargets> CountTargets>
void compute(Queue& queue, const CountTargets& k) {
  sum_terms(queue, TargetWeights{k.targets}, k.total);
}

/// What to subtract from logits. Logits that are all -inf then sum to zero and not to a NaN.
ZEROPAR_DEVICE float softmax_shift(float largest) { return fmaxf(largest, -FLT_MAX); }

/// One pass: a thread rescales its sum as its maximum grows (Milakov and Gimelshein, 2018).
template <class T>
__global__ void __launch_bounds__(most_row_threads)
    summarize_logits_kernel(kernels::SummarizeLogits<T> k) {
  rows_of_block().until(k.targets.rows, [&](Index row) {
    const T* logits = k.logits + (row * k.columns);
    float largest = -INFINITY;
    float sum = 0.0F, all = 0.0F;
    const kernels::Smoothing smoothing = k.targets.smoothing;
    const auto raise_largest = [&](float raised) {
      sum *= __expf(softmax_shift(largest) - softmax_shift(raised));
      largest = raised;
    };
    const SweepOf<T> sweep(k.columns, logits);
    sweep.template for_each<reduction_batch>(Turns::in_block(), [&](auto lanes) {
      const auto values = lanes.load(logits);
      raise_largest(fmaxf(largest, values.max()));
      sum += exponential(values - softmax_shift(largest)).sum();
      all += values.sum();
    });
    raise_largest(max_across(largest));
    sum = sum_across(sum);
    all = smoothing.on_each != 0.0F ? smoothing.on_each * sum_across(all) : 0.0F;
    if (threadIdx.x != 0) return;
    const Index label = k.targets.labels[row] - k.first_column;
    const bool is_here = label >= 0 && label < k.columns;
    k.summaries[row] = {largest, sum,
                        is_here ? all + (smoothing.on_label * load_one(logits + label)) : all};
  });
}

template <class T>
void compute(Queue& queue, const kernels::SummarizeLogits<T>& k) {
  queue.launch(summarize_logits_kernel<T>, block_per_row(k.targets.rows, k.columns / pack_width<T>),
               k);
}

struct RowLosses {
  kernels::CrossEntropyForward k;

  Index parallelism() const { return k.targets.rows; }
  ZEROPAR_DEVICE float own_sum() const {
    float sum = 0.0F;
    Turns::in_grid().until(k.targets.rows, [&](Index row) { sum += k.finish_row(row); });
    return sum;
  }
};

template <std::same_as<kernels::CrossEntropyForward> CrossEntropyForward>
void compute(Queue& queue, const CrossEntropyForward& k) {
  sum_terms(queue, RowLosses{k}, k.total);
}

template <class T>
__global__ void __launch_bounds__(most_row_threads)
    cross_entropy_backward_kernel(kernels::CrossEntropyBackward<T> k) {
  rows_of_block().until(k.targets.rows, [&](Index row) {
    const T* logits = k.logits + (row * k.columns);
    T* dlogits = k.dlogits + (row * k.columns);
    const SweepOf<T> sweep(k.columns, dlogits, logits);
    const float weight = k.targets.weight(row);
    if (weight == 0.0F) {
      sweep.for_each(Turns::in_block(), [&](auto lanes) { lanes.store(dlogits, 0.0F); });
      return;
    }
    const float scale = weight * *k.seed;
    const float log_sum_exp = k.log_sum_exp[row];
    const Index label = k.targets.labels[row] - k.first_column;

    // One thread reads the label's logit before the sweep can overwrite it, and corrects it after.
    const bool corrects = threadIdx.x == 0 && label >= 0 && label < k.columns;
    const float target = corrects ? load_one(logits + label) : 0.0F;
    __syncthreads();
    const kernels::Smoothing smoothing = k.targets.smoothing;
    const float pull = smoothing.pull(log_sum_exp) * scale, floor = smoothing.on_each * scale;
    sweep.for_each(Turns::in_block(), [&](auto lanes) {
      lanes.store(dlogits, (exponential(lanes.load(logits) - log_sum_exp) * pull) - floor);
    });
    __syncthreads();
    if (corrects) Lanes<1>{label}.store(dlogits, smoothing.at_label(target, log_sum_exp) * scale);
  });
}

template <class T>
void compute(Queue& queue, const kernels::CrossEntropyBackward<T>& k) {
  queue.launch(cross_entropy_backward_kernel<T>,
               block_per_row(k.targets.rows, k.columns / pack_width<T>), k);
}

}  // namespace zeropar::detail::cuda
