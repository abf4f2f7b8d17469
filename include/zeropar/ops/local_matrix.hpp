#pragma once

#include "zeropar/tensor/tensor.hpp"

namespace zeropar::detail {

/// What one rank holds of an activation, as a matrix.
struct LocalMatrix {
  Buffer value;
  NodeRef node;
  Index rows, columns;

  Index size() const { return rows * columns; }
};

template <Backend B, Real T>
LocalMatrix local_matrix(const AnyTensor<B, T>& x) {
  return {x.buffer(), x.node(), x.rows(), x.columns()};
}

}  // namespace zeropar::detail
