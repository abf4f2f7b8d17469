// The kernels that reduce over rows or columns: sums, RMSNorm and the losses.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "zeropar/backend/cpu/loss.hpp"
#include "zeropar/backend/cpu/norm.hpp"
#include "zeropar/backend/cpu/reduce.hpp"
#include "zeropar/backend/cuda/loss.hpp"
#include "zeropar/backend/cuda/norm.hpp"
#include "zeropar/backend/cuda/reduce.hpp"

namespace zeropar::kernel_test::reduction_test {
namespace {

/// Nothing, less than a pack, one block, and several blocks with a tail.
constexpr Index counts[] = {0, 1, 7, 1000, 3 * 8192 + 13};

/// Mostly positive: a long sum of them has no cancellation to magnify its rounding.
Values summands(std::uint64_t stream) { return uniform(stream, -0.5F, 2.0F); }

TEST_CASE_TEMPLATE("CUDA Total and SquaredDistance, and their gradients", T, float, BFloat16,
                   Float16) {
  Harness harness;
  const Values before = constant(3.0F);
  for (const Index n : counts) {
    CAPTURE(n);
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Total<S>{a.floats(1, before), a.input(n, summands(1)), n};
    });
    for (const bool has_target : {false, true}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::SquaredDistance<S>{a.floats(1, before), a.input(n, uniform(1)),
                                           has_target ? a.floats(n, uniform(2)) : nullptr, n};
      });
    }
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::TotalBackward<S>{a.output(n), a.floats(1, constant(0.3F)), n};
    });
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::SquaredDistanceBackward<S>{a.output(n),
                                                 a.input(n, uniform(1)),
                                                 a.floats(n, uniform(2)),
                                                 a.floats(1, constant(0.3F)),
                                                 -2.0F,
                                                 n};
    });
  }
}

TEST_CASE("CUDA SquaredDistance sees each element of a long gradient once, finite or not") {
  Harness harness;
  const Index n = (harness.multiprocessors() * 40'000) + 5;  // several batches to a thread
  // Squares of 0 and 1 add exactly in any order, so one element too many or too few shows.
  const Values bits = [](Index i) { return static_cast<float>(random_bits(1, i) % 2); };
  for (const float last : {1.0F, infinity, not_a_number}) {
    harness.compare<float>(Alignment::shifted, Match::exact, [&](Memory& memory) {
      return kernels::SquaredDistance<float>{memory.floats(1, constant(0.0F)),
                                             memory.floats(n, planted(bits, n - 1, last)), nullptr,
                                             n};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA ColumnSum", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size :
       {MatrixSize{0, 8}, {3, 0}, {0, 1}, {9001, 1}, {1, 8}, {5, 7}, {2100, 3}, {150, 264}}) {
    CAPTURE(size.rows);
    CAPTURE(size.columns);
    const Index n = size.rows * size.columns;
    for (const bool has_b : {false, true}) {
      const bool accumulate = has_b;
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::ColumnSum<S>{a.floats(size.columns, accumulate ? summands(3) : Values{}),
                                     a.input(n, summands(1)),
                                     has_b ? a.input(n, summands(2)) : nullptr,
                                     size.rows,
                                     size.columns,
                                     accumulate};
      });
    }
  }
}

/// Empty; narrow and odd; rows that share a block, in several turns; a part of the second pack; the
/// widest row held in registers, and the next.
template <class T>
std::vector<MatrixSize> norm_sizes(const Harness& harness) {
  const Index widest = 16384 / bytes_of<T>;
  return {{0, 64},  {1, 1},      {3, 37},        {(harness.multiprocessors() * 70) + 3, 16},
          {7, 776}, {3, widest}, {2, widest + 8}};
}

/// Any two of them add exactly in fp16, so the CPU's fp32 kernel has the sum that the GPU rounds.
/// In bf16 they do not, which tests that rounding.
Values multiples_of_a_512th(std::uint64_t stream) {
  return [values = uniform(stream)](Index i) { return std::round(values(i) * 512.0F) / 512.0F; };
}

TEST_CASE_TEMPLATE("CUDA RmsNormForward", T, float, BFloat16, Float16) {
  enum class Residual : std::uint8_t { none, separate, in_place };
  Harness harness;
  for (const MatrixSize size : norm_sizes<T>(harness)) {
    CAPTURE(size.rows);
    CAPTURE(size.columns);
    const Index n = size.rows * size.columns;
    for (const Residual residual : {Residual::none, Residual::separate, Residual::in_place}) {
      CAPTURE(static_cast<int>(residual));
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        // The NaN spoils the second row, and no other.
        S* x = a.input(n, planted(multiples_of_a_512th(1), size.columns, not_a_number));
        kernels::RmsNormForward<S> k{
            a.output(n), a.floats(size.rows), x,    a.input(size.columns, uniform(2)),
            size.rows,   size.columns,        0.01F};
        if (residual != Residual::none) k.residual = a.input(n, multiples_of_a_512th(3));
        k.sum = residual == Residual::separate ? a.output(n) : x;
        return k;
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA RmsNormBackward", T, float, BFloat16, Float16) {
  enum class Output : std::uint8_t { none, overwritten, accumulated };
  struct Outputs {
    Output dx, dweight;
  };
  Harness harness;
  for (const MatrixSize size : norm_sizes<T>(harness)) {
    CAPTURE(size.rows);
    CAPTURE(size.columns);
    const Index n = size.rows * size.columns;
    for (const Outputs outputs : {Outputs{Output::overwritten, Output::accumulated},
                                  {Output::accumulated, Output::none},
                                  {Output::none, Output::overwritten}}) {
      CAPTURE(static_cast<int>(outputs.dx));
      const bool adds_dx = outputs.dx == Output::accumulated;
      const bool adds_dweight = outputs.dweight == Output::accumulated;
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        S* dx = a.input(n, adds_dx ? uniform(5) : Values{});
        float* dweight = a.floats(size.columns, adds_dweight ? summands(6) : Values{});
        return kernels::RmsNormBackward<S>{outputs.dx != Output::none ? dx : nullptr,
                                           outputs.dweight != Output::none ? dweight : nullptr,
                                           a.input(n, summands(1)),
                                           a.input(n, summands(2)),
                                           a.floats(size.rows, uniform(3, 0.5F, 1.5F)),
                                           a.input(size.columns, uniform(4)),
                                           size.rows,
                                           size.columns,
                                           adds_dx,
                                           adds_dweight};
      });
    }
  }
}

constexpr Index first_column = 100;

/// In turn: the shard's first and last column, one within, either neighbouring shard, and ignored.
/// A mask gives every seventh row no weight.
kernels::Targets make_targets(Memory& memory, MatrixSize size, bool masked) {
  std::vector<Token> labels;
  for (Index row = 0; row < size.rows; ++row) {
    const Index choices[] = {0,  size.columns - 1, size.columns / 3,
                             -1, size.columns,     ignored_label - first_column};
    labels.push_back(static_cast<Token>(first_column + choices[row % 6]));
  }
  const Values mask = [](Index row) { return static_cast<float>((row + 1) % 7) / 4.0F; };
  return {memory.copy_of(labels), masked ? memory.floats(size.rows, mask) : nullptr, size.rows};
}

constexpr MatrixSize logit_sizes[] = {{0, 8}, {3, 0}, {6, 1}, {13, 37}, {7, 512}, {7, 5003}};

TEST_CASE_TEMPLATE("CUDA SummarizeLogits", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size : logit_sizes) {
    CAPTURE(size.columns);
    // Row 1 is masked out, row 2 in part, and row 3 rises all along, far beyond exp's range.
    const Values logits = [&, ordinary = uniform(1, -8.0F, 8.0F)](Index i) {
      const Index row = i / size.columns;
      const Index column = i % size.columns;
      if (row == 1 || (row == 2 && column < size.columns / 2)) return -infinity;
      if (row == 3) return 100.0F * static_cast<float>(column) / static_cast<float>(size.columns);
      return row == 4 && column == 5 ? not_a_number : ordinary(i);
    };
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::SummarizeLogits<S>{
          reinterpret_cast<kernels::RowSummary*>(a.floats(3 * size.rows)),
          a.input(size.rows * size.columns, logits), make_targets(a, size, false), size.columns,
          first_column};
    });
  }
}

TEST_CASE("CUDA CountTargets and CrossEntropyForward") {
  Harness harness;
  for (const Index rows : {0, 1, 45, 2500}) {
    CAPTURE(rows);
    for (const Index shards : {1, 3}) {
      const bool masked = shards > 1;
      harness.compare<float>(Match::exact, [&](Memory& memory) {
        return kernels::CountTargets{memory.floats(1, constant(2.0F)),
                                     make_targets(memory, {rows, 50}, masked)};
      });
      std::vector<kernels::RowSummary> summaries;
      summaries.reserve(to_size(shards * rows));
      for (Index i = 0; i < shards * rows; ++i) {
        summaries.push_back(i / rows == 1 ? kernels::RowSummary{-infinity, 0.0F, 0.0F}
                                          : kernels::RowSummary{uniform(1, 2.0F, 9.0F)(i),
                                                                uniform(2, 1.0F, 40.0F)(i),
                                                                uniform(3, -1.0F, 1.0F)(i)});
      }
      harness.compare<float>(Match::close, [&](Memory& memory) {
        return kernels::CrossEntropyForward{memory.floats(1, constant(2.0F)), memory.floats(rows),
                                            memory.copy_of(summaries), shards,
                                            make_targets(memory, {rows, 50}, masked)};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA CrossEntropyBackward", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size : logit_sizes) {
    CAPTURE(size.columns);
    const Index n = size.rows * size.columns;
    // The ignored row's NaN must not reach its gradient.
    const Values logits = planted(uniform(1, -4.0F, 4.0F), 5 * size.columns, not_a_number);
    for (const bool in_place : {false, true}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        S* x = a.input(n, logits);
        return kernels::CrossEntropyBackward<S>{in_place ? x : a.output(n),
                                                x,
                                                a.floats(size.rows, uniform(2, 4.0F, 6.0F)),
                                                a.floats(1, constant(0.7F)),
                                                make_targets(a, size, in_place),
                                                size.columns,
                                                first_column};
      });
    }
  }
}

TEST_CASE("CUDA gradients of losses overflow fp16 and RMSNorm's pass that on, as the CPU's do") {
  using T = Float16;
  constexpr MatrixSize size{6, 16};
  constexpr Index n = size.rows * size.columns;
  const Values seed = constant(0x1p32F);
  Harness harness;
  harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
    return kernels::TotalBackward<S>{a.output(n), a.floats(1, seed), n};
  });
  harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
    return kernels::CrossEntropyBackward<S>{
        a.output(n),       a.input(n, uniform(1)),       a.floats(size.rows, constant(4.0F)),
        a.floats(1, seed), make_targets(a, size, false), size.columns,
        first_column};
  });
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    return kernels::RmsNormBackward<S>{a.output(n),
                                       a.floats(size.columns),
                                       a.input(n, planted(summands(1), 3, infinity)),
                                       a.input(n, summands(2)),
                                       a.floats(size.rows, constant(1.0F)),
                                       a.input(size.columns, uniform(4)),
                                       size.rows,
                                       size.columns,
                                       false,
                                       false};
  });
}

}  // namespace
}  // namespace zeropar::kernel_test::reduction_test
