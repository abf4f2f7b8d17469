#pragma once

// An output may be the very same array as an input.

#include <cstdint>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/documents.hpp"
#include "zeropar/backend/kernels/sweeps.hpp"
#include "zeropar/backend/math.hpp"
#include "zeropar/backend/noise.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

template <Real T>
struct Add {
  T* y;
  const T* a;
  const T* b;
  Index count;

  auto arrays() const { return std::tuple(y, a, b); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(y, lanes.load(a) + lanes.load(b));
  }

  KernelCost cost() const { return passes<T>(count, 3); }
};

inline constexpr int max_summands = 64;

/// y = the sum of `summands` arrays, added in order and rounded once.
template <Real T>
struct AddMany {
  T* y;
  const T* x[max_summands];
  int summands;
  Index count;

  KernelCost cost() const { return passes<T>(count, summands + 1); }
};

/// y = x * factor
template <Real T>
struct Scale {
  T* y;
  const T* x;
  Index count;
  float factor;

  auto arrays() const { return std::tuple(y, x); }
  ZEROPAR_MATH void operator()(const auto& lanes) const { lanes.store(y, lanes.load(x) * factor); }

  KernelCost cost() const { return passes<T>(count, 2); }
};

/// Turns each pair (j, j + head_size / 2) of x[rows, heads, head_size] by the angle of position
/// `positions.global(row % sequence)`, counted from the start of its document, or back with
/// `inverse`. A table row holds the cosines, then the sines.
template <Real T>
struct Rotary {
  T* y;
  const T* x;
  const float* table;  // [positions, turning]
  Index rows, sequence, heads, head_size;
  bool inverse;
  PositionMap positions{};
  DocumentTable documents{};
  Index y_pitch = heads * head_size, x_pitch = heads * head_size;  // from row to row
  Index turning = head_size;  // The rest of each head is copied.

  ZEROPAR_HOST_DEVICE Index position_of(Index row) const {
    return documents.position_in_document(row / sequence, positions.global(row % sequence));
  }

  KernelCost cost() const { return passes<T>(rows * heads * head_size, 2); }
};

/// total += x
template <Real T>
struct Accumulate {
  float* total;
  const T* x;
  Index count;

  auto arrays() const { return std::tuple(total, x); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(total, lanes.load(total) + lanes.load(x));
  }

  KernelCost cost() const { return {times(count, sizeof(T) + (2 * sizeof(float)))}; }
};

/// y = *factor * x, or += with `accumulate`. It may run in place, and then a factor of 1 costs
/// nothing.
template <Real From, Real To>
struct Weigh {
  To* y;
  const From* x;
  const float* factor;
  Index count;
  bool accumulate = false;

  ZEROPAR_HOST_DEVICE bool changes_nothing() const {
    return *factor == 1.0F && !accumulate && static_cast<const void*>(y) == x;
  }

  auto arrays() const { return std::tuple(y, x); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    auto part = lanes.load(x) * *factor;
    if (accumulate) part = lanes.load(y) + part;
    lanes.store(y, part);
  }

  KernelCost cost() const {
    return {times(count, sizeof(From) + (sizeof(To) * (accumulate ? 2 : 1)))};
  }
};

/// y[samples, sequence, inner] = x * noise.scale where the mask keeps an element, and else 0. The
/// two maps say where this shard's positions and inner elements lie in the whole tensor.
template <Real T>
struct Dropout {
  T* y;
  const T* x;
  Index samples, sequence, inner;
  PositionMap positions;
  ShardMap map;
  Noise noise;

  KernelCost cost() const { return passes<T>(samples * sequence * inner, 2, 1); }
};

/// ids[rows, sequence] = the position of each column in the whole sequence, or in its document.
struct CountPositions {
  Token* ids;
  Index rows, sequence;
  PositionMap positions;
  DocumentTable documents{};

  ZEROPAR_HOST_DEVICE Token id(Index row, Index column) const {
    return static_cast<Token>(documents.position_in_document(row, positions.global(column)));
  }

  KernelCost cost() const { return passes<Token>(rows * sequence, 1); }
};

/// spans[rows, sequence] = the document of each token. One ends with each `end_of_document`, where
/// the mask changes, and with its row. `tokens` or `mask` may be null.
struct FindDocuments {
  Span* spans;
  const Token* tokens;
  Index rows, sequence;
  Token end_of_document;
  const Token* mask = nullptr;

  ZEROPAR_HOST_DEVICE bool ends_document(Index row, Index position) const {
    const Index at = (row * sequence) + position;
    return (tokens != nullptr && tokens[at] == end_of_document) ||
           (mask != nullptr && position + 1 < sequence && (mask[at] == 0) != (mask[at + 1] == 0));
  }

  /// Writes a run of one row's spans. `around` is the nearest borders that tokens outside it make.
  ZEROPAR_HOST_DEVICE void mark(Index row, Span run, Span around) const {
    Span* of_row = spans + (row * sequence);
    for (std::int32_t at = run.begin; at < run.end; ++at) {
      of_row[at].begin = around.begin;
      if (ends_document(row, at)) around.begin = at + 1;
    }
    for (std::int32_t at = run.end - 1; at >= run.begin; --at) {
      if (ends_document(row, at)) around.end = at + 1;
      of_row[at].end = around.end;
    }
  }

  KernelCost cost() const { return {times(rows, sequence, sizeof(Token) + sizeof(Span))}; }
};

}  // namespace zeropar::detail::kernels
