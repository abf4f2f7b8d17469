#pragma once

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/math.hpp"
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

  KernelCost cost() const { return passes<T>(rows * columns, b != nullptr ? 2 : 1); }
};

/// y[outer, inner] = scale * the sum of x[outer, extent, inner] over its middle, or the largest
/// there, which keeps a NaN.
template <Real T>
struct ReduceColumns {
  T* y;
  const T* x;
  Index outer, extent, inner;
  bool largest;
  float scale = 1.0F;

  ZEROPAR_HOST_DEVICE float neutral() const { return largest ? -INFINITY : 0.0F; }
  template <class F>
  ZEROPAR_MATH F join(const F& so_far, const F& next) const {
    if (!largest) return so_far + next;
    return where(equal(next, next), maximum(next, so_far), next);
  }

  KernelCost cost() const { return passes<T>(outer * (extent + 1) * inner, 1); }
};

/// *total += the sum of x.
template <Real T>
struct Total {
  float* total;
  const T* x;
  Index count;

  KernelCost cost() const { return passes<T>(count, 1); }
};

/// *total += the sum of (x - target)^2. A null `target` counts as zeros.
template <Real T>
struct SquaredDistance {
  float* total;
  const T* x;
  const float* target;
  Index count;

  KernelCost cost() const { return passes<T>(count, target != nullptr ? 2 : 1); }
};

}  // namespace zeropar::detail::kernels
