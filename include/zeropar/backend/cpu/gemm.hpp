#pragma once

#include <algorithm>
#include <memory>

#include "zeropar/backend/cpu/builtin_gemm.hpp"
#include "zeropar/backend/cpu/few_rows.hpp"
#include "zeropar/backend/cpu/onednn.hpp"
#include "zeropar/backend/cpu/thin_gemm.hpp"

namespace zeropar::detail::cpu {

template <class T, class Out>
void compute(Workers& workers, const kernels::Gemm<T, Out>& k) {
  if (k.batches != 1) {
    for (Index i = 0; i < k.batches; ++i) {
      compute(workers, kernels::Gemm<T, Out>{k.c + (i * k.m * k.n), k.a + (i * k.m * k.k),
                                             k.b + (i * k.k * k.n), k.m, k.n, k.k, k.transpose_a,
                                             k.transpose_b, k.accumulate});
    }
    return;
  }
  if (k.m == 0 || k.n == 0) return;
  if (k.k == 0) {
    if (!k.accumulate) std::fill_n(k.c, k.m * k.n, Out{});
    return;
  }
  if (has_few_rows(k)) return multiply_few_rows(workers, k);
  depend_on(every_unit_or_none_must_have_onednn);
#ifdef ZEROPAR_WITH_ONEDNN
  // Under AVX2 the built-in one is faster, given enough rows to pay for packing b.
  if (workers.isa() != Isa::avx2 || k.m < 16) {
    std::shared_ptr<OneDnn>& onednn = workers.onednn();
    if (!onednn) onednn = std::make_shared<OneDnn>(workers.threads());
    const OneDnn::Problem problem{dtype_of<T>, dtype_of<Out>, k.m,           k.n,
                                  k.k,         k.transpose_a, k.transpose_b, k.accumulate};
    if (onednn->multiply(problem, k.a, k.b, k.c)) return;
  }
#endif
  if (!multiply_if_thin(workers, k)) builtin_gemm(workers, k);
}

template <class T>
void compute(Workers& workers, const kernels::GroupedGemm<T>& k) {
  for (const kernels::Gemm<T, T>& product : k.products) compute(workers, product);
}

}  // namespace zeropar::detail::cpu
