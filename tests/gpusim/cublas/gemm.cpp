#include "cublas/gemm.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/half.hpp"
#include "core/violation.hpp"

namespace gpusim::cublas {
namespace {

void add_columns(RangeSet& set, const Matrix& matrix, std::int64_t batches) {
  if (matrix.rows == 0) return;
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    for (std::int64_t j = 0; j < matrix.columns; ++j) {
      set.add({matrix.column(batch, j), matrix.column(batch, j) + matrix.column_bytes()});
    }
  }
}

/// e5m2 is the upper half of an f16. e4m3 has a bias of 7, no infinities and one NaN.
float from_fp8(std::uint8_t bits, cudaDataType type) {
  if (type == CUDA_R_8F_E5M2) return from_f16(static_cast<std::uint16_t>(bits << 8));
  if ((bits & 0x7F) == 0x7F) return NAN;
  return 256 * from_f16(static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

float load(const std::byte* column, cudaDataType type, std::int64_t index) {
  if (type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2)
    return from_fp8(static_cast<std::uint8_t>(column[index]), type);
  if (type == CUDA_R_32F) return reinterpret_cast<const float*>(column)[index];
  const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(column)[index];
  return type == CUDA_R_16BF ? from_bf16(bits) : from_f16(bits);
}

void store(std::byte* column, cudaDataType type, std::int64_t index, float value) {
  if (type == CUDA_R_32F) {
    reinterpret_cast<float*>(column)[index] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(column)[index] =
        type == CUDA_R_16BF ? to_bf16(value) : to_f16(value);
  }
}

float round_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000) & ~0x1FFFU);
}

const std::byte* read_column(Access& memory, const char* name, const Matrix& matrix,
                             std::int64_t batch, std::int64_t index) {
  try {
    return memory.read(matrix.column(batch, index), matrix.column_bytes());
  } catch (const Violation& violation) {
    reject("column ", index, " of ", name, " in batch ", batch, ": ", violation.what());
  }
}

/// op(matrix) in f32, column-major with no padding.
std::vector<float> unpack(Access& memory, const char* name, const Matrix& matrix,
                          std::int64_t batch, bool transpose, bool use_tf32) {
  std::vector<float> values(matrix.rows * matrix.columns);
  for (std::int64_t j = 0; j < matrix.columns; ++j) {
    const std::byte* column = read_column(memory, name, matrix, batch, j);
    for (std::int64_t i = 0; i < matrix.rows; ++i) {
      const float value = load(column, matrix.type, i);
      values[transpose ? i * matrix.columns + j : j * matrix.rows + i] =
          use_tf32 ? round_to_tf32(value) : value;
    }
  }
  return values;
}

}  // namespace

void require_disjoint_outputs(const Gemm& gemm) {
  RangeSet inputs;
  add_columns(inputs, gemm.a, gemm.batches);
  add_columns(inputs, gemm.b, gemm.batches);
  RangeSet everything = inputs;
  add_columns(everything, gemm.c, gemm.batches);
  if (everything.bytes() !=
      inputs.bytes() + gemm.batches * gemm.c.columns * gemm.c.column_bytes()) {
    reject("C overlaps A, B or another C of the batch");
  }
}

void run(const Gemm& gemm, float alpha, float beta, Access& memory) {
  const Matrix& c = gemm.c;
  const std::int64_t m = c.rows;
  const std::int64_t k = alpha == 0 ? 0 : gemm.depth();
  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> sums(m);
  for (std::int64_t batch = 0; batch < gemm.batches; ++batch) {
    if (k > 0) {
      a = unpack(memory, "A", gemm.a, batch, gemm.transpose_a, gemm.use_tf32);
      b = unpack(memory, "B", gemm.b, batch, gemm.transpose_b, gemm.use_tf32);
    }
    for (std::int64_t j = 0; j < c.columns; ++j) {
      std::ranges::fill(sums, 0.F);
      for (std::int64_t p = 0; p < k; ++p) {
        const float factor = b[j * k + p];
        const float* column = &a[p * m];
        float* sum = sums.data();
#pragma omp simd
        for (std::int64_t i = 0; i < m; ++i) sum[i] = std::fma(column[i], factor, sum[i]);
      }
      const std::byte* old = beta == 0 ? nullptr : read_column(memory, "C", c, batch, j);
      std::byte* out = memory.write(c.column(batch, j), c.column_bytes());
      for (std::int64_t i = 0; i < m; ++i) {
        store(out, c.type, i, alpha * sums[i] + (old == nullptr ? 0 : beta * load(old, c.type, i)));
      }
    }
  }
}

}  // namespace gpusim::cublas
