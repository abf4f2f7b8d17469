// Rounding to 8 bits, and the products of cuBLASLt.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "zeropar/backend/cpu/fp8.hpp"
#include "zeropar/backend/cuda/fp8.hpp"

#ifdef ZEROPAR_GPUSIM
#include "gpusim/control.hpp"
#endif

namespace zeropar::kernel_test::fp8_test {
namespace {

using Codes = std::vector<std::uint8_t>;

TEST_CASE("CUDA QuantizeFp8") {
  Harness harness;
  const Values wide = [](Index i) { return std::ldexp(uniform(1)(i), -static_cast<int>(i % 37)); };
  for (const Shape& shape : {Shape{0, 16}, Shape{3, 16}, Shape{64, 64}, Shape{149, 208}}) {
    const Index rows = shape[0], columns = shape[1];
    for (const int forms : {1, 2, 3}) {
      harness.compare<BFloat16>(Alignment::aligned, Match::exact, [&](Memory& memory) {
        const auto codes = [&](int form, Index height) {
          return (forms & form) != 0 ? memory.copy_of(Codes(to_size(height * columns), 9))
                                     : nullptr;
        };
        return kernels::QuantizeFp8{codes(1, rows),
                                    codes(2, detail::round_up(rows, 16)),
                                    memory.floats(1),
                                    memory.reals<BFloat16>(rows * columns, wide),
                                    rows,
                                    columns,
                                    forms == 2 ? detail::e5m2 : detail::e4m3};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA Fp8Gemm", Out, float, BFloat16) {
#ifdef ZEROPAR_GPUSIM
  const gpusim::ScopedSettings ada({.compute_capability = 89});
#endif
  Harness harness;
  if (harness.queue().device().capability() < 89) return;
  for (const Index depth : {0, 48}) {
    for (const bool of_gradient : {false, true}) {
      harness.compare<BFloat16>(Alignment::aligned, Match::close, [&](Memory& memory) {
        // Small whole numbers keep the sums exact in a tensor core's few bits.
        const auto operand = [&](Index rows, detail::Fp8Format format, float scale) {
          Codes codes(to_size(rows * depth));
          for (std::size_t i = 0; i < codes.size(); ++i)
            codes[i] = static_cast<std::uint8_t>(
                format.encode(std::round(3 * uniform(to_size(rows))(static_cast<Index>(i)))));
          return kernels::Fp8Operand{memory.copy_of(codes), format,
                                     memory.floats(1, constant(scale))};
        };
        return kernels::Fp8Gemm<Out>{memory.reals<Out>(7 * 32, uniform(2)),
                                     operand(7, of_gradient ? detail::e5m2 : detail::e4m3, 0.25F),
                                     operand(32, detail::e4m3, 8.0F),
                                     7,
                                     32,
                                     depth,
                                     of_gradient};
      });
    }
  }
}

}  // namespace
}  // namespace zeropar::kernel_test::fp8_test
