#pragma once

#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// c[m, n] = a[m, k] b[k, n], or += with `accumulate`. A transposed operand is stored [k, m] or
/// [n, k]. `Out` is `T` or `float`.
template <Real T, Real Out>
struct Gemm {
  Out* c;
  const T* a;
  const T* b;
  Index m, n, k;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
};

}  // namespace zeropar::detail::kernels
