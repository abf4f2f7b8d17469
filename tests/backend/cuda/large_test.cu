// Sizes at which real hardware takes other paths. They need 4 GiB, and are slow to simulate.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "zeropar/backend/cpu/gemm.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/gemm.hpp"

TEST_SUITE_BEGIN("large");

namespace zeropar::kernel_test::large_test {
namespace {

TEST_CASE("CUDA Gemm accumulates a weight gradient over many tokens") {
  // Small integers, so that any order of fp32 sums is exact, and a 16-bit partial sum is not.
  const Values integers = [](Index i) { return static_cast<float>(random_bits(1, i) % 9) - 3.0F; };
  constexpr Index out = 256, in = 384, tokens = 8192;
  Harness harness;
  harness.compare<BFloat16>(Alignment::aligned, Match::exact, [&](auto& a) {
    return kernels::Gemm<BFloat16, float>{a.floats(out * in, integers),
                                          a.input(tokens * out, integers),
                                          a.input(tokens * in, integers),
                                          out,
                                          in,
                                          tokens,
                                          true,
                                          false,
                                          true};
  });
}

TEST_CASE("CUDA kernels reach past element 2^31") {
  constexpr Index boundary = Index{1} << 31, columns = 1024, count = boundary + columns;
  Queue queue;
  void* memory = nullptr;
  check(cudaMalloc(&memory, to_size((count + columns) * bytes_of<BFloat16>)), "cudaMalloc");
  const Owned<void*, cudaFree> owned(memory);
  auto* x = static_cast<BFloat16*>(memory);
  BFloat16* bias = x + count;
  check(cudaMemsetAsync(x, 0x40, to_size((count + columns) * bytes_of<BFloat16>), queue.stream()),
        "cudaMemsetAsync");  // 3 everywhere
  compute(queue, kernels::Add<BFloat16>{x, x, x, count});
  compute(queue, kernels::map_values(
                     functions::Sum{},
                     kernels::MapLayout::matrix(count / columns, columns, {columns, columns, 0}), x,
                     x, bias));
  for (const Index i : {Index{0}, boundary - 1, boundary, count - 1}) {
    BFloat16 value{};
    check(cudaMemcpyAsync(&value, x + i, sizeof value, cudaMemcpyDeviceToHost, queue.stream()),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(queue.stream()), "cudaStreamSynchronize");
    CHECK(to_float(value) == 9.0F);
  }
}

}  // namespace
}  // namespace zeropar::kernel_test::large_test

TEST_SUITE_END();
