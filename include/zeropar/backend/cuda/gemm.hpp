#pragma once

#include <algorithm>
#include <limits>

#include "zeropar/backend/cuda/memory.hpp"

namespace zeropar::detail::cuda {

template <Real T>
inline constexpr cudaDataType cublas_type =
    by_dtype(dtype_of<T>, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F);

/// cuBLAS is column-major, where a row-major c = a b reads as c' = b' a'.
template <class T, class Out>
void compute(Queue& queue, const kernels::Gemm<T, Out>& k) {
  if (k.m == 0 || k.n == 0 || k.batches == 0) return;
  if (k.k == 0) {
    if (!k.accumulate) compute(queue, kernels::Clear{k.c, k.batches * k.m * k.n * bytes_of<Out>});
    return;
  }
  const float alpha = 1.0F;
  const float beta = k.accumulate ? 1.0F : 0.0F;
  const auto multiply = [&]<class Size>(cublasHandle_t handle, Size /*type*/, const auto& gemm) {
    const auto m = static_cast<Size>(k.m);
    const auto n = static_cast<Size>(k.n);
    const auto depth = static_cast<Size>(k.k);
    return gemm(handle, k.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                k.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, depth, &alpha, k.b, cublas_type<T>,
                k.transpose_b ? depth : n, k.a, cublas_type<T>, k.transpose_a ? m : depth, &beta,
                k.c, cublas_type<Out>, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };
  queue.with_cublas([&](cublasHandle_t handle) {
    if (k.batches > 1) {
      check(cublasGemmStridedBatchedEx_64(handle, k.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                                          k.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, k.n, k.m, k.k,
                                          &alpha, k.b, cublas_type<T>, k.transpose_b ? k.k : k.n,
                                          k.k * k.n, k.a, cublas_type<T>, k.transpose_a ? k.m : k.k,
                                          k.m * k.k, &beta, k.c, cublas_type<Out>, k.n, k.m * k.n,
                                          k.batches, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
            "cublasGemmStridedBatchedEx_64");
    } else if (std::max({k.m, k.n, k.k}) <= std::numeric_limits<int>::max()) {
      check(multiply(handle, int{}, [](auto... arguments) { return cublasGemmEx(arguments...); }),
            "cublasGemmEx");
    } else {
      check(multiply(handle, Index{}, cublasGemmEx_64), "cublasGemmEx_64");
    }
  });
}

}  // namespace zeropar::detail::cuda
