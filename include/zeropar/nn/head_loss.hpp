#pragma once

#include <type_traits>

#include "zeropar/nn/plan.hpp"
#include "zeropar/ops/head_loss.hpp"

namespace zeropar {

/// Trades the logits' memory for passes over the head's gradient.
struct HeadLossOptions {
  /// The rows of logits that exist at once. Each chunk passes over the head's whole gradient, which
  /// slows a GPU down if there are far fewer.
  Index chunk_rows = 1024;
};

namespace detail {

template <class Head, Backend B, Real T, class P>
Loss masked_head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
                      const Buffer& mask, const HeadLossOptions& options) {
  require(options.chunk_rows > 0, "head_loss: chunk_rows must be positive, not ",
          options.chunk_rows);
  using Layer = typename Unplanned<Head>::Type;
  constexpr bool whole = std::is_same_v<Layer, Linear> && std::is_same_v<P, Replicate>;
  constexpr bool split =
      std::is_same_v<Layer, Parallel<ColWise, Linear>> && !is_one_of<P, Partial, Shard<feature>>;
  if constexpr (whole || split) {
    if (!head.bias() && !head.adapter()) {
      return chunked_head_loss(redistribute<std::conditional_t<split, Fanout, Replicate>>(x),
                               head.weight(), labels, mask, options.chunk_rows);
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
