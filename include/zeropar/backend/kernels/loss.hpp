#pragma once

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/kernels/sweeps.hpp"
#include "zeropar/backend/math.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// A row's loss is lse + z lse^2 - on_label * the label's logit - on_each * the sum of all logits,
/// where lse is their log-sum-exp.
struct Smoothing {
  float on_label = 1.0F, on_each = 0.0F, z = 0.0F;

  /// What the gradient multiplies the softmax by.
  ZEROPAR_HOST_DEVICE float pull(float log_sum_exp) const {
    return 1.0F + (2.0F * z * log_sum_exp);
  }

  /// The gradient of the label's logit. Without smoothing, it stays exact as the softmax nears 1.
  ZEROPAR_HOST_DEVICE float at_label(float logit, float log_sum_exp) const {
    const float factor = pull(log_sum_exp);
    return (expm1f(logit - log_sum_exp) * factor) + ((factor - on_label) - on_each);
  }
};

/// A row weighs 0 if its label is ignored, else its entry in `mask`, or 1 with no mask.
struct Targets {
  const Token* labels;
  const float* mask;
  Index rows;
  Smoothing smoothing{};

  ZEROPAR_HOST_DEVICE float weight(Index row) const {
    return labels[row] == ignored_label ? 0.0F : mask != nullptr ? mask[row] : 1.0F;
  }
};

/// *total += the weights of all rows.
struct CountTargets {
  float* total;
  Targets targets;

  KernelCost cost() const { return passes<Token>(targets.rows, 1); }
};

/// What a softmax needs from one row of one vocabulary shard. An empty shard has {-inf, 0, 0}.
struct RowSummary {
  float max;
  float sum;     // of exp(logit - max)
  float target;  // this shard's part of what `Smoothing` subtracts
};

/// `logits` is [targets.rows, columns] and starts at vocabulary entry `first_column`.
template <Real T>
struct SummarizeLogits {
  RowSummary* summaries;
  const T* logits;
  Targets targets;
  Index columns, first_column;

  KernelCost cost() const { return passes<T>(targets.rows * columns, 1, 1); }
};

/// Joins the shards: *total += the weighted cross-entropy of all rows.
struct CrossEntropyForward {
  float* total;
  float* log_sum_exp;           // [rows]
  const RowSummary* summaries;  // [shards, rows]
  Index shards;
  Targets targets;
  float* log_probabilities = nullptr;  // [rows]: of each label, or 0 if it is ignored

  /// Stores the row's log-sum-exp and returns its weighted loss.
  ZEROPAR_HOST_DEVICE float finish_row(Index row) const {
    float max = summaries[row].max;
    for (Index s = 1; s < shards; ++s) max = fmaxf(max, summaries[(s * targets.rows) + row].max);
    float sum = 0.0F;
    float target = 0.0F;
    for (Index s = 0; s < shards; ++s) {
      const RowSummary part = summaries[(s * targets.rows) + row];
      sum += part.sum * expf(part.max - max);
      target += part.target;
    }
    const float whole = max + logf(sum);
    log_sum_exp[row] = whole;
    const float weight = targets.weight(row);
    float loss = weight == 0.0F ? 0.0F : (max - target) + logf(sum);
    if (log_probabilities != nullptr) log_probabilities[row] = -loss;
    if (weight != 0.0F && targets.smoothing.z != 0.0F) loss += targets.smoothing.z * whole * whole;
    return weight * loss;
  }

  KernelCost cost() const { return passes<RowSummary>(targets.rows, shards); }
};

/// dlogits = the gradient of a row's loss * weight * *seed, and exactly 0 where the weight is. May
/// run in place.
template <Real T>
struct CrossEntropyBackward {
  T* dlogits;
  const T* logits;
  const float* log_sum_exp;
  const float* seed;
  Targets targets;
  Index columns, first_column;

  KernelCost cost() const { return passes<T>(targets.rows * columns, 2, 1); }
};

/// dx = factor * *seed * (x - target)
template <Real T>
struct SquaredDistanceBackward {
  T* dx;
  const T* x;
  const float* target;
  const float* seed;
  float factor;
  Index count;

  auto arrays() const { return std::tuple(dx, x, target); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(dx, (lanes.load(x) - lanes.load(target)) * (factor * *seed));
  }

  KernelCost cost() const { return {times(count, (2 * sizeof(T)) + sizeof(float))}; }
};

/// dx = *seed everywhere.
template <Real T>
struct TotalBackward {
  T* dx;
  const float* seed;
  Index count;

  auto arrays() const { return std::tuple(dx); }
  ZEROPAR_MATH void operator()(const auto& lanes) const { lanes.store(dx, *seed); }

  KernelCost cost() const { return passes<T>(count, 1); }
};

}  // namespace zeropar::detail::kernels
