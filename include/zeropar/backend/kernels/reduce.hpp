#pragma once

#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// sums[columns] = the sum over rows of a * b, or += with `accumulate`. A null `b` counts as ones.
template <Real T>
struct ColumnSum {
  float* sums;
  const T* a;
  const T* b;
  Index rows, columns;
  bool accumulate;
};

/// *total += the sum of x.
template <Real T>
struct Total {
  float* total;
  const T* x;
  Index count;
};

/// *total += the sum of (x - target)^2. A null `target` counts as zeros.
template <Real T>
struct SquaredDistance {
  float* total;
  const T* x;
  const float* target;
  Index count;
};

}  // namespace zeropar::detail::kernels
