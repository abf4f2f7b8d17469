#pragma once

// Matrix products on blocks that fit the cache. The built-in GEMM and attention are both loops
// around them.

#include "zeropar/backend/cpu/blocks.hpp"

namespace zeropar::detail::cpu {

/// A tile of this many rows, `tile_columns` wide, stays in registers.
inline constexpr Index tile_rows = 6;

template <class Set>
inline constexpr Index tile_columns_of = Index{Set::lanes} * Set::tile_vectors;

constexpr Index tile_columns(Isa isa) {
  return isa >= Isa::avx512 ? tile_columns_of<Avx512>
         : isa == Isa::avx2 ? tile_columns_of<Avx2>
                            : tile_columns_of<Portable>;
}

/// c[rows, columns] (+)= a[rows, depth] b[depth, columns], computed in whole tiles: all three must
/// have room for rows and columns rounded up.
struct TileProduct {
  Rows<float> c;
  const float* a;
  Index a_row_stride, a_depth_stride;
  const float* b;
  Index b_depth_stride;
  Index b_tile_stride;  // from one tile of columns to the next
  Index rows, columns, depth;
  bool accumulate;
};

template <class Set, bool Paired>
ZEROPAR_INLINE inline void multiply_tile(const TileProduct& p, const float* a, const float* b,
                                         float* c) {
  constexpr Index width = Set::tile_vectors;
  const AllLanes<Set> lanes;
  const Index row_stride = p.a_row_stride;
  const Index c_stride = p.c.stride;
  // Plain vectors: g++ would construct an array of `Vec` on the stack, in a loop.
  typename Set::Floats sums[tile_rows][width];
  const auto each_vector = [&](const auto& body) ZEROPAR_INLINE {
    repeat<tile_rows>([&](auto i) ZEROPAR_INLINE {
      repeat<width>([&](auto j) ZEROPAR_INLINE { body(sums[i][j], i, j * Set::lanes); });
    });
  };
  each_vector([](auto& sum, Index, Index) ZEROPAR_INLINE { sum = Vec<Set>().v; });
  for (Index d = p.depth; d > 0; --d, a += p.a_depth_stride, b += p.b_depth_stride) {
    typename Set::Floats pairs{};
    each_vector([&](auto& sum, Index i, Index j) ZEROPAR_INLINE {
      if constexpr (Paired) {
        if (j == 0) Set::broadcast_pair(pairs, a[i * row_stride]);
        Set::add_pair_products(sum, pairs, lanes.load(b + j).v);
      } else {
        sum = multiply_add(a[i * row_stride], lanes.load(b + j), Vec<Set>(sum)).v;
      }
    });
  }
  if (p.accumulate) {
    each_vector([&](auto& sum, Index i, Index j)
                    ZEROPAR_INLINE { sum += lanes.load(c + (i * c_stride) + j).v; });
  }
  each_vector([&](auto& sum, Index i, Index j)
                  ZEROPAR_INLINE { lanes.store(c + (i * c_stride) + j, Vec<Set>(sum)); });
}

template <class Set, bool Paired>
ZEROPAR_INLINE inline void multiply_tiles(const TileProduct& product) {
  const TileProduct p = product;  // a copy that stores cannot alias
  for (Index row = 0; row < p.rows; row += tile_rows) {
    const float* b = p.b;
    for (Index column = 0; column < p.columns; column += tile_columns_of<Set>) {
      multiply_tile<Set, Paired>(p, p.a + (row * p.a_row_stride), b, p.c[row] + column);
      b += p.b_tile_stride;
    }
  }
}

inline void multiply(Isa isa, const TileProduct& product) {
  vectorized(isa, [&]<class Set>(Set) ZEROPAR_INLINE { multiply_tiles<Set, false>(product); });
}

/// Each float of a and b is a pair of bf16 values that follow each other along the depth, and
/// `depth` counts pairs. Needs `Isa::avx512_bf16`.
inline void multiply_pairs(const TileProduct& product) {
  with_bf16_instructions([&]<class Set>(Set)
                             ZEROPAR_INLINE { multiply_tiles<Set, true>(product); });
}

}  // namespace zeropar::detail::cpu
