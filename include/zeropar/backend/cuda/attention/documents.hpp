#pragma once

// Which tiles a block visits, and which of their scores pair two documents or lie outside the
// window. Both are a test of a kernel argument, so they need no kernels of their own.

#include "zeropar/backend/cuda/attention/geometry.hpp"
#include "zeropar/backend/cuda/attention/instructions.hpp"

namespace zeropar::detail::cuda::attention {

using kernels::Span;

/// The documents of one head, numbered across the batch, for scores whose rows are `Rows`.
template <RowsAre Rows>
class HeadDocuments {
 public:
  ZEROPAR_ATTENTION_DEVICE HeadDocuments(const kernels::AttentionDocuments& documents,
                                         const Geometry& g, int head)
      : documents_(documents), g_(g), head_(head) {}

  ZEROPAR_ATTENTION_DEVICE explicit operator bool() const { return documents_.restricts(); }

  /// The columns that `rows` rows from `first` meet under both masks, from a multiple of `step`.
  /// It is {0, 0} if they meet none.
  ZEROPAR_ATTENTION_DEVICE Span reach(int first, int rows, int step) const {
    const int last = first + rows - 1;
    Span columns = Rows == RowsAre::queries ? Span{0, g_.keys_seen_by(last)}
                                            : Span{g_.first_query_seeing(first), g_.sequence};
    if (!*this) return columns;
    columns = {::max(columns.begin, columns_of(first).begin),
               ::min(columns.end, columns_of(last).end)};
    columns = columns.begin < columns.end ? Span{columns.begin / step * step, columns.end} : Span{};
    return {warp_uniform(columns.begin), warp_uniform(columns.end)};
  }

  /// Those of the row's document. A row that only pads a tile goes with the last real one.
  ZEROPAR_ATTENTION_DEVICE Span columns_of(int row) const {
    const int sample = g_.sample_of(head_);
    const int real = min(row, (Rows == RowsAre::queries ? g_.sequence : g_.keys) - 1);
    return Rows == RowsAre::queries ? documents_.keys_of(sample, real)
                                    : documents_.queries_of(sample, real);
  }

 private:
  const kernels::AttentionDocuments& documents_;
  const Geometry& g_;
  int head_;
};

}  // namespace zeropar::detail::cuda::attention
