#pragma once

// The table holds rows [first_row, first_row + rows) of the vocabulary.

#include "zeropar/backend/cost.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// y[tokens, columns] = the row of each id, or zeros if this table lacks it.
template <Real T>
struct EmbeddingForward {
  T* y;
  const T* table;
  const Token* ids;
  Index tokens, columns, first_row, rows;

  KernelCost cost() const { return passes<T>(tokens * columns, 2); }
};

/// dtable[id] += dy[token], always accumulating.
template <Real T>
struct EmbeddingBackward {
  float* dtable;
  const T* dy;
  const Token* ids;
  Index tokens, columns, first_row, rows;

  KernelCost cost() const { return {times(tokens, columns, sizeof(T) + (2 * sizeof(float)))}; }
};

}  // namespace zeropar::detail::kernels
