#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/gemm.hpp"
#include "zeropar/backend/cuda/norm.hpp"

namespace zeropar::detail::cuda {

// ---- The largest magnitude

template <class Gauge>
__global__ void find_largest_kernel(const BFloat16* x, SweepOf<BFloat16> sweep, Gauge gauge) {
  sweep.for_each<reduction_batch>([&](auto lanes) { gauge.see(lanes.load(x)); });
  gauge.finish();
}

template <std::same_as<kernels::FindLargest> Find>
void compute(Queue& queue, const Find& k) {
  const SweepOf<BFloat16> sweep(k.count, k.x);
  queue.launch(find_largest_kernel<LargestGauge>,
               {extents(reduction_blocks(queue, sweep.parallelism())), extents(sweep_threads)}, k.x,
               sweep, LargestGauge{k.largest});
}

template <kernels::Maps Kernel>
void compute(Queue& queue, const kernels::Measured<Kernel>& k) {
  launch_map(queue, k.kernel, LargestGauge{k.largest});
}

template <class T>
void compute(Queue& queue, const kernels::Measured<kernels::RmsNormForward<T>>& k) {
  const kernels::RmsNormForward<T>& norm = k.kernel;
  if (launch_in_registers(queue, norm, LargestGauge{k.largest})) return;
  compute(queue, norm);
  compute(queue, kernels::FindLargest{k.largest, norm.y, norm.rows * norm.columns});
}

template <class T>
void compute(Queue& queue, const kernels::Measured<kernels::RmsNormBackward<T>>& k) {
  const kernels::RmsNormBackward<T>& norm = k.kernel;
  if (launch_in_registers(queue, norm, LargestGauge{k.largest})) return;
  compute(queue, norm);
  compute(queue, kernels::FindLargest{k.largest, norm.dx, norm.rows * norm.columns});
}

// ---- Codes

inline constexpr int code_tile_words = 16, code_tile_side = 4 * code_tile_words;

/// A thread takes a square of 4 by 4 codes, which is four words in either direction. `word_at(i)`
/// gives those of four neighbours in a row. The transposed words pass through shared memory, so
/// that their stores run along rows too.
template <class WordAt>
ZEROPAR_DEVICE void write_codes(const kernels::Fp8Codes& to, const WordAt& word_at) {
  constexpr int words = code_tile_words, side = code_tile_side;
  static_assert(words * words == sweep_threads);
  __shared__ std::uint32_t turned[4][words][words + 1];

  const Index fast = threadIdx.x % words, slow = threadIdx.x / words;
  const Index across = ceil_div(to.columns, side), pitch = to.padded_rows();
  Turns{blockIdx.x, gridDim.x}.until(across * ceil_div(to.rows, side), [&](Index tile) {
    const Index top = tile / across * side, left = tile % across * side;
    const Index column = left + (4 * fast);
    std::uint32_t of_columns[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Index row = top + (4 * slow) + r, first = (row * to.columns) + column;
      if (row >= to.rows || column >= to.columns) continue;
      const std::uint32_t of_row = word_at(first);
#pragma unroll
      for (int c = 0; c < 4; ++c) of_columns[c] |= ((of_row >> (8 * c)) & 0xffU) << (8 * r);
      if (to.straight != nullptr) *reinterpret_cast<std::uint32_t*>(to.straight + first) = of_row;
    }
    if (to.transposed == nullptr) return;
#pragma unroll
    for (int c = 0; c < 4; ++c) turned[c][fast][slow] = of_columns[c];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Index row = left + (4 * slow) + c, within = top + (4 * fast);
      if (row < to.columns && within < pitch)
        *reinterpret_cast<std::uint32_t*>(to.transposed + (row * pitch) + within) =
            turned[c][slow][fast];
    }
    __syncthreads();
  });
}

/// An empty matrix still has one block, which writes the scale.
inline LaunchShape code_tiles(const Queue& queue, const kernels::Fp8Codes& to) {
  const Index tiles = ceil_div(to.rows, code_tile_side) * ceil_div(to.columns, code_tile_side);
  const Index resident = Index{resident_sweep_blocks} * queue.multiprocessors();
  return {extents(std::clamp<Index>(tiles, 1, resident)), extents(sweep_threads)};
}

template <class Quantize>
__global__ void __launch_bounds__(sweep_threads) quantize_kernel(Quantize k) {
  float own = 0.0F;
  Turns::in_block().until(k.shards,
                          [&](Index s) { own = kernels::larger(k.largest[s * k.stride], own); });
  const float scale = k.format.scale_for(
      reduce_across(own, [](float a, float b) { return kernels::larger(a, b); }));
  if (blockIdx.x == 0 && threadIdx.x == 0) *k.scale = scale;

  const float factor = 1.0F / scale;
  write_codes(k.to, [&](Index first) {
    const Vec<4> values = Lanes<4>{first}.load(k.x) * factor;
    std::uint32_t word = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) word |= k.format.encode(values.values[c]) << (8 * c);
    return word;
  });
}

template <std::same_as<kernels::QuantizeFp8> Quantize>
void compute(Queue& queue, const Quantize& k) {
  require(reinterpret_cast<std::uintptr_t>(k.x) % 8 == 0,
          "FP8 needs matrices that are aligned to 8 bytes");
  queue.launch(quantize_kernel<Quantize>, code_tiles(queue, k.to), k);
}

template <class Transpose>
__global__ void __launch_bounds__(sweep_threads) transpose_codes_kernel(Transpose k) {
  write_codes(k.to, [&](Index first) {
    return *reinterpret_cast<const std::uint32_t*>(k.straight + first);
  });
}

template <std::same_as<kernels::TransposeFp8> Transpose>
void compute(Queue& queue, const Transpose& k) {
  queue.launch(transpose_codes_kernel<Transpose>, code_tiles(queue, k.to), k);
}

// ---- Products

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
