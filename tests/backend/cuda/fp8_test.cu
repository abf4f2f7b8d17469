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
        // The last of three shards has the largest magnitude.
        const Values by_shard = [](Index i) { return i % 2 == 0 ? static_cast<float>(i) : 1e9F; };
        return kernels::QuantizeFp8{
            {codes(1, rows), codes(2, detail::round_up(rows, 16)), rows, columns},
            memory.floats(1),
            memory.reals<BFloat16>(rows * columns, wide),
            forms == 2 ? detail::e5m2 : detail::e4m3,
            memory.floats(5, by_shard),
            3,
            2};
      });
    }
  }
}

TEST_CASE("CUDA TransposeFp8") {
  Harness harness;
  for (const Shape& shape : {Shape{16, 16}, Shape{144, 208}}) {
    Codes codes(to_size(shape.elements()));
    for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::uint8_t>(i % 251);
    harness.compare<BFloat16>(Alignment::aligned, Match::exact, [&](Memory& memory) {
      return kernels::TransposeFp8{
          {nullptr, memory.copy_of(Codes(codes.size())), shape[0], shape[1]},
          memory.copy_of(codes)};
    });
  }
}

TEST_CASE("CUDA FindLargest") {
  Harness harness;
  for (const Index count : {0, 5, 20011}) {
    for (const float extreme : {0.5F, -7.0F, INFINITY, not_a_number}) {
      harness.compare<BFloat16>(Match::exact, [&](Memory& memory) {
        return kernels::FindLargest{
            memory.floats(1, constant(0.75F)),
            memory.reals<BFloat16>(count, planted(uniform(1), count - 2, extreme)), count};
      });
    }
  }
}

/// `make(memory, result)` gives a kernel that writes all `count` elements of `result`.
template <class Make>
void check_measured(Index count, const Make& make) {
  Queue queue;
  const auto run = [&](bool measured) {
    Memory memory(&queue, Alignment::aligned);
    float* largest = memory.floats(1, constant(0.0F));
    auto* result = memory.reals<BFloat16>(count, uniform(9));
    const auto kernel = make(memory, result);
    if (measured) {
      compute(queue, kernels::Measured<std::remove_const_t<decltype(kernel)>>{kernel, largest});
    } else {
      compute(queue, kernel);
      compute(queue, kernels::FindLargest{largest, result, count});
    }
    return std::move(memory).finish();
  };
  const std::vector<Block> fused = run(true), apart = run(false);
  CHECK(apart[0][0] > 0.0F);
  for (std::size_t array = 0; array < apart.size(); ++array)
    CHECK((fused[array].bytes == apart[array].bytes));
}

TEST_CASE("CUDA kernels that measure their results agree with a pass of FindLargest") {
  using T = BFloat16;
  for (const Index columns : {16, 272, 8208}) {
    CAPTURE(columns);
    const Index rows = 5, n = rows * columns;
    const auto input = [](Memory& memory, Index count, std::size_t seed) {
      return memory.reals<T>(count, uniform(seed));
    };
    check_measured(n, [&](Memory& m, T* y) {
      return kernels::RmsNormForward<T>{
          y, m.floats(rows), input(m, n, 1), input(m, columns, 2), rows, columns, 0.0F};
    });
    check_measured(n, [&](Memory& m, T* dx) {
      return kernels::RmsNormBackward<T>{dx,
                                         m.floats(columns),
                                         input(m, n, 1),
                                         input(m, n, 2),
                                         m.floats(rows, constant(1.5F)),
                                         input(m, columns, 3),
                                         rows,
                                         columns,
                                         true,
                                         false};
    });
    const detail::functions::SwiGlu swiglu;
    check_measured(n, [&](Memory& m, T* y) {
      const T* gate = input(m, 2 * n, 1);
      const auto layout =
          kernels::MapLayout::matrix(rows, columns, {columns, 2 * columns, 2 * columns});
      return kernels::map_values(swiglu, layout, y, gate, gate + columns);
    });
    check_measured(2 * n, [&](Memory& m, T* dall) {
      const T *gate = input(m, 2 * n, 1), *dy = input(m, n, 2);
      const auto layout = kernels::MapLayout::matrix(
          rows, columns, {2 * columns, columns, 2 * columns, 2 * columns});
      return kernels::map_gradients(swiglu, layout, {dall, dall + columns}, dy, gate,
                                    gate + columns);
    });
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
