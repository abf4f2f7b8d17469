#include "backend/cpu/arrays.hpp"

namespace test::matrix_test {

TEST_SUITE_BEGIN("backend");

namespace {

template <class T, class Out>
void check_gemm(Index m, Index n, Index k) {
  Array<T> a(m * k, 1), b(k * n, 2);
  const Array<Out> before(m * n, 3);
  for (int variant = 0; variant < 4; ++variant) {
    const bool transpose_a = (variant & 1) != 0;
    const bool transpose_b = (variant & 2) != 0;
    std::vector<double> product;
    product.reserve(zp::detail::to_size(m * n));
    for (Index i = 0; i < m * n; ++i) {
      product.push_back(sum_over(k, [&](Index p) {
        return a[transpose_a ? (p * m) + (i / n) : (i / n * k) + p] *
               b[transpose_b ? (i % n * k) + p : (p * n) + (i % n)];
      }));
    }
    for_each_path([&](cpu::Workers& workers) {
      for (int way = 0; way < 4; ++way) {
        INFO(m, " x ", n, " x ", k, ", variant ", variant, ", way ", way);
        const bool accumulate = (way & 1) != 0;
        Array<Out> c = before;
        if (!accumulate) std::fill_n(c.data(), m * n, zp::from_float<Out>(NAN));
        const kernels::Gemm<T, Out> gemm{c.data(), a.data(),    b.data(),    m,         n,
                                         k,        transpose_a, transpose_b, accumulate};
        if (way >= 2 && m * n * k > 0) {
          cpu::builtin_gemm(workers, gemm);
        } else {
          cpu::compute(workers, gemm);
        }
        c.check(
            [&](Index i) {
              return product[zp::detail::to_size(i)] + (accumulate ? before[i] : 0.0);
            },
            2e-7 * static_cast<double>(k + 2));
      }
    });
  }
}

}  // namespace

TEST_CASE("matrix products match fp64, through oneDNN and the built-in code") {
  const Index sizes[][3] = {{1, 1, 1},     {0, 3, 2},     {3, 2, 0},      {7, 19, 5},
                            {50, 259, 9},  {13, 17, 530}, {1100, 3, 260}, {12, 64, 1030},
                            {7, 520, 513}, {8, 203, 67},  {100, 5, 71},   {67, 8, 64}};
  for (const auto& [m, n, k] : sizes) {
    check_gemm<float, float>(m, n, k);
    check_gemm<zp::BFloat16, float>(m, n, k);
    check_gemm<zp::BFloat16, zp::BFloat16>(m, n, k);
    check_gemm<zp::Float16, float>(m, n, k);
    check_gemm<zp::Float16, zp::Float16>(m, n, k);
  }
}

#ifdef ZEROPAR_WITH_ONEDNN
TEST_CASE("oneDNN takes the products that it has instructions for") {
  cpu::OneDnn onednn(1);
  Array<float> a(4096, 1), c(4096, 2);
  const auto takes = [&](zp::DType in) {
    return onednn.multiply({in, zp::DType::fp32, 64, 64, 64, false, true, false}, a.data(),
                           a.data(), c.data());
  };
  CHECK(takes(zp::DType::fp32));
  if (zp::Cpu::prefers_bf16()) CHECK(takes(zp::DType::bf16));
}
#endif

}  // namespace test::matrix_test
