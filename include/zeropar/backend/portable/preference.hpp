#pragma once

// The loss of direct preference optimization (Rafailov et al., 2023), over rows of packed pairs.

#include <cmath>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/core/host_tensor.hpp"

namespace zeropar::detail::kernels {

/// pairs[row] = half the number of ones in ends[row, length].
struct CountPairs : PerItem {
  static constexpr Index grain = 1;
  float* pairs;
  const Token* ends;
  Index rows, length;

  Index items() const { return rows; }
  ZEROPAR_HOST_DEVICE void operator()(Index row) const {
    Index answers = 0;
    for (Index at = row * length; at < (row + 1) * length; ++at) answers += ends[at] == 1 ? 1 : 0;
    pairs[row] = 0.5F * static_cast<float>(answers);
  }

  KernelCost cost() const { return passes<Token>(rows * length, 1); }
};

/// Each row has a chosen document, then its rejected one, then the next pair, and so on. A reward
/// is beta times a document's sum of `ratios`.
struct ComparePairs : PerItem {
  /// What is summed over each row's pairs.
  enum Sum : std::uint8_t { loss, chosen, rejected, wins, sums };

  static constexpr Index grain = 1;
  float* totals;        // [sums, rows]
  float* slopes;        // [rows, length]: the derivative of the loss by each ratio
  const float* ratios;  // [rows, length]: log policy - log reference
  const Token* ends;    // [rows, length]: 1 at each document's last position
  Index rows, length;
  float beta;

  Index items() const { return rows; }
  ZEROPAR_HOST_DEVICE void operator()(Index row) const {
    for (Index sum = 0; sum < sums; ++sum) totals[(sum * rows) + row] = 0.0F;
    const Index end = (row + 1) * length;
    Index at = row * length;
    while (at < end) {
      Index middle = at;
      const float better = reward(middle, end);
      Index next = middle;
      const float worse = reward(next, end);
      if (next == middle) break;  // What is left of the row is padding.
      const float margin = better - worse;
      totals[(loss * rows) + row] += fmaxf(-margin, 0.0F) + log1pf(expf(-fabsf(margin)));
      totals[(chosen * rows) + row] += better;
      totals[(rejected * rows) + row] += worse;
      totals[(wins * rows) + row] += margin > 0.0F ? 1.0F : 0.0F;
      const float slope = beta / (1.0F + expf(margin));
      for (; at < next; ++at) slopes[at] = at < middle ? -slope : slope;
    }
    for (; at < end; ++at) slopes[at] = 0.0F;
  }

  /// Of the document that starts at `at`, which moves to its end.
  ZEROPAR_HOST_DEVICE float reward(Index& at, Index end) const {
    float sum = 0.0F;
    for (bool goes_on = true; goes_on && at < end; ++at) {
      sum += ratios[at];
      goes_on = ends[at] != 1;
    }
    return beta * sum;
  }

  KernelCost cost() const { return passes<float>(rows * length, 3); }
};

/// dx = slopes * *seed
struct SeedSlopes : PerItem {
  float* dx;
  const float* slopes;
  const float* seed;
  Index count;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const { dx[i] = slopes[i] * *seed; }

  KernelCost cost() const { return passes<float>(count, 2); }
};

}  // namespace zeropar::detail::kernels
