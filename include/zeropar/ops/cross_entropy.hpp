#pragma once

#include <optional>

#include "zeropar/ops/loss.hpp"
#include "zeropar/ops/product.hpp"

namespace zeropar {
namespace detail {

/// The labels of a micro-batch's rows, held for as long as a kernel may read them.
struct HeldTargets {
  Buffer labels, mask;
  Index rows;

  kernels::Targets of(Range part) const {
    return {labels.data<Token>() + part.begin, mask ? mask.data<float>() + part.begin : nullptr,
            part.size()};
  }
};

/// Checks `labels` against logits of `shape`, and starts the term of their weight.
template <Backend B, Real T>
LossTerm start_cross_entropy(const Shape& shape, const Ids<B, T>& labels, const HeldTargets& held,
                             bool needs_gradient) {
  require(shape.dims() > 0, "cross_entropy: the logits are a scalar");
  Shape expected = labels.shape();
  expected.push_back(shape[feature]);
  require(shape == expected, "cross_entropy: the logits are ", shape, ", but the labels are ",
          labels.shape());
  Context<B>& context = labels.context();
  require_features_apart(context, shape, "cross_entropy");
  labels.require_within(shape[feature], true, "cross_entropy");
  LossTerm term = start_term(context, 0.0F, needs_gradient);
  context.weigh(kernels::CountTargets{term.weight.data<float>(), held.of({0, held.rows})});
  return term;
}

/// Adds the rows `part` to `term`. `first_column` is null unless the vocabulary is split over tp.
template <Real T, Backend B>
void record_cross_entropy(Context<B>& context, const LocalMatrix& logits,
                          std::optional<Index> first_column, const HeldTargets& held, Range part,
                          const LossTerm& term) {
  const Rank<B>& rank = context.rank();
  const Index shards = first_column ? rank.size(Axis::tp) : 1;
  const Buffer summaries = context.template allocate<kernels::RowSummary>(shards * logits.rows);
  auto* all = summaries.data<kernels::RowSummary>();
  auto* mine = all + ((first_column ? rank.index(Axis::tp) : 0) * logits.rows);
  const Index first = first_column.value_or(0);
  context.run(kernels::SummarizeLogits<T>{mine, logits.value.data<T>(), held.of(part),
                                          logits.columns, first});
  if (first_column) {  // shards exchange three floats per row, never logits
    context.communicate(Axis::tp, {Collective::Kind::all_gather, all, mine, 3 * logits.rows,
                                   DType::fp32, "softmax summaries"});
  }
  const Buffer log_sum_exp = context.template allocate<float>(logits.rows);
  context.run(kernels::CrossEntropyForward{term.sum.data<float>(), log_sum_exp.data<float>(), all,
                                           shards, held.of(part)});

  context.on_backward(term.node, [=, &context](const Buffer& seed) {
    const Buffer dlogits = context.reuse(logits.value, logits.size() * bytes_of<T>);
    context.run(kernels::CrossEntropyBackward<T>{dlogits.data<T>(), logits.value.data<T>(),
                                                 log_sum_exp.data<float>(), seed.data<float>(),
                                                 held.of(part), logits.columns, first});
    context.template add_gradient<T>(*logits.node, dlogits, logits.size());
  });
}

template <Backend B, Real T, class P>
Loss masked_cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels,
                          const Buffer& mask) {
  static_assert(is_one_of<P, Replicate, Shard<feature>>,
                "zeropar: cross_entropy needs logits that are Replicate or split on the vocabulary "
                "(Shard<feature>); redistribute them first");
  const HeldTargets held{labels.buffer(), mask, labels.size()};
  const LossTerm term = start_cross_entropy(logits.shape(), labels, held, logits.needs_gradient());
  Context<B>& context = logits.context();
  const LocalMatrix scores = local_matrix(logits);
  if (!context.computes()) return Loss(term);
  std::optional<Index> first_column;
  if (P::placement.sharded())
    first_column = context.rank().share(Axis::tp, logits.shape()[feature]).begin;
  record_cross_entropy<T>(context, scores, first_column, held, {0, held.rows}, term);
  return Loss(term);
}

template <Backend B, Real T>
const Buffer& mask_for(const Ids<B, T>& labels, const Input<B, T>& mask) {
  require(mask.shape() == labels.shape(), "cross_entropy: the mask is ", mask.shape(),
          ", but the labels are ", labels.shape());
  return mask.exact();
}

}  // namespace detail

/// The mean cross-entropy of logits[..., vocabulary] over all labels in the global batch that are
/// not `ignored_label`. Logits that are split on the vocabulary are never gathered. They are
/// `Replicate` or `Shard<feature>`. Throws unless labels[...] has their shape and lies within the
/// vocabulary.
template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels) {
  return detail::masked_cross_entropy(logits, labels, Buffer());
}

template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& /*logits*/, const Input<B, T>& /*labels*/) {
  static_assert(sizeof(T) == 0,
                "zeropar: cross_entropy got float labels; make that field a HostTensor<Token>, or "
                "use binary_cross_entropy");
  return Loss(detail::LossTerm{});
}

/// sum(cross-entropy * mask) / sum(mask), both over the labels that are not ignored.
template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels,
                   const Input<B, T>& mask) {
  return detail::masked_cross_entropy(logits, labels, detail::mask_for(labels, mask));
}

}  // namespace zeropar
