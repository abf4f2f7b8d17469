// A strided batch of column-major products, as cuBLAS defines it.
#pragma once

#include <library_types.h>

#include <cstdint>

#include "memory/access.hpp"

namespace gpusim::cublas {

/// As stored, before any transposition. `leading` and `stride` count elements.
struct Matrix {
  std::uint64_t address;
  cudaDataType type;
  std::int64_t rows, columns, leading, stride;

  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  std::int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : is_fp8() ? 1 : 2; }
  std::size_t column_bytes() const { return rows * element_bytes(); }
  std::uint64_t column(std::int64_t batch, std::int64_t index) const {
    return address + (batch * stride + index * leading) * element_bytes();
  }
};

struct Gemm {
  Matrix a, b, c;
  bool transpose_a, transpose_b;
  std::int64_t batches;
  bool use_tf32;

  std::int64_t depth() const { return transpose_a ? a.rows : a.columns; }
};

/// Rejects outputs that overlap each other or an input. Interleaved matrices are fine.
void require_disjoint_outputs(const Gemm& gemm);

/// C = alpha op(A) op(B) + beta C, summed in f32. With beta 0, C is not read.
void run(const Gemm& gemm, float alpha, float beta, Access& memory);

}  // namespace gpusim::cublas
