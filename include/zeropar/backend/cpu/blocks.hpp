#pragma once

// The copies that bring blocks of a matrix into the form that tiles multiply, and back.

#include <algorithm>

#include "zeropar/backend/cpu/vec.hpp"

namespace zeropar::detail::cpu {

/// A matrix whose rows are `stride` elements apart.
template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + (row * stride); }
  Rows from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

template <class T>
ZEROPAR_INLINE inline void prefetch(const T* data, Index count) {
  constexpr Index line = 64 / bytes_of<T>;
  for (Index at = 0; at < count; at += line) __builtin_prefetch(data + at);
}

inline void clear_block(Rows<float> block, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) std::fill_n(block[row], columns, 0.0F);
}

/// The processor does not foresee short runs that lie far apart, so copies ask for them this many
/// rows ahead.
inline constexpr Index rows_ahead = 8;

/// to[rows, columns] = from, or += with `accumulate`.
template <class From, class To>
void copy_block(Isa isa, Rows<To> to, Rows<From> from, Index rows, Index columns,
                bool accumulate = false) {
  vectorized(isa, [=](auto set) ZEROPAR_INLINE {
    const bool add = accumulate;
    for (Index row = 0; row < rows; ++row) {
      To* out = to[row];
      const From* in = from[row];
      if (row + rows_ahead < rows) prefetch(from[row + rows_ahead], columns);
      for_lanes(set, {0, columns}, [&](auto lanes) ZEROPAR_INLINE {
        lanes.store(out, add ? lanes.load(in) + lanes.load(out) : lanes.load(in));
      });
    }
  });
}

/// Cuts from[rows, columns] into strips of [rows, width], which start `stride` apart in `to`. Up to
/// a register's worth beyond each whole strip is overwritten.
template <class From>
void copy_into_strips(Isa isa, float* to, Index width, Index stride, Rows<From> from, Index rows,
                      Index columns) {
  vectorized(isa, [&]<class Set>(Set) ZEROPAR_INLINE {
    const Index strip = width, step = from.stride;
    const Index reach = round_up(strip, Set::lanes);
    for (Index first = 0; first < rows; first += rows_ahead) {
      const Index count = std::min(rows_ahead, rows - first);
      const Index ahead = first + (2 * rows_ahead) <= rows ? rows_ahead * step : 0;
      float* start = to + (first * strip);
      for (Index column = 0; column < columns; column += strip, start += stride) {
        const From* in = from[first] + column;
        float* out = start;
        if (column + reach > columns) {
          for (Index row = 0; row < count; ++row, in += step, out += strip) {
            for (Index i = 0; i < std::min(strip, columns - column); ++i) out[i] = to_float(in[i]);
          }
          continue;
        }
        for (Index row = 0; row < count; ++row, in += step, out += strip) {
          __builtin_prefetch(in + ahead);
          for (AllLanes<Set> lanes; lanes.at < strip; lanes.at += Set::lanes)
            lanes.store(out, lanes.load(in));
        }
      }
    }
  });
}

#if __has_builtin(__builtin_shufflevector)
#define ZEROPAR_SHUFFLE __builtin_shufflevector
#else  // g++ 11
#define ZEROPAR_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype((a) < (b)){__VA_ARGS__})
#endif

/// to[lanes, lanes] = the transpose of from, for registers of 4 or 8.
template <class Set, class From, class To>
ZEROPAR_INLINE inline void transpose_square(Rows<To> to, Rows<From> from) {
  using Floats = typename Set::Floats;
  const AllLanes<Set> lanes;
  Floats x[Set::lanes], y[Set::lanes];
  repeat<Set::lanes>([&](auto i) ZEROPAR_INLINE { x[i] = lanes.load(from[i]).v; });
  // Interleaving rows two apart and then neighbours transposes each square of four.
  const auto interleave = [](Floats* out, const Floats& a, const Floats& b) ZEROPAR_INLINE {
    if constexpr (Set::lanes == 4) {
      out[0] = ZEROPAR_SHUFFLE(a, b, 0, 4, 1, 5);
      out[1] = ZEROPAR_SHUFFLE(a, b, 2, 6, 3, 7);
    } else {
      out[0] = ZEROPAR_SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
      out[1] = ZEROPAR_SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    }
  };
  repeat<Set::lanes / 4>([&](auto square) ZEROPAR_INLINE {
    constexpr Index i = 4 * decltype(square)::value;
    interleave(&y[i], x[i], x[i + 2]);
    interleave(&y[i + 2], x[i + 1], x[i + 3]);
    interleave(&x[i], y[i], y[i + 2]);
    interleave(&x[i + 2], y[i + 1], y[i + 3]);
  });
  repeat<4>([&](auto i) ZEROPAR_INLINE {
    if constexpr (Set::lanes == 4) {
      lanes.store(to[i], Vec<Set>(x[i]));
    } else {
      const Floats &a = x[i], &b = x[i + 4];
      lanes.store(to[i], Vec<Set>(ZEROPAR_SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11)));
      lanes.store(to[i + 4], Vec<Set>(ZEROPAR_SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15)));
    }
  });
}

#undef ZEROPAR_SHUFFLE

/// to[columns, rows] = the transpose of from[rows, columns].
template <class From, class To>
void transpose_block(Isa isa, Rows<To> to, Rows<From> from, Index rows, Index columns) {
  const auto body = [&]<class Set>(Set) ZEROPAR_INLINE {
    constexpr Index side = Set::lanes;
    const Rows<To> out = to;
    const Rows<From> in = from;
    const Index whole_rows = rows / side * side;
    const Index whole_columns = columns / side * side;
    for (Index row = 0; row < whole_rows; row += side) {
      for (Index column = 0; column < whole_columns; column += side)
        transpose_square<Set>(out.from(column, row), in.from(row, column));
    }
    for (Index row = 0; row < rows; ++row) {
      for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
        out[column][row] = from_float<To>(to_float(in[row][column]));
    }
  };
  vectorized<Avx2>(isa, body);
}

}  // namespace zeropar::detail::cpu
