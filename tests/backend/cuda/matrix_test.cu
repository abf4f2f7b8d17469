// The kernels that apply a weight matrix: the product and the embedding.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "zeropar/backend/cpu/embedding.hpp"
#include "zeropar/backend/cpu/gemm.hpp"
#include "zeropar/backend/cuda/embedding.hpp"
#include "zeropar/backend/cuda/grouped_gemm.hpp"

namespace zeropar::kernel_test::matrix_test {
namespace {

/// Multiples of 1/16 within [-2, 2]. Their sums and products are exact in fp32 in any order, on
/// tensor cores too, and inexact in a 2-byte type.
Values sixteenths(std::uint64_t stream) {
  return [=](Index i) { return (static_cast<float>(random_bits(stream, i) % 65) - 32.0F) / 16.0F; };
}

TEST_CASE_TEMPLATE("CUDA Gemm", T, float, BFloat16, Float16) {
  struct Size {
    Index m, n, k;
  };
  Harness harness;
  for (const Size s : {Size{0, 3, 4}, Size{3, 0, 4}, Size{3, 5, 0}, Size{1, 1, 1}, Size{5, 7, 3},
                       Size{16, 24, 72}}) {
    for (int options = 0; options < 8; ++options) {
      CAPTURE(s.k);
      CAPTURE(options);
      const bool transpose_a = (options & 1) != 0;
      const bool transpose_b = (options & 2) != 0;
      const bool accumulate = (options & 4) != 0;
      const Values before = accumulate ? sixteenths(3) : Values{};
      const auto product = [&]<class S, class Out>(Arrays<S, T>& a, Out* c) {
        return kernels::Gemm<S, Out>{c,
                                     a.input(s.m * s.k, sixteenths(1)),
                                     a.input(s.k * s.n, sixteenths(2)),
                                     s.m,
                                     s.n,
                                     s.k,
                                     transpose_a,
                                     transpose_b,
                                     accumulate};
      };
      harness.compare<T>(Match::close,
                         [&](auto& a) { return product(a, a.input(s.m * s.n, before)); });
      harness.compare<T>(Match::exact,
                         [&](auto& a) { return product(a, a.floats(s.m * s.n, before)); });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA GroupedGemm, in several calls and with products that it cannot group", T,
                   float, BFloat16, Float16) {
  Harness harness;
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    static std::vector<kernels::Gemm<S, S>> products;
    products.clear();
    for (Index i = 0; i < 160; ++i) {
      const Index m = i % 9, n = 3 + (i % 4), k = i % 2 == 0 ? 8 : 5;
      products.push_back({a.input(m * n, sixteenths(3)), a.input(m * k, sixteenths(1)),
                          a.input(k * n, sixteenths(2)), m, n, k, i % 3 == 0, i % 5 < 2,
                          i % 7 < 3});
    }
    return kernels::GroupedGemm<S>{products};
  });
}

constexpr Index first_row = 10;
constexpr Index table_rows = 300;

/// As in text, a few ids are most of the tokens. Some lie on either side of the table.
std::vector<Token> skewed_ids(Index tokens) {
  const Values draw = uniform(1, 0.0F, 1.0F);
  std::vector<Token> ids;
  for (Index t = 0; t < tokens; ++t) {
    const auto rank = static_cast<Token>(std::pow(draw(t), 6.0F) * 320.0F);
    ids.push_back((17 + (rank * 7)) % 320);
  }
  return ids;
}

/// Ids that, once sorted, make runs of the given lengths; dealt out in a scattered order.
std::vector<Token> runs_of(const std::vector<int>& lengths) {
  std::vector<Token> ids;
  for (std::size_t run = 0; run < lengths.size(); ++run) {
    ids.insert(ids.end(), to_size(lengths[run]), static_cast<Token>(to_size(first_row) + run));
  }
  for (std::size_t i = 1; i < ids.size(); ++i) {
    std::swap(ids[i], ids[random_bits(2, static_cast<Index>(i)) % (i + 1)]);
  }
  return ids;
}

TEST_CASE_TEMPLATE("CUDA EmbeddingForward", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size : {MatrixSize{0, 8}, {4, 0}, {1, 1}, {700, 7}, {700, 24}, {9, 264}}) {
    CAPTURE(size.rows);
    CAPTURE(size.columns);
    for (const Index rows : {Index{0}, table_rows}) {
      harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
        return kernels::EmbeddingForward<S>{a.output(size.rows * size.columns),
                                            a.input(rows * size.columns, uniform(2)),
                                            a.copy_of(skewed_ids(size.rows)),
                                            size.rows,
                                            size.columns,
                                            first_row,
                                            rows};
      });
    }
  }
}

template <class T>
void check_embedding_backward(Harness& harness, const std::vector<Token>& ids, Index columns,
                              Alignment alignment, Match match, const Values& dy) {
  const auto tokens = static_cast<Index>(ids.size());
  CAPTURE(tokens);
  CAPTURE(columns);
  harness.compare<T>(alignment, match, [&]<class S>(Arrays<S, T>& a) {
    return kernels::EmbeddingBackward<S>{a.floats(table_rows * columns, sixteenths(3)),
                                         a.input(tokens * columns, dy),
                                         a.copy_of(ids),
                                         tokens,
                                         columns,
                                         first_row,
                                         table_rows};
  });
}

TEST_CASE_TEMPLATE("CUDA EmbeddingBackward", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size : {MatrixSize{0, 8}, {4, 0}, {1, 1}, {1100, 7}, {700, 24}}) {
    for (const Alignment alignment : {Alignment::aligned, Alignment::staggered}) {
      // These sums round, so equal bits in two runs show that their order is fixed.
      check_embedding_backward<T>(harness, skewed_ids(size.rows), size.columns, alignment,
                                  Match::close, planted(uniform(2, -0.5F, 2.0F), 9, not_a_number));
    }
  }
}

TEST_CASE("CUDA EmbeddingBackward counts each token once, wherever a run meets a chunk's edge") {
  constexpr int chunk = detail::cuda::chunk_tokens;
  Harness harness;
  for (const std::vector<int>& lengths : {std::vector{chunk, chunk, 1},
                                          {chunk - 1, 2, chunk - 1, chunk + 1},
                                          {1, 2 * chunk, chunk},
                                          {(6 * chunk) + 1},
                                          {chunk, 3 * chunk, 5},
                                          std::vector(260, 1)}) {
    check_embedding_backward<BFloat16>(harness, runs_of(lengths), 8, Alignment::aligned,
                                       Match::exact, sixteenths(2));
  }
  // More columns than one block takes.
  check_embedding_backward<BFloat16>(harness, runs_of({3, chunk, 2}), (4 * chunk) + 4,
                                     Alignment::aligned, Match::exact, sixteenths(2));
}

TEST_CASE("CUDA EmbeddingBackward takes many tokens in rounds") {
  Harness harness;
  check_embedding_backward<BFloat16>(harness, skewed_ids(detail::cuda::round_tokens + 200), 4,
                                     Alignment::aligned, Match::exact, sixteenths(2));
}

}  // namespace
}  // namespace zeropar::kernel_test::matrix_test
