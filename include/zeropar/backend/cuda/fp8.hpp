#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "zeropar/backend/cuda/gemm.hpp"
#include "zeropar/backend/cuda/reduce.hpp"

namespace zeropar::detail::cuda {

/// A thread rounds a square of 4 by 4 values, which is four words of codes in either direction. The
/// transposed words pass through shared memory, so that their stores run along rows too.
/// `largest` holds the largest magnitude of each of so many `parts` of x.
template <class Quantize>
__global__ void __launch_bounds__(sweep_threads)
    quantize_kernel(Quantize k, const float* largest, Index parts) {
  constexpr int words = 16, side = 4 * words;  // of a tile
  static_assert(words * words == sweep_threads);
  __shared__ std::uint32_t turned[4][words][words + 1];

  float own = 0.0F;
  Turns::in_block().until(parts, [&](Index i) { own = kernels::larger(largest[i], own); });
  const float scale = k.format.scale_for(
      reduce_across(own, [](float a, float b) { return kernels::larger(a, b); }));
  if (blockIdx.x == 0 && threadIdx.x == 0) *k.scale = scale;

  const float factor = 1.0F / scale;
  const Index fast = threadIdx.x % words, slow = threadIdx.x / words;
  const Index across = ceil_div(k.columns, side), pitch = k.padded_rows();
  Turns{blockIdx.x, gridDim.x}.until(across * ceil_div(k.rows, side), [&](Index tile) {
    const Index top = tile / across * side, left = tile % across * side;
    const Index column = left + (4 * fast);
    std::uint32_t of_columns[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Index row = top + (4 * slow) + r, first = (row * k.columns) + column;
      if (row >= k.rows || column >= k.columns) continue;
      const Vec<4> values = Lanes<4>{first}.load(k.x) * factor;
      std::uint32_t of_row = 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const std::uint32_t code = k.format.encode(values.values[c]);
        of_row |= code << (8 * c);
        of_columns[c] |= code << (8 * r);
      }
      if (k.straight != nullptr) *reinterpret_cast<std::uint32_t*>(k.straight + first) = of_row;
    }
    if (k.transposed == nullptr) return;
#pragma unroll
    for (int c = 0; c < 4; ++c) turned[c][fast][slow] = of_columns[c];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Index row = left + (4 * slow) + c, within = top + (4 * fast);
      if (row < k.columns && within < pitch)
        *reinterpret_cast<std::uint32_t*>(k.transposed + (row * pitch) + within) =
            turned[c][slow][fast];
    }
    __syncthreads();
  });
}

template <std::same_as<kernels::QuantizeFp8> Quantize>
void compute(Queue& queue, const Quantize& k) {
  require(reinterpret_cast<std::uintptr_t>(k.x) % 8 == 0,
          "FP8 needs matrices that are aligned to 8 bytes");
  const Index count = k.rows * k.columns;
  const SweepOf<BFloat16> sweep(count, k.x);
  const Index parts = std::max<Index>(reduction_blocks(queue, sweep.parallelism()), 1);
  float* largest = queue.scratch(parts);
  queue.launch(largest_kernel<BFloat16>, {extents(parts), extents(sweep_threads)}, k.x, sweep,
               largest, nullptr);
  // Each block joins the parts for itself, so there are few of them.
  const Index blocks = std::clamp<Index>(ceil_div(k.rows, 64) * ceil_div(k.columns, 64), 1,
                                         Index{8} * queue.multiprocessors());
  queue.launch(quantize_kernel<Quantize>, {extents(blocks), extents(sweep_threads)}, k, largest,
               parts);
}

/// cuBLASLt is column-major, and takes 8-bit operands only with the first transposed. A row-major
/// c = a b' reads there as c' = (b')' a', which is that form.
template <class Out>
void compute(Queue& queue, const kernels::Fp8Gemm<Out>& k) {
  if (k.m == 0 || k.k == 0) {
    return compute(queue, kernels::Gemm<BFloat16, Out>{k.c, nullptr, nullptr, k.m, k.n, k.k, false,
                                                       true, k.accumulate});
  }
  cublasLtMatmulDesc_t product = nullptr;
  check(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  const Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> owned(product);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    check(cublasLtMatmulDescSetAttribute(product, attribute, static_cast<const void*>(&value),
                                         sizeof value),
          "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, k.b.scale);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, k.a.scale);

  const auto layout = [](cudaDataType type, Index rows, Index columns) {
    cublasLtMatrixLayout_t made = nullptr;
    check(cublasLtMatrixLayoutCreate(&made, type, to_size(rows), to_size(columns), rows),
          "cublasLtMatrixLayoutCreate");
    return Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>(made);
  };
  const auto type_of = [](const kernels::Fp8Operand& operand) {
    return operand.format == e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  };
  const auto first = layout(type_of(k.b), k.k, k.n), second = layout(type_of(k.a), k.k, k.m),
             result = layout(cublas_type<Out>, k.n, k.m);
  const float alpha = 1.0F, beta = k.accumulate ? 1.0F : 0.0F;
  // With no algorithm named, the library chooses by its rules and not by timing.
  check(cublasLtMatmul(queue.cublas_lt(), product, &alpha, k.b.codes, first.get(), k.a.codes,
                       second.get(), &beta, k.c, result.get(), k.c, result.get(), nullptr,
                       queue.blas_workspace(), to_size(Blas::workspace_bytes), queue.stream()),
        "cublasLtMatmul");
}

}  // namespace zeropar::detail::cuda
