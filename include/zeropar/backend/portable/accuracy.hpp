#pragma once

#include "zeropar/backend/kernels/loss.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// hits[row] = the row's weight if this shard holds its label, and that has the first of the
/// largest logits of all shards; otherwise 0. `logits` are as in `SummarizeLogits`.
template <Real T>
struct FindHits : PerItem {
  static constexpr Index grain = 16;
  float* hits;
  const T* logits;
  const RowSummary* summaries;  // [shards, rows]
  Index shards, shard;
  Targets targets;
  Index columns, first_column;

  Index items() const { return targets.rows; }
  ZEROPAR_HOST_DEVICE void operator()(Index row) const {
    const float weight = targets.weight(row);
    hits[row] = weight != 0.0F && is_hit(row) ? weight : 0.0F;
  }

  ZEROPAR_HOST_DEVICE bool is_hit(Index row) const {
    const Index label = targets.labels[row] - first_column;
    if (label < 0 || label >= columns) return false;
    const T* scores = logits + (row * columns);
    const float own = to_float(scores[label]);
    for (Index s = 0; s < shards; ++s) {
      const float largest = summaries[(s * targets.rows) + row].max;
      const bool stays_first = s < shard ? own > largest : own >= largest;
      if (!stays_first) return false;
    }
    bool has_equal = false;
    for (Index column = 0; column < label; ++column) has_equal |= to_float(scores[column]) == own;
    return !has_equal;
  }

  /// It takes half of the rows to be hits, with their labels in the middle.
  KernelCost cost() const { return passes<T>(targets.rows * columns / 4, 1); }
};

}  // namespace zeropar::detail::kernels
