#pragma once

// fp32 matrix products on blocks that fit the cache, and the copies that bring operands into that
// form. The built-in GEMM and attention are both loops around these.

#include <algorithm>

#include "zeropar/backend/cpu/vec.hpp"

namespace zeropar::detail::cpu {

/// A tile of this many rows, `tile_columns` wide, stays in registers.
inline constexpr Index tile_rows = 6;

template <class Set>
inline constexpr Index tile_columns_of = Index{Set::lanes} * Set::tile_vectors;

constexpr Index tile_columns(Isa isa) {
  return isa == Isa::avx512 ? tile_columns_of<Avx512>
         : isa == Isa::avx2 ? tile_columns_of<Avx2>
                            : tile_columns_of<Portable>;
}

/// A matrix whose rows are `stride` elements apart.
template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + (row * stride); }
  Rows from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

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

template <class Set>
ZEROPAR_INLINE inline void multiply_tile(const TileProduct& p, const float* a, const float* b,
                                         float* c) {
  constexpr Index width = Set::tile_vectors;
  const AllLanes<Set> lanes;
  const Index row_stride = p.a_row_stride;
  const Index c_stride = p.c.stride;
  Vec<Set> sums[tile_rows][width];
  const auto each_vector = [&](const auto& body) ZEROPAR_INLINE {
    repeat<tile_rows>(
        [&](auto i) ZEROPAR_INLINE { repeat<width>([&](auto j) ZEROPAR_INLINE { body(i, j); }); });
  };
  for (Index d = p.depth; d > 0; --d, a += p.a_depth_stride, b += p.b_depth_stride) {
    each_vector([&](auto i, auto j) ZEROPAR_INLINE {
      sums[i][j] = multiply_add(a[i * row_stride], lanes.load(b + (j * Set::lanes)), sums[i][j]);
    });
  }
  if (p.accumulate) {
    each_vector([&](auto i, auto j) ZEROPAR_INLINE {
      sums[i][j] = sums[i][j] + lanes.load(c + (i * c_stride) + (j * Set::lanes));
    });
  }
  each_vector([&](auto i, auto j) ZEROPAR_INLINE {
    lanes.store(c + (i * c_stride) + (j * Set::lanes), sums[i][j]);
  });
}

inline void multiply(Isa isa, const TileProduct& product) {
  vectorized(isa, [&]<class Set>(Set) ZEROPAR_INLINE {
    const TileProduct p = product;
    for (Index row = 0; row < p.rows; row += tile_rows) {
      const float* b = p.b;
      for (Index column = 0; column < p.columns; column += tile_columns_of<Set>) {
        multiply_tile<Set>(p, p.a + (row * p.a_row_stride), b, p.c[row] + column);
        b += p.b_tile_stride;
      }
    }
  });
}

inline void clear_block(Rows<float> block, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) std::fill_n(block[row], columns, 0.0F);
}

/// to[rows, columns] = from, or += with `accumulate`.
template <class From, class To>
void copy_block(Isa isa, Rows<To> to, Rows<From> from, Index rows, Index columns,
                bool accumulate = false) {
  vectorized(isa, [&](auto set) ZEROPAR_INLINE {
    const bool add = accumulate;
    for (Index row = 0; row < rows; ++row) {
      To* out = to[row];
      const From* in = from[row];
      for_lanes(set, {0, columns}, [&](auto lanes) ZEROPAR_INLINE {
        lanes.store(out, add ? lanes.load(in) + lanes.load(out) : lanes.load(in));
      });
    }
  });
}

/// to[columns, rows] = the transpose of from[rows, columns].
template <class From, class To>
void transpose_block(Rows<To> to, Rows<From> from, Index rows, Index columns) {
  using Four = Portable::Floats;
  const AllLanes<Portable> lanes;
  const Index whole_rows = rows / 4 * 4;
  const Index whole_columns = columns / 4 * 4;
  for (Index row = 0; row < whole_rows; row += 4) {
    for (Index column = 0; column < whole_columns; column += 4) {
      const Four a = lanes.load(from[row] + column).v;
      const Four b = lanes.load(from[row + 1] + column).v;
      const Four c = lanes.load(from[row + 2] + column).v;
      const Four d = lanes.load(from[row + 3] + column).v;
      const Four ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
      const Four cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
      const Four ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
      const Four cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
      const auto put = [&](Index offset, const Four& four) ZEROPAR_INLINE {
        lanes.store(to[column + offset] + row, Vec<Portable>(four));
      };
      put(0, __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5));
      put(1, __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7));
      put(2, __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5));
      put(3, __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7));
    }
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column][row] = from_float<To>(to_float(from[row][column]));
    }
  }
}

}  // namespace zeropar::detail::cpu
