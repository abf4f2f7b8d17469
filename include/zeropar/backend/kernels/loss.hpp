#pragma once

#include "zeropar/backend/math.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// A row weighs 0 if its label is ignored, else its entry in `mask`, or 1 with no mask.
struct Targets {
  const Token* labels;
  const float* mask;
  Index rows;

  ZEROPAR_HOST_DEVICE float weight(Index row) const {
    return labels[row] == ignored_label ? 0.0F : mask != nullptr ? mask[row] : 1.0F;
  }
};

/// *total += the weights of all rows.
struct CountTargets {
  float* total;
  Targets targets;
};

/// What a softmax needs from one row of one vocabulary shard. An empty shard has {-inf, 0, 0}.
struct RowSummary {
  float max;
  float sum;     // of exp(logit - max)
  float target;  // the label's logit, or 0 if another shard has it
};

/// `logits` is [targets.rows, columns] and starts at vocabulary entry `first_column`.
template <Real T>
struct SummarizeLogits {
  RowSummary* summaries;
  const T* logits;
  Targets targets;
  Index columns, first_column;
};

/// Joins the shards: *total += the weighted cross-entropy of all rows.
struct CrossEntropyForward {
  float* total;
  float* log_sum_exp;           // [rows]
  const RowSummary* summaries;  // [shards, rows]
  Index shards;
  Targets targets;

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
    log_sum_exp[row] = max + logf(sum);
    const float weight = targets.weight(row);
    return weight == 0.0F ? 0.0F : weight * ((max - target) + logf(sum));
  }
};

/// dlogits = (softmax - one_hot) * weight * *seed, and exactly 0 where the weight is. May run in
/// place.
template <Real T>
struct CrossEntropyBackward {
  T* dlogits;
  const T* logits;
  const float* log_sum_exp;
  const float* seed;
  Targets targets;
  Index columns, first_column;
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
};

/// dx = *seed everywhere.
template <Real T>
struct TotalBackward {
  T* dx;
  const float* seed;
  Index count;
};

}  // namespace zeropar::detail::kernels
