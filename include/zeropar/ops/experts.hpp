#pragma once

#include <utility>

#include "zeropar/ops/experts/balance.hpp"
#include "zeropar/ops/experts/dispatch.hpp"
#include "zeropar/ops/experts/row_parts.hpp"

namespace zeropar {
namespace detail {

/// `experts(rows, exchange)` gives the outputs for the rows of all this rank's experts, placed
/// `placed`.
template <Backend B, Real T, class AllExperts>
AnyTensor<B, T> mix(const AnyTensor<B, T>& x, const AnyTensor<B, float>& logits,
                    const ExpertOptions& options, Placement placed, const AllExperts& experts) {
  Context<B>& context = x.context();
  require(x.shape().dims() == 3 && logits.shape() == x.shape().with(feature, options.count) &&
              options.count % context.rank().mesh().ep == 0,
          "mixture: expected [batch, seq, hidden] and logits [batch, seq, ", options.count,
          "] for a multiple of ep experts, but got ", x.shape(), " and ", logits.shape());
  require_batch_and_sequence(context, x.shape(), "mixture");
  const Router<B> router(logits, options.resolved());
  tap_routing(context, router, options);
  const Dispatch<B, T> dispatch(x, router);
  const bool outside = std::exchange(context.state().noise.in_expert, true);
  const LocalMatrix outputs = experts(dispatch.spread(x), dispatch.exchange());
  context.state().noise.in_expert = outside;
  return dispatch.combined(outputs, x.shape(), placed);
}

}  // namespace detail

/// Routes each token of x[batch, seq, hidden] by the gate's logits[batch, seq, experts], and
/// returns the weighted sum of its experts' outputs. `expert(e, rows)` is called for each expert on
/// this ep rank. It takes [1, tokens, hidden] and must return the same shape. Throws if the shapes
/// disagree with each other or with the options.
///
/// The layer `Experts` adds the parameters to this function.
template <Backend B, Real T, class Expert>
Tensor<B, T, Replicate> mixture(const Tensor<B, T, Replicate>& x,
                                const Tensor<B, float, Replicate>& logits,
                                const ExpertOptions& options, const Expert& expert) {
  Context<B>& context = x.context();
  const auto in_turn = [&](const detail::LocalMatrix& rows,
                           const detail::ExpertExchange<B>& exchange) {
    detail::RowParts<B, T> parts(context, rows);
    for (Index e = exchange.own_experts().begin; e < exchange.own_experts().end; ++e) {
      const detail::LocalMatrix own = parts.take(exchange.received_rows(e));
      // The rows count once for each cp rank, as any sequence's do, and are of many samples.
      const Shape shape = Shape{1, own.rows * context.sequence().mesh.cp, own.columns}.with(
          detail::Roles{seq, seq});
      const Tensor<B, T, Replicate> output =
          expert(e, Tensor<B, T, Replicate>(context, shape, own.value, own.node));
      detail::require(output.shape() == shape,
                      "Experts: an expert must return the shape that it takes, ", shape, ", not ",
                      output.shape());
      parts.put(detail::local_matrix(output));
    }
    return parts.joined();
  };
  return {detail::mix(x, logits, options, Replicate::placement, in_turn), "mixture"};
}

}  // namespace zeropar
