#pragma once

// The GPU's rounding to 8 bits. Scaled codes are exact in bf16, whose products then do the work.

#include <algorithm>
#include <array>
#include <concepts>

#include "zeropar/backend/cpu/gemm.hpp"
#include "zeropar/backend/kernels/fp8.hpp"

namespace zeropar::detail::cpu {

/// The magnitudes of bf16 values are in the order of their bits, with the NaNs last.
inline float largest_magnitude(const BFloat16* x, Index count) {
  std::uint16_t largest = 0;
  for (Index i = 0; i < count; ++i)
    largest = std::max(largest, static_cast<std::uint16_t>(x[i].bits & 0x7fffU));
  return to_float(BFloat16{largest});
}

template <std::same_as<kernels::QuantizeFp8> Quantize>
void compute(Workers& workers, const Quantize& k) {
  constexpr Index side = kernels::fp8_multiple;
  *k.scale = k.format.scale_for(largest_magnitude(k.x, k.rows * k.columns));
  workers.parallel_for(
      k.padded_rows() / side, 0, [k, factor = 1.0F / *k.scale](Index band, float*) {
        const Index top = band * side, rows = std::min(Index{side}, k.rows - top);
        for (Index left = 0; left < k.columns; left += side) {
          std::uint8_t tile[side][side] = {};
          for (Index r = 0; r < rows; ++r) {
            const Index first = ((top + r) * k.columns) + left;
            for (Index c = 0; c < side; ++c)
              tile[r][c] =
                  static_cast<std::uint8_t>(k.format.encode(to_float(k.x[first + c]) * factor));
            if (k.straight != nullptr) std::copy_n(&tile[r][0], side, k.straight + first);
          }
          for (Index c = 0; k.transposed != nullptr && c < side; ++c) {
            std::uint8_t* column = k.transposed + ((left + c) * k.padded_rows()) + top;
            for (Index r = 0; r < side; ++r) column[r] = tile[r][c];
          }
        }
      });
}

inline void widen(Workers& workers, BFloat16* to, const kernels::Fp8Operand& from, Index count) {
  std::array<BFloat16, 256> values{};
  for (std::uint32_t code = 0; code < values.size(); ++code)
    values[code] = from_float<BFloat16>(from.format.decode(code) * *from.scale);
  workers.parallel_for(ceil_div(count, Workers::grain), 0, [&](Index task, float*) {
    const Index begin = task * Workers::grain, end = std::min(count, begin + Workers::grain);
    std::transform(from.codes + begin, from.codes + end, to + begin,
                   [&](std::uint8_t code) { return values[code]; });
  });
}

template <class Out>
void compute(Workers& workers, const kernels::Fp8Gemm<Out>& k) {
  auto* a = workers.widened().reserve<BFloat16>((k.m + k.n) * k.k);
  BFloat16* b = a + (k.m * k.k);
  widen(workers, a, k.a, k.m * k.k);
  widen(workers, b, k.b, k.n * k.k);
  compute(workers,
          kernels::Gemm<BFloat16, Out>{k.c, a, b, k.m, k.n, k.k, false, true, k.accumulate});
}

}  // namespace zeropar::detail::cpu
