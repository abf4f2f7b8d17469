#pragma once

#include <cstdint>

#include "zeropar/backend/cost.hpp"
#include "zeropar/core/fp8.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// cuBLASLt needs rows of 8-bit operands that are multiples of this.
inline constexpr Index fp8_multiple = 16;

/// Finds *scale from the largest |x|, and rounds x / *scale. The GPU's products sum only along
/// rows, so backward needs the transpose. Either result may be null.
struct QuantizeFp8 {
  std::uint8_t* straight;    // [rows, columns]
  std::uint8_t* transposed;  // [columns, padded_rows()], ending in zeros
  float* scale;
  const BFloat16* x;
  Index rows, columns;  // The columns are a multiple of `fp8_multiple`.
  Fp8Format format;

  ZEROPAR_HOST_DEVICE Index padded_rows() const { return round_up(rows, fp8_multiple); }

  KernelCost cost() const {
    return {
        times(rows, columns, 4 + (straight != nullptr ? 1 : 0) + (transposed != nullptr ? 1 : 0))};
  }
};

/// It stands for its codes times *scale.
struct Fp8Operand {
  const std::uint8_t* codes;
  Fp8Format format;
  const float* scale;
};

/// c[m, n] = a[m, k] b[n, k]^T, summed in fp32, or += with `accumulate`. n and k are multiples of
/// `fp8_multiple`, and one of the formats is e4m3.
template <Real Out>
struct Fp8Gemm {
  Out* c;
  Fp8Operand a, b;
  Index m, n, k;
  bool accumulate = false;

  KernelCost cost() const {
    return {times(m + n, k) + times(m, n, sizeof(Out), accumulate ? 2 : 1), times(2, m, n, k),
            Arithmetic::products8};
  }
};

}  // namespace zeropar::detail::kernels
