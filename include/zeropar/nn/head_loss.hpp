#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "zeropar/nn/plan.hpp"
#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/head_loss.hpp"

namespace zeropar {

/// The options of `head_loss`.
struct HeadLossOptions {
  /// The number of rows of logits that exist at once. Each chunk reads and writes the head's full
  /// gradient, so small chunks slow a GPU down. 0 chooses 1,024 on the CPU, and up to 4,096 on a
  /// GPU, depending on its memory.
  Index chunk_rows = 0;
  float label_smoothing = 0.0F, z_loss = 0.0F;  // as in `CrossEntropyOptions`
  float logit_cap = 0.0F;                       // as in `soft_cap`
  bool accuracy = false;                        // as in `CrossEntropyOptions`
};

namespace detail {

/// Returns the largest row count from 1,024 to 4,096 whose logits take at most 1/32 of the GPU's
/// memory. The memory is rounded down to a power of two, so the planner needs only a rough figure.
inline Index default_chunk_rows(Index gpu_bytes, Index row_bytes) {
  const std::size_t rows = std::bit_floor(to_size(gpu_bytes)) / 32 / to_size(row_bytes);
  return std::clamp<Index>(static_cast<Index>(std::bit_floor(rows)), 1024, 4096);
}

/// Returns `in_chunks(products, rows)` if the head's logits can be computed in chunks, and
/// otherwise `at_once(logits)`.
template <class Head, Backend B, Real T, class P, class InChunks, class AtOnce>
auto through_head(const Head& head, const Tensor<B, T, P>& x, Index chunk_rows,
                  [[maybe_unused]] const InChunks& in_chunks, const AtOnce& at_once) {
  require(chunk_rows >= 0, "head_loss: chunk_rows cannot be negative, but is ", chunk_rows);
  using Layer = typename Unplanned<Head>::Type;
  constexpr bool whole = std::is_same_v<Layer, Linear> && std::is_same_v<P, Replicate>;
  constexpr bool split =
      std::is_same_v<Layer, Parallel<ColWise, Linear>> && !is_one_of<P, Partial, Shard<feature>>;
  if constexpr (whole || split) {
    if (!head.adapter().square) {
      // By the largest shard, since all tp ranks must cut the rows alike.
      const Rank<B>& rank = x.context().rank();
      const Index columns = ceil_div(head.weight()->shape[0], split ? rank.size(Axis::tp) : 1);
      return in_chunks(HeadProducts(redistribute<std::conditional_t<split, Fanout, Replicate>>(x),
                                    head.weight(), head.bias(), head.adapter()),
                       chunk_rows > 0
                           ? chunk_rows
                           : default_chunk_rows(rank.gpu_bytes(), columns * bytes_of<T>));
    }
  }
  return at_once(head(x));
}

template <class Head, Backend B, Real T, class P>
Loss masked_head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
                      const Buffer& mask, const HeadLossOptions& options) {
  require_cap(options.logit_cap, "head_loss: logit_cap");
  const CrossEntropyOptions terms{options.label_smoothing, options.z_loss, options.accuracy};
  return through_head(
      head, x, options.chunk_rows,
      [&](const HeadProducts& products, Index rows) {
        return chunked_head_loss(products, labels, mask, rows, terms, options.logit_cap);
      },
      [&](const auto& logits) {
        return masked_cross_entropy(soft_cap(logits, options.logit_cap), labels, mask, terms);
      });
}

}  // namespace detail

/// Computes `cross_entropy(head(x), labels)` for x[..., hidden]. If `head` is a plain or `ColWise`
/// Linear without a MoRA adapter, it saves memory by computing the logits one chunk at a time.
template <class Head, Backend B, Real T, class P>
Loss head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
               const HeadLossOptions& options = {}) {
  return detail::masked_head_loss(head, x, labels, Buffer(), options);
}

/// Computes `cross_entropy(head(x), labels, mask)` in the same way.
template <class Head, Backend B, Real T, class P>
Loss head_loss(const Head& head, const Tensor<B, T, P>& x, const Ids<B, T>& labels,
               const Input<B, T>& mask, const HeadLossOptions& options = {}) {
  return detail::masked_head_loss(head, x, labels, detail::mask_for(labels, mask), options);
}

/// Computes `log_probabilities(head(x), labels)`, with the logits in chunks as in `head_loss`. The
/// backward pass then recomputes the logits.
template <class Head, Backend B, Real T, class P>
Tensor<B, float, Replicate> head_log_probabilities(const Head& head, const Tensor<B, T, P>& x,
                                                   const Ids<B, T>& labels, Index chunk_rows = 0,
                                                   float logit_cap = 0.0F) {
  detail::require_cap(logit_cap, "head_log_probabilities: logit_cap");
  return detail::through_head(
      head, x, chunk_rows,
      [&](const detail::HeadProducts& products, Index rows) {
        return detail::chunked_log_probabilities(products, labels, rows, logit_cap);
      },
      [&](const auto& logits) { return log_probabilities(soft_cap(logits, logit_cap), labels); });
}

}  // namespace zeropar
