#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "zeropar/nn/plan.hpp"
#include "zeropar/ops/head_loss.hpp"

namespace zeropar {

/// Trades the logits' memory for passes over the head's gradient.
struct HeadLossOptions {
  /// The rows of logits that exist at once. Each chunk passes over the head's whole gradient, which
  /// slows a GPU down if they are few. 0 is 1,024 on the CPU, and 4,096 on a GPU that has room.
  Index chunk_rows = 0;
};

namespace detail {

/// The most rows, from 1,024 to 4,096, whose logits take at most 1/32 of a GPU's memory. That is
/// first rounded down to a power of two, so that a plan needs only a rough figure for it.
inline Index default_chunk_rows(Index gpu_bytes, Index row_bytes) {
  const std::size_t rows = std::bit_floor(to_size(gpu_bytes)) / 32 / to_size(row_bytes);
  return std::clamp<Index>(static_cast<Index>(std::bit_floor(rows)), 1024, 4096);
}

template <class Head, Backend B, Real T, class P>
Loss masked_head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
                      const Buffer& mask, const HeadLossOptions& options) {
  require(options.chunk_rows >= 0, "head_loss: chunk_rows cannot be negative, but is ",
          options.chunk_rows);
  using Layer = typename Unplanned<Head>::Type;
  constexpr bool whole = std::is_same_v<Layer, Linear> && std::is_same_v<P, Replicate>;
  constexpr bool split =
      std::is_same_v<Layer, Parallel<ColWise, Linear>> && !is_one_of<P, Partial, Shard<feature>>;
  if constexpr (whole || split) {
    if (!head.bias() && !head.adapter()) {
      // By the largest shard, since all tp ranks must cut the rows alike.
      const Rank<B>& rank = x.context().rank();
      const Index columns = ceil_div(head.weight()->shape[0], split ? rank.size(Axis::tp) : 1);
      const Index rows = options.chunk_rows > 0
                             ? options.chunk_rows
                             : default_chunk_rows(rank.gpu_bytes(), columns * bytes_of<T>);
      return chunked_head_loss(redistribute<std::conditional_t<split, Fanout, Replicate>>(x),
                               head.weight(), labels, mask, rows);
    }
  }
  return masked_cross_entropy(head(x), labels, mask);
}

}  // namespace detail

/// `cross_entropy(head(x), labels)`, for x[..., hidden]. If `head` is a plain or `ColWise` Linear
/// with no bias or adapter, the logits exist only a chunk at a time.
template <class Head, Backend B, Real T, class P>
Loss head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
               const HeadLossOptions& options = {}) {
  return detail::masked_head_loss(head, x, labels, Buffer(), options);
}

/// The same for `cross_entropy(head(x), labels, mask)`.
template <class Head, Backend B, Real T, class P>
Loss head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
               const Input<B, T>& mask, const HeadLossOptions& options = {}) {
  return detail::masked_head_loss(head, x, labels, detail::mask_for(labels, mask), options);
}

}  // namespace zeropar
