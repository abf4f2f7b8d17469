#pragma once

#include <cstdint>

#include "zeropar/backend/cost.hpp"
#include "zeropar/core/fp8.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// cuBLASLt needs rows of 8-bit operands that are multiples of this.
inline constexpr Index fp8_multiple = 16;

/// *largest = the greater of itself and the largest |x|. A NaN is the greatest.
struct FindLargest {
  float* largest;
  const BFloat16* x;
  Index count;

  KernelCost cost() const { return passes<BFloat16>(count, 1); }
};

/// A GPU's kernel that also does `FindLargest` for what it writes, which saves a pass over that.
/// For a norm that is y or dx, and for a map all outputs.
template <class Kernel>
struct Measured {
  Kernel kernel;
  float* largest;

  KernelCost cost() const { return kernel.cost(); }
};

/// Where a matrix of codes goes. The GPU's products sum only along rows, so backward needs the
/// transpose. Either may be null.
struct Fp8Codes {
  std::uint8_t* straight;    // [rows, columns]
  std::uint8_t* transposed;  // [columns, padded_rows()], ending in zeros
  Index rows, columns;       // The columns are a multiple of `fp8_multiple`.

  ZEROPAR_HOST_DEVICE Index padded_rows() const { return round_up(rows, fp8_multiple); }

  KernelCost cost_from(int source_bytes) const {
    const int forms = (straight != nullptr ? 1 : 0) + (transposed != nullptr ? 1 : 0);
    return {times(rows, columns, source_bytes + forms)};
  }
};

/// Finds *scale from the largest magnitude, and rounds x / *scale. If x is a shard, each of the
/// `shards` brings its own largest magnitude, and those lie `stride` apart.
struct QuantizeFp8 {
  Fp8Codes to;
  float* scale;
  const BFloat16* x;
  Fp8Format format;
  const float* largest;
  Index shards = 1, stride = 0;

  KernelCost cost() const { return to.cost_from(2); }
};

struct TransposeFp8 {
  Fp8Codes to;
  const std::uint8_t* straight;

  KernelCost cost() const { return to.cost_from(1); }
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
