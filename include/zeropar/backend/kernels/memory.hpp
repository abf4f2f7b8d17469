#pragma once

#include <cstdint>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/kernels/sweeps.hpp"
#include "zeropar/core/philox.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

struct Clear {
  void* data;
  Index bytes;

  KernelCost cost() const { return passes<char>(bytes, 1); }
};

/// `rows` runs of `bytes`, a pitch apart. The two sides do not overlap.
struct Copy {
  void* to;
  const void* from;
  Index bytes;
  Index rows = 1;
  Index to_pitch = 0;
  Index from_pitch = 0;

  KernelCost cost() const { return passes<char>(bytes * rows, 2); }
};

/// to[outer, columns, middle, rows] = from[outer, rows, middle, columns]
template <Real T>
struct Transpose {
  T* to;
  const T* from;
  Index outer, rows, middle, columns;

  /// A square of at most `side`, with the distances between its rows on both sides.
  struct Tile {
    T* to;
    const T* from;
    Index to_pitch, from_pitch, rows, columns;
  };

  Index tiles(Index side) const {
    return outer * middle * ceil_div(rows, side) * ceil_div(columns, side);
  }
  ZEROPAR_HOST_DEVICE Tile tile(Index number, Index side) const {
    const Index across = ceil_div(columns, side), down = ceil_div(rows, side);
    const Index column = number % across * side, row = number / across % down * side;
    const Index matrix = number / (across * down);
    const Index start = matrix / middle * rows * middle * columns, layer = matrix % middle;
    return {to + start + (((column * middle) + layer) * rows) + row,
            from + start + (((row * middle) + layer) * columns) + column,
            middle * rows,
            middle * columns,
            rows - row < side ? rows - row : side,
            columns - column < side ? columns - column : side};
  }

  KernelCost cost() const { return passes<T>(outer * rows * middle * columns, 2); }
};

struct Fill {
  float* data;
  Index count;
  float value;

  KernelCost cost() const { return passes<float>(count, 1); }
};

template <Real From, Real To>
struct Convert {
  To* to;
  const From* from;
  Index count;

  auto arrays() const { return std::tuple(to, from); }
  ZEROPAR_MATH void operator()(const auto& lanes) const { lanes.store(to, lanes.load(from)); }

  KernelCost cost() const { return {times(count, sizeof(From) + sizeof(To))}; }
};

enum class Distribution : std::uint8_t { constant, uniform, normal };

/// Initial weights for elements `first` onwards of a shard, keyed by their place in the whole.
struct Initialize {
  float* data;
  Index count;
  Index first;
  ShardMap map;
  std::uint64_t seed;
  std::uint64_t stream;
  Distribution distribution;
  float scale;  // the constant, the bound or the standard deviation

  ZEROPAR_HOST_DEVICE float value(Index i) const {
    if (distribution == Distribution::constant) return scale;
    const Bits128 bits = philox(seed, stream, static_cast<std::uint64_t>(map.global(first + i)));
    return scale * (distribution == Distribution::uniform ? (2.0F * unit_uniform(bits.x)) - 1.0F
                                                          : unit_normal(bits.x, bits.y));
  }

  KernelCost cost() const { return passes<float>(count, 1, 1); }
};

}  // namespace zeropar::detail::kernels
