// The kernels that bring their own code and that every model compiles, in each dtype and alignment.
// The others run within whole models.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "zeropar/backend/cpu/cached_attention.hpp"
#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/cpu/portable.hpp"
#include "zeropar/backend/cpu/reduce.hpp"
#include "zeropar/backend/cuda/cached_attention.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/reduce.hpp"
#include "zeropar/backend/cuda/scan.hpp"
#include "zeropar/backend/portable/accuracy.hpp"
#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/backend/portable/mora.hpp"
#include "zeropar/backend/portable/routing.hpp"
#include "zeropar/backend/portable/rows.hpp"
#include "zeropar/backend/portable/softmax.hpp"

namespace zeropar::kernel_test::portable_test {

TEST_CASE_TEMPLATE("CUDA layer norm agrees with the CPU in packs and in single elements", T, float,
                   BFloat16, Float16) {
  Harness harness;
  for (const Index columns : {7, 8, 2104}) {
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::LayerNormForward<S>{{},
                                          a.output(3 * columns),
                                          a.output(3 * columns),
                                          a.floats(3),
                                          a.input(3 * columns, uniform(1, 0, 5)),
                                          a.input(columns, uniform(2)),
                                          a.input(columns, uniform(3)),
                                          3,
                                          columns,
                                          1e-5F};
    });
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::LayerNormBackward<S>{{},
                                           a.input(3 * columns, uniform(1)),
                                           a.input(3 * columns, uniform(2)),
                                           a.input(3 * columns, uniform(3)),
                                           a.floats(3, uniform(4)),
                                           a.input(columns, uniform(5)),
                                           3,
                                           columns,
                                           columns == 8};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA adapters' kernels agree with the CPU", T, float, BFloat16, Float16) {
  Harness harness;
  harness.compare<T>(Match::exact, []<class S>(Arrays<S, T>& a) {
    return kernels::Scale<S>{a.output(700), a.input(700, uniform(1)), 700, 0.3F};
  });
  const kernels::MoraShape shape{3, 4, 2, 12, 6, {2, 4, 2}};  // the second half of three segments
  for (const bool transposed : {false, true}) {
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::MoraCompress<S>{{},
                                      a.output(transposed ? 18 : 24),
                                      a.input(24, uniform(1)),
                                      a.floats(8, uniform(2)),
                                      shape,
                                      transposed};
    });
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::MoraExpand<S>{
          {}, a.input(24, uniform(1)), a.input(24, uniform(2)), shape, transposed};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA sums and maxima along rows and down columns", T, float, BFloat16,
                   Float16) {
  Harness harness;
  for (const Index width : {0, 7, 8, 2104, 24'000}) {
    for (const bool largest : {false, true}) {
      const Values x = planted(uniform(1), 5, largest ? not_a_number : 1.0F);
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::ReduceRows<S>{
            {}, a.output(3), a.input(3 * width, uniform(1, 0, 1)), 3, width, largest, 0.5F};
      });
      if (width > 2104) continue;
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::ReduceColumns<S>{
            a.output(2 * width), a.input(2 * width * 37, x), 2, 37, width, largest, 0.5F};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA softmax and its gradient, with the row kept or read again", T, float,
                   BFloat16) {
  Harness harness;
  for (const Index width : {7, 2104, 24'000}) {
    for (const bool logarithm : {false, true}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        const S* x = a.input(2 * width, planted(uniform(1), 3, -infinity));
        return kernels::SoftmaxRows<S>{{},        x,       2,          width, a.output(2 * width),
                                       logarithm, nullptr, a.output(2)};
      });
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        return kernels::SoftmaxGradients<S>{{},
                                            a.output(2 * width),
                                            nullptr,
                                            a.input(2 * width, uniform(1, 0, 1)),
                                            a.input(2 * width, uniform(2, -1, 0)),
                                            2,
                                            width,
                                            logarithm};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA finds the rows whose label comes first", T, float, BFloat16, Float16) {
  Harness harness;
  // Each row's largest logit, 4, is in the columns 4 and 9 of the shard that starts at 10.
  const Values logits = [](Index i) { return static_cast<float>(i % 5); };
  const std::vector<Token> labels{14, 19, 12, 3, ignored_label};
  const std::vector<kernels::RowSummary> summaries(labels.size(), {4.0F, 1.0F, 0.0F});
  harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
    return kernels::FindHits<S>{{},
                                a.floats(5),
                                a.input(50, logits),
                                a.copy_of(summaries),
                                1,
                                0,
                                {a.copy_of(labels), a.floats(5, constant(0.5F)), 5},
                                10,
                                10};
  });
}

TEST_CASE_TEMPLATE("CUDA attention over a cache agrees with the CPU", T, float, BFloat16, Float16) {
  Harness harness;
  struct Case {
    Index heads, kv_heads, size, longest;
    float cap;
  };
  // One sample has only its new token, one has three pieces, and one starts within the cache.
  constexpr Index capacity = 300;
  const std::vector<kernels::Span> spans{{0, capacity}, {-290, 10}, {-140, 100}};
  for (const Case c : {Case{4, 2, 3, 291, 0.0F},
                       {10, 1, 16, 291, 2.0F},
                       {2, 2, 64, 33, 0.0F},
                       {2, 1, 736, 9, 0.0F}}) {
    const auto shape = [&](Memory& memory) {
      return kernels::CacheShape{3,        c.heads,   c.kv_heads,           c.size,
                                 capacity, c.longest, memory.copy_of(spans)};
    };
    const Index token = 3 * c.kv_heads * c.size, queries = 3 * c.heads * c.size;
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::AppendToCache<S>{{},
                                       a.input(token * capacity, uniform(1)),
                                       a.input(token * capacity, uniform(2)),
                                       a.input(token, uniform(3)),
                                       a.input(token, uniform(4)),
                                       shape(a)};
    });
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::AttendToCache<S>{a.output(queries),
                                       a.input(queries, uniform(1)),
                                       a.input(token * capacity, uniform(2)),
                                       a.input(token * capacity, uniform(3, 0, 2)),
                                       shape(a),
                                       1.5F,
                                       c.cap};
    });
  }
}

TEST_CASE("CUDA admits tokens to experts in their order, over several scans of a block") {
  constexpr Index samples = 2, length = 600, held = 300, experts = 5;
  std::vector<kernels::Choice> choices;
  for (Index token = 0; token < samples * length; ++token) {
    const auto first = static_cast<std::int32_t>(random_bits(1, token) % experts);
    choices.push_back({first, 1, 0.5F});
    choices.push_back({(first + 1) % 5, token % 3 == 0 ? 0 : 1, 0.25F});
  }
  Harness().compare<float>(Alignment::aligned, Match::exact, [&](Memory& memory) {
    return kernels::AdmitTokens{
        {},
        {Gate::gshard,
         {samples, length, held, {150, 150, 0}},
         experts,
         2,
         130,
         nullptr,
         memory.copy_of(choices),
         memory.copy_of(std::vector<kernels::Load>(samples * experts)),
         memory.copy_of(std::vector<kernels::RowNumber>(samples * held * 2, -1)),
         memory.floats(samples * held * 2)}};
  });
}

}  // namespace zeropar::kernel_test::portable_test
