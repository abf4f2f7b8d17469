#pragma once

#include <span>

#include "zeropar/backend/cost.hpp"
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
  Index batches = 1;  // so many products, whose matrices follow each other

  KernelCost cost() const {
    return {
        times(batches, m + n, k, sizeof(T)) + times(batches, m, n, sizeof(Out), accumulate ? 2 : 1),
        times(2, batches, m, n, k),
        sizeof(T) == 2 ? Arithmetic::products16 : Arithmetic::products32};
  }
};

/// Products of any sizes, none of them batched, that write apart. Their list is on the host.
template <Real T>
struct GroupedGemm {
  std::span<const Gemm<T, T>> products;

  KernelCost cost() const {
    KernelCost total;
    for (const Gemm<T, T>& product : products) {
      const KernelCost own = product.cost();
      total = {total.bytes + own.bytes, total.operations + own.operations, own.arithmetic};
    }
    return total;
  }
};

}  // namespace zeropar::detail::kernels
