#pragma once

// The GPU's rounding to 8 bits. Scaled codes are exact in bf16, whose products then do the work.

#include <algorithm>
#include <array>
#include <concepts>

#include "zeropar/backend/cpu/gemm.hpp"
#include "zeropar/backend/kernels/fp8.hpp"

namespace zeropar::detail::cpu {

/// Magnitudes are in the order of their bits, with the NaNs last.
inline float larger_magnitude(float a, float b) {
  return from_bits<std::uint32_t>(a) > from_bits<std::uint32_t>(b) ? a : b;
}

template <std::same_as<kernels::FindLargest> Find>
void compute(Workers& /*workers*/, const Find& k) {
  std::uint16_t largest = 0;
  for (Index i = 0; i < k.count; ++i)
    largest = std::max(largest, static_cast<std::uint16_t>(k.x[i].bits & 0x7fffU));
  *k.largest = larger_magnitude(*k.largest, to_float(BFloat16{largest}));
}

/// `code_of(element)` gives each code.
template <class CodeOf>
void write_codes(Workers& workers, const kernels::Fp8Codes& to, const CodeOf& code_of) {
  constexpr Index side = kernels::fp8_multiple;
  workers.parallel_for(to.padded_rows() / side, 0, [to, code_of](Index band, float*) {
    const Index top = band * side, rows = std::min(Index{side}, to.rows - top);
    for (Index left = 0; left < to.columns; left += side) {
      std::uint8_t tile[side][side] = {};
      for (Index r = 0; r < rows; ++r) {
        const Index first = ((top + r) * to.columns) + left;
        for (Index c = 0; c < side; ++c) tile[r][c] = code_of(first + c);
        if (to.straight != nullptr) std::copy_n(&tile[r][0], side, to.straight + first);
      }
      for (Index c = 0; to.transposed != nullptr && c < side; ++c) {
        std::uint8_t* column = to.transposed + ((left + c) * to.padded_rows()) + top;
        for (Index r = 0; r < side; ++r) column[r] = tile[r][c];
      }
    }
  });
}

template <std::same_as<kernels::QuantizeFp8> Quantize>
void compute(Workers& workers, const Quantize& k) {
  float largest = 0.0F;
  for (Index s = 0; s < k.shards; ++s) largest = larger_magnitude(largest, k.largest[s * k.stride]);
  *k.scale = k.format.scale_for(largest);
  write_codes(workers, k.to, [x = k.x, format = k.format, factor = 1.0F / *k.scale](Index i) {
    return static_cast<std::uint8_t>(format.encode(to_float(x[i]) * factor));
  });
}

template <std::same_as<kernels::TransposeFp8> Transpose>
void compute(Workers& workers, const Transpose& k) {
  write_codes(workers, k.to, [codes = k.straight](Index i) { return codes[i]; });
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
