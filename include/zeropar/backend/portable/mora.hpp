#pragma once

// The two fixed maps around MoRA's square matrix (Jiang et al., 2024), each with its transpose.

#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

struct MoraShape {
  Index rows;
  Index side, chunks;  // the square meets [rows, chunks, side]
  Index whole, held;   // the layer's inputs or outputs, and those of this tp rank
  ShardMap map;        // of the held ones

  ZEROPAR_HOST_DEVICE Index period() const { return side * chunks; }
};

/// Repeats x[rows, held] to fill the chunks, and turns chunk j as rotary position j. Inputs that
/// another rank holds count as zeros.
template <Real T>
struct MoraCompress : PerItem {
  T* to;
  const T* from;
  const float* angles;  // [chunks, side]: cosines, then sines
  MoraShape shape;
  bool transposed;

  Index items() const { return shape.rows * (transposed ? shape.held : shape.period()); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    float sum = 0.0F;
    if (transposed) {
      const T* row = from + (i / shape.held * shape.period());
      for (Index at = shape.map.global(i % shape.held); at < shape.period(); at += shape.whole)
        sum += turned(at, -1.0F, [&](Index p) { return to_float(row[p]); });
    } else {
      const T* row = from + (i / shape.period() * shape.held);
      sum = turned(i % shape.period(), 1.0F, [&](Index p) {
        const Index column = shape.map.local_of(p % shape.whole);
        return column < 0 ? 0.0F : to_float(row[column]);
      });
    }
    to[i] = from_float<T>(sum);
  }

  template <class Value>
  ZEROPAR_HOST_DEVICE float turned(Index at, float direction, const Value& value) const {
    const Index half = shape.side / 2;
    const bool low = at % shape.side < half;
    const float* cosine = angles + (low ? at : at - half);
    const float partner = low ? -value(at + half) : value(at - half);
    return (value(at) * cosine[0]) + (partner * cosine[half] * direction);
  }

  KernelCost cost() const { return passes<T>(shape.rows * (shape.held + shape.period()), 1); }
};

/// Adds the joined chunks, repeated or cut short, to y[rows, held]. Its transpose overwrites.
template <Real T>
struct MoraExpand : PerItem {
  T* to;
  const T* from;
  MoraShape shape;
  bool transposed;

  Index items() const { return shape.rows * (transposed ? shape.period() : shape.held); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    float sum = 0.0F;
    if (transposed) {
      for (Index at = i % shape.period(); at < shape.whole; at += shape.period()) {
        const Index column = shape.map.local_of(at);
        if (column >= 0) sum += to_float(from[(i / shape.period() * shape.held) + column]);
      }
    } else {
      const Index at = shape.map.global(i % shape.held) % shape.period();
      sum = to_float(to[i]) + to_float(from[(i / shape.held * shape.period()) + at]);
    }
    to[i] = from_float<T>(sum);
  }

  KernelCost cost() const { return passes<T>(shape.rows * ((2 * shape.held) + shape.period()), 1); }
};

}  // namespace zeropar::detail::kernels
