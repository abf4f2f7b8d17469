// The kernels in which each result depends on a few elements: memory, element-wise, dropout,
// positions.

#include <doctest/doctest.h>

#include "harness.hpp"
#include "support/packed.hpp"
#include "zeropar/backend/cpu/documents.hpp"
#include "zeropar/backend/cpu/dropout.hpp"
#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/cpu/embedding.hpp"
#include "zeropar/backend/cpu/memory.hpp"
#include "zeropar/backend/cpu/rotary.hpp"
#include "zeropar/backend/cuda/documents.hpp"
#include "zeropar/backend/cuda/dropout.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/embedding.hpp"
#include "zeropar/backend/cuda/memory.hpp"
#include "zeropar/backend/cuda/rotary.hpp"

namespace zeropar::kernel_test::elementwise_test {
namespace {

/// Nothing, less than a pack, one pack, and several blocks with a tail.
constexpr Index counts[] = {0, 1, 7, 8, 2 * 2048 + 13};

std::vector<std::uint8_t> random_bytes(std::uint64_t stream, Index count) {
  std::vector<std::uint8_t> bytes(to_size(count));
  for (Index i = 0; i < count; ++i) {
    bytes[to_size(i)] = static_cast<std::uint8_t>(random_bits(stream, i));
  }
  return bytes;
}

/// Ordinary values after those at which an activation saturates, bends or fails.
Values with_extremes(std::uint64_t stream) {
  return [ordinary = uniform(stream, -6.0F, 6.0F)](Index i) {
    constexpr float extremes[] = {0.0F, -0.0F, -100.0F, 12.0F, -88.0F, not_a_number};
    return i < 6 ? extremes[i] : ordinary(i);
  };
}

TEST_CASE("CUDA Clear and Fill") {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    harness.compare<float>(Match::exact, [&](Memory& memory) {
      return kernels::Clear{memory.copy_of(random_bytes(1, n)), n};
    });
    harness.compare<float>(
        Match::exact, [&](Memory& memory) { return kernels::Fill{memory.floats(n), n, 0.3F}; });
  }
}

TEST_CASE("CUDA Copy moves its rows and leaves the gaps") {
  struct Case {
    Index bytes, rows, to_pitch, from_pitch;
  };
  Harness harness;
  for (const Case c : {Case{0, 3, 4, 4}, Case{5, 0, 8, 8}, Case{1001, 1, 0, 0}, Case{24, 5, 24, 24},
                       Case{48, 70, 48, 160}, Case{4112, 3, 8224, 4112}, Case{6, 300, 10, 6},
                       Case{7, 9, 7, 11}, Case{32, 4, 32, 0}}) {
    CAPTURE(c.bytes);
    const auto span = [&](Index pitch) {
      return (std::max<Index>(c.rows - 1, 0) * pitch) + c.bytes;
    };
    harness.compare<float>(Match::exact, [&](Memory& memory) {
      return kernels::Copy{memory.copy_of(random_bytes(1, span(c.to_pitch))),
                           memory.copy_of(random_bytes(2, span(c.from_pitch))),
                           c.bytes,
                           c.rows,
                           c.to_pitch,
                           c.from_pitch};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA Convert rounds to nearest even", T, float, BFloat16, Float16) {
  const Values values = [ordinary = uniform(1)](Index i) {
    // Ties of both 2-byte types in both directions, fp16's two ends, and what is not finite.
    constexpr float edges[] = {0x1.01p0F, 0x1.03p0F, 0x1.002p0F, 0x1.006p0F, 65519.0F,
                               65520.0F,  0x3p-25F,  1e-40F,     -infinity,  not_a_number};
    return i < 10 ? edges[i] : ordinary(i);
  };
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Convert<float, S>{a.output(n), a.floats(n, values), n};
    });
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Convert<S, float>{a.floats(n), a.input(n, values), n};
    });
  }
}

TEST_CASE("CUDA Initialize draws the CPU's weights") {
  using kernels::Distribution;
  Harness harness;
  for (const auto kind : {Distribution::constant, Distribution::uniform, Distribution::normal}) {
    const Match match = kind == Distribution::normal ? Match::close : Match::exact;
    for (const Index n : {0, 1, 777}) {
      const detail::ShardMap map{.run = 24, .stride = 96, .offset = Index{1} << 33};
      harness.compare<float>(Alignment::shifted, match, [&](Memory& memory) {
        return kernels::Initialize{memory.floats(n), n, 5, map, 42, 7, kind, 0.02F};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA Add and AddMany", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    for (const bool in_place : {false, true}) {
      harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
        S* x = a.input(n, with_extremes(1));
        return kernels::Add<S>{in_place ? x : a.output(n), x, a.input(n, uniform(2)), n};
      });
    }
    for (const int summands : {1, 6, n < 100 ? kernels::max_summands : 2}) {
      harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
        kernels::AddMany<S> k{nullptr, {}, summands, n};
        for (int s = 0; s < summands; ++s) k.x[s] = k.y = a.input(n, uniform(to_size(s)));
        if (summands == 1) k.y = a.output(n);  // the others run in place on the last summand
        return k;
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA Accumulate", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Accumulate<S>{a.floats(n, uniform(1)), a.input(n, with_extremes(2)), n};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA Weigh", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    for (const float factor : {1.0F, 0.25F}) {  // exact, whether or not the addition is fused
      for (const bool adds : {false, true}) {
        harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
          return kernels::Weigh<S, float>{a.floats(n, uniform(1)), a.input(n, with_extremes(2)),
                                          a.floats(1, constant(factor)), n, adds};
        });
      }
      harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
        S* x = a.input(n, uniform(2, 1.0F, 2.0F));
        return kernels::Weigh<S, S>{x, x, a.floats(1, constant(factor)), n};
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA Dropout has the CPU's mask in every shard", T, float, BFloat16, Float16) {
  struct Case {
    Index samples, sequence, inner;
    detail::ShardMap map;
  };
  Harness harness;
  // In the last four, one number alone keeps packs from being whole, or aligned to 8.
  for (const Case c :
       {Case{0, 3, 8, {}}, Case{2, 0, 8, {}}, Case{2, 3, 0, {}}, Case{2, 3, 1, {}},
        Case{3, 50, 8, {}}, Case{1, 3, 2056, {}}, Case{2, 3, 37, {1, 3, 2}},
        Case{2, 3, 48, {16, Index{1} << 36, 24}}, Case{2, 3, 24, {6, 16, 0}},
        Case{2, 3, 24, {8, 18, 0}}, Case{2, 3, 24, {8, 16, 3}}, Case{2, 3, 24, {8, 16, 4}}}) {
    INFO(c.inner, " in runs of ", c.map.run, ", ", c.map.stride, " apart, from ", c.map.offset);
    const Index n = c.samples * c.sequence * c.inner;
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      S* x = a.input(n, with_extremes(1));
      return kernels::Dropout<S>{c.samples == 2 ? x : a.output(n),
                                 x,
                                 c.samples,
                                 c.sequence,
                                 c.inner,
                                 {4, 2, 10},
                                 c.map,
                                 noise_in(a, 20000)};
    });
  }
  harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
    return kernels::Dropout<S>{a.output(16), a.input(16, uniform(1)), 1, 2, 8, {}, {}, {}};
  });
}

TEST_CASE("CUDA CountPositions") {
  Harness harness;
  for (const MatrixSize size : {MatrixSize{0, 5}, {3, 0}, {1, 1}, {3, 301}}) {
    harness.compare<float>(Match::exact, [&](Memory& memory) {
      return kernels::CountPositions{
          memory.copy_of(std::vector<Token>(to_size(size.rows * size.columns), -1)),
          size.rows,
          size.columns,
          {4, 150, 1000}};
    });
  }
}

TEST_CASE("CUDA FindDocuments") {
  Harness harness;
  const Index blocks = harness.multiprocessors() * detail::cuda::resident_sweep_blocks;
  // Fewer tokens than threads, a token each, several each, and more rows than blocks.
  for (const test::Packed& packed :
       {test::Packed(), test::Packed::edge_cases(0), test::Packed::edge_cases(1),
        test::Packed::edge_cases(256), test::Packed::edge_cases(1301),
        test::Packed(3, std::vector(to_size(blocks + 1), std::vector<Index>{1}))}) {
    CAPTURE(packed.length());
    harness.compare<float>(Alignment::shifted, Match::exact, [&](Memory& memory) {
      return kernels::FindDocuments{
          memory.copy_of(std::vector(to_size(packed.tokens.size()), kernels::Span{-1, -1})),
          memory.copy_of(std::vector(packed.tokens.begin(), packed.tokens.end())), packed.rows(),
          packed.length(), test::Packed::end};
    });
  }
}

TEST_CASE("CUDA positions, counted and rotary, restart in each document") {
  Harness harness;
  const test::Packed packed = test::Packed::edge_cases(72);
  const detail::PositionMap positions{12, 12, 24};  // the second of a ring of three
  const Index rows = packed.rows() * 24;
  const auto table = [&](Memory& memory) {
    return kernels::DocumentTable{memory.copy_of(packed.spans()), packed.length()};
  };
  harness.compare<float>(Match::exact, [&](Memory& memory) {
    return kernels::CountPositions{memory.copy_of(std::vector<Token>(to_size(rows), -1)),
                                   packed.rows(), 24, positions, table(memory)};
  });
  harness.compare<BFloat16>(Match::close, [&](Arrays<BFloat16, BFloat16>& a) {
    return kernels::Rotary<BFloat16>{a.output(rows * 48),
                                     a.input(rows * 48, uniform(1)),
                                     a.floats(packed.length() * 16, uniform(2, -1.0F, 1.0F)),
                                     rows,
                                     24,
                                     3,
                                     16,
                                     false,
                                     positions,
                                     table(a)};
  });
}

TEST_CASE("CUDA sweeps loop when the grid is at its limit") {
  Harness harness;
  const Index threads = detail::cuda::sweep_shape(harness.queue(), Index{1} << 40).grid.x *
                        Index{detail::cuda::sweep_threads};
  const Index n = (threads * 4) + 1234;
  harness.compare<float>(Match::exact, [&](Memory& memory) {
    float* x = memory.floats(n, uniform(1));
    return kernels::Add<float>{x, x, memory.floats(n, uniform(2)), n};
  });
}

template <class T, class Function>
void check_activation(Harness& harness, Index n) {
  INFO(typeid(Function).name());
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    return kernels::map_values(Function{}, kernels::MapLayout::dense(n), a.output(n),
                               a.input(n, with_extremes(1)));
  });
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    S* dy = a.input(n, uniform(2));
    return kernels::map_gradients(Function{}, kernels::MapLayout::dense(n), {dy}, dy,
                                  a.input(n, with_extremes(1)));
  });
}

TEST_CASE_TEMPLATE("CUDA activations", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    check_activation<T, functions::Relu>(harness, n);
    check_activation<T, functions::Silu>(harness, n);
    check_activation<T, functions::Gelu>(harness, n);
    check_activation<T, functions::Sigmoid>(harness, n);
    check_activation<T, functions::Tanh>(harness, n);
  }
}

TEST_CASE_TEMPLATE("CUDA SwiGLU", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Index n : counts) {
    CAPTURE(n);
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::map_values(functions::SwiGlu{}, kernels::MapLayout::dense(n), a.output(n),
                                 a.input(n, with_extremes(1)), a.input(n, uniform(2)));
    });
    for (const bool in_place : {false, true}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        S* gate = a.input(n, with_extremes(1));
        S* up = a.input(n, uniform(2));
        return kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                      {in_place ? gate : a.output(n), in_place ? up : a.output(n)},
                                      a.input(n, uniform(3)), gate, up);
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA SwiGLU on the halves of each row", T, float, BFloat16, Float16) {
  Harness harness;
  for (const MatrixSize size : {MatrixSize{0, 8}, {3, 0}, {5, 7}, {1100, 24}, {19, 2056}}) {
    CAPTURE(size.columns);
    const Index half = size.columns;
    const Index n = size.rows * half;
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      const S* both = a.input(2 * n, with_extremes(1));
      return kernels::map_values(
          functions::SwiGlu{},
          kernels::MapLayout::matrix(size.rows, half, {half, 2 * half, 2 * half}), a.output(n),
          both, both + half);
    });
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      S* both = a.input(2 * n, uniform(1));
      return kernels::map_gradients(
          functions::SwiGlu{},
          kernels::MapLayout::matrix(size.rows, half, {2 * half, half, 2 * half, 2 * half}),
          {both, both + half}, a.input(n, uniform(3)), both, both + half);
    });
  }
}

TEST_CASE_TEMPLATE("CUDA Rotary on some columns of wider rows", T, float, BFloat16, Float16) {
  Harness harness;
  constexpr Index rows = 14, width = 3 * Index{16};
  for (const Index pitch : {width + 16, width + 3}) {
    for (const bool inverse : {false, true}) {
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        kernels::Rotary<S> k{a.input(rows * pitch, uniform(1)),
                             a.input(rows * pitch, uniform(2)),
                             a.floats(Index{7} * 16, uniform(3)),
                             rows,
                             7,
                             3,
                             16,
                             inverse};
        (inverse ? k.y_pitch : k.x_pitch) = pitch;
        return k;
      });
    }
  }
}

TEST_CASE_TEMPLATE("CUDA maps over broadcast operands", T, float, BFloat16, Float16) {
  Harness harness;
  const Shape shapes[][2] = {{{0, 8}, {8}},
                             {{3, 0}, {0}},
                             {{301, 1}, {1}},
                             {{5, 7}, {7}},
                             {{1100, 24}, {24}},
                             {{19, 2056}, {19, 1}},
                             {{3, 5, 16}, {3, 1, 16}},
                             {{2, 3, 4, 5}, {2, 1, 4, 1}}};
  for (const auto& pair : shapes) {
    const Shape &whole = pair[0], &part = pair[1];
    INFO(to_string(whole), " with ", to_string(part));
    const Index n = whole.elements();
    const kernels::Strides dense = kernels::strides_of(whole, whole.dims());
    const kernels::Strides repeated = kernels::strides_of(part, whole.dims());
    const auto layout = kernels::MapLayout::of(whole, std::array{dense, dense, repeated});
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      S* x = a.input(n, uniform(1));
      return kernels::map_values(functions::Sum{-1.0F}, layout, x, x,
                                 a.input(part.elements(), uniform(2)));
    });
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::map_multiple(kernels::MapLayout::of(whole, std::array{dense, repeated}),
                                   a.output(n), a.input(part.elements(), uniform(2)), 0.5F);
    });
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::map_gradients(
          functions::Product{},
          kernels::MapLayout::of(whole, std::array{dense, dense, dense, repeated}),
          {n % 2 == 0 ? nullptr : a.output(n), a.output(n)}, a.input(n, uniform(1)),
          a.input(n, uniform(2)), a.input(part.elements(), uniform(3)));
    });
  }
}

TEST_CASE_TEMPLATE("CUDA Transpose", T, float, BFloat16, Float16) {
  Harness harness;
  for (const Shape& s :
       {Shape{0, 2, 1, 3}, Shape{1, 70, 1, 33}, Shape{3, 5, 2, 64}, Shape{300, 2, 1, 3}}) {
    harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
      return kernels::Transpose<S>{
          a.output(s.elements()), a.input(s.elements(), uniform(1)), s[0], s[1], s[2], s[3]};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA Rotary", T, float, BFloat16, Float16) {
  struct Case {
    Index rows, sequence, heads, head_size;
  };
  Harness harness;
  const Index long_sequence = harness.multiprocessors() * 33;  // so that warps take several rows
  for (const Case c : {Case{0, 0, 2, 16}, Case{4, 2, 0, 16}, Case{1, 1, 1, 2}, Case{22, 11, 5, 128},
                       Case{13, 5, 3, 48}, Case{3, 9, 37, 6}, Case{4, 2, 2, 528},
                       Case{5 * long_sequence, long_sequence, 1, 16}}) {
    CAPTURE(c.rows);
    CAPTURE(c.head_size);
    const Index n = c.rows * c.heads * c.head_size;
    for (const bool inverse : {false, true}) {
      const detail::PositionMap positions{2, c.sequence / 2, inverse ? 5 : 0};
      harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
        S* x = a.input(n, uniform(1));
        return kernels::Rotary<S>{inverse ? x : a.output(n),
                                  x,
                                  a.floats((c.sequence + 7) * c.head_size, uniform(2, -1.0F, 1.0F)),
                                  c.rows,
                                  c.sequence,
                                  c.heads,
                                  c.head_size,
                                  inverse,
                                  positions};
      });
    }
  }
}

TEST_CASE("CUDA element-wise gradients pass an fp16 overflow on, as the CPU's do") {
  using T = Float16;
  constexpr Index n = 32;
  const Values dy = planted(uniform(1), 3, infinity);
  const Values x = planted(uniform(2), 3, -3.0F);  // where relu has no slope
  Harness harness;
  const auto backward = [&]<class Function>() {
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::map_gradients(Function{}, kernels::MapLayout::dense(n), {a.output(n)},
                                    a.input(n, dy), a.input(n, x));
    });
  };
  backward.template operator()<functions::Relu>();
  backward.template operator()<functions::Silu>();
  backward.template operator()<functions::Gelu>();
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    return kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                  {a.output(n), a.output(n)}, a.input(n, dy), a.input(n, x),
                                  a.input(n, x));
  });
  harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
    return kernels::Rotary<S>{a.output(n), a.input(n, dy), a.floats(n, uniform(3)), 2, 2, 1, n / 2,
                              true};
  });
  harness.compare<T>(Match::exact, [&]<class S>(Arrays<S, T>& a) {
    const S* large = a.input(n, constant(40000.0F));
    return kernels::Add<S>{a.output(n), large, large, n};
  });
}

}  // namespace
}  // namespace zeropar::kernel_test::elementwise_test
