#pragma once

#include <cmath>
#include <optional>

#include "zeropar/backend/portable/accuracy.hpp"
#include "zeropar/ops/loss.hpp"
#include "zeropar/ops/product.hpp"

namespace zeropar {

/// The options of `cross_entropy`. Label smoothing and the z-loss need no extra communication
/// between vocabulary shards.
struct CrossEntropyOptions {
  /// The fraction of each target's probability that is spread evenly over all classes, as in
  /// PyTorch.
  float label_smoothing = 0.0F;
  /// The coefficient of the z-loss, logsumexp(logits)^2, which keeps the logits from drifting.
  float z_loss = 0.0F;
  /// If true, evaluation also reports the statistic "accuracy": the fraction of labels that have
  /// the largest logit. Ties go to the first class.
  bool accuracy = false;
};

namespace detail {

inline kernels::Smoothing smoothing_of(const CrossEntropyOptions& options, Index classes) {
  const float spread = options.label_smoothing;
  require(
      spread >= 0.0F && spread <= 1.0F && options.z_loss >= 0.0F && std::isfinite(options.z_loss),
      "cross_entropy: label_smoothing must be in [0, 1] and z_loss at least 0, but they are ",
      spread, " and ", options.z_loss);
  return {1.0F - spread, spread / static_cast<float>(classes), options.z_loss};
}

/// The labels of a micro-batch's rows, held for as long as a kernel may read them.
struct HeldTargets {
  Buffer labels, mask;
  Index rows;
  kernels::Smoothing smoothing{};
  Buffer log_probabilities{};  // [rows], if they are wanted
  bool counts_hits = false;
  Buffer hits{};  // one float: the weight of the labels that have the largest logit

  kernels::Targets of(Range part) const {
    return {labels.data<Token>() + part.begin, mask ? mask.data<float>() + part.begin : nullptr,
            part.size(), smoothing};
  }
};

template <Backend B, Real T>
HeldTargets held_targets(const Ids<B, T>& labels, const Buffer& mask,
                         const CrossEntropyOptions& options, const Shape& logits) {
  require(logits.dims() > 0, "cross_entropy: the logits are a scalar");
  Context<B>& context = labels.context();
  HeldTargets held{labels.buffer(), mask, labels.size(), smoothing_of(options, logits[feature])};
  held.counts_hits = options.accuracy && !context.state().noise.training;
  if (held.counts_hits) {
    held.hits = context.template allocate<float>(1);
    context.run(kernels::Fill{held.hits.data<float>(), 1, 0.0F});
  }
  return held;
}

template <Backend B>
Loss with_accuracy(Context<B>& context, const LossTerm& term, const HeldTargets& held) {
  if (!held.counts_hits) return Loss(term);
  return Loss(term).with("accuracy",
                         Loss({held.hits, term.weight, context.make_node(false), 1.0F, term.late}));
}

template <Backend B, Real T>
void require_labels_of(const Shape& logits, const Ids<B, T>& labels, const char* operation) {
  require(logits.dims() > 0, operation, ": the logits are a scalar");
  Shape expected = labels.shape();
  expected.push_back(logits[feature]);
  require(logits == expected, operation, ": the logits are ", logits, ", but the labels are ",
          labels.shape());
  require_features_apart(labels.context(), logits, operation);
  require_paired(labels.context(), logits, labels.shape(), operation);
  labels.require_within(logits[feature], true, operation);
}

/// Checks `labels` against logits of `shape`, and starts the term of their weight.
template <Backend B, Real T>
LossTerm start_cross_entropy(const Shape& shape, const Ids<B, T>& labels, const HeldTargets& held,
                             bool needs_gradient) {
  require_labels_of(shape, labels, "cross_entropy");
  Context<B>& context = labels.context();
  require_shared_out(context, shape, "cross_entropy");
  LossTerm term = start_term(context, 0.0F, needs_gradient);
  context.weigh(kernels::CountTargets{term.weight.data<float>(), held.of({0, held.rows})});
  return term;
}

/// A label's log-probability is minus its cross-entropy. So the result's gradient serves as the
/// mask of a loss with the seed -1. `record_loss(targets, term)` must record that loss, and write
/// `targets.log_probabilities`.
template <Backend B, Real T, class RecordLoss>
Tensor<B, float, Replicate> record_log_probabilities(const Ids<B, T>& labels, bool needs_gradient,
                                                     const RecordLoss& record_loss) {
  Context<B>& context = labels.context();
  Tensor<B, float, Replicate> y(context, labels.shape(), needs_gradient);
  if (!context.computes()) return y;
  const Index rows = labels.size();
  const Buffer mask = context.template allocate<float>(rows);
  const LossTerm term{context.template allocate<float>(1), {}, context.make_node(needs_gradient)};
  context.run(kernels::Fill{mask.data<float>(), rows, 1.0F});
  context.run(kernels::Fill{term.sum.data<float>(), 1, 0.0F});
  record_loss(HeldTargets{labels.buffer(), mask, rows, {}, y.buffer()}, term);
  context.on_backward(y.node(), [=, &context, loss = term.node](const Buffer& dy) {
    context.run(kernels::Copy{mask.data(), dy.data(), rows * bytes_of<float>});
    loss->gradient = context.template allocate<float>(1);
    context.run(kernels::Fill{loss->gradient.data<float>(), 1, -1.0F});
  });
  return y;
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
  float* wanted =
      held.log_probabilities ? held.log_probabilities.data<float>() + part.begin : nullptr;
  context.run(kernels::CrossEntropyForward{term.sum.data<float>(), log_sum_exp.data<float>(), all,
                                           shards, held.of(part), wanted});
  if (held.counts_hits) {
    const Buffer hits = context.template allocate<float>(logits.rows);
    context.run(kernels::FindHits<T>{{},
                                     hits.data<float>(),
                                     logits.value.data<T>(),
                                     all,
                                     shards,
                                     first_column ? rank.index(Axis::tp) : 0,
                                     held.of(part),
                                     logits.columns,
                                     first});
    if (first_column) {
      context.communicate(Axis::tp, {Collective::Kind::all_reduce, hits.data(), hits.data(),
                                     logits.rows, DType::fp32, "the predictions that are right"});
    }
    context.run(kernels::Total<float>{held.hits.data<float>(), hits.data<float>(), logits.rows});
  }

  context.on_backward(term.node, [=, &context](const Buffer& seed) {
    const Buffer dlogits = context.reuse(logits.value, logits.size() * bytes_of<T>);
    context.run(kernels::CrossEntropyBackward<T>{dlogits.data<T>(), logits.value.data<T>(),
                                                 log_sum_exp.data<float>(), seed.data<float>(),
                                                 held.of(part), logits.columns, first});
    context.template add_gradient<T>(*logits.node, dlogits, logits.size());
  });
}

/// Nothing unless the vocabulary is split.
template <Backend B, Real T, class P>
std::optional<Index> first_column_of(const Tensor<B, T, P>& logits) {
  static_assert(is_one_of<P, Replicate, Shard<feature>>,
                "zeropar: cross_entropy needs logits that are Replicate or split on the vocabulary "
                "(Shard<feature>); redistribute them first");
  if (!P::placement.sharded()) return std::nullopt;
  return logits.context().rank().share(Axis::tp, logits.shape()[feature]).begin;
}

template <Backend B, Real T, class P>
Loss masked_cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels,
                          const Buffer& mask, const CrossEntropyOptions& options) {
  const HeldTargets held = held_targets(labels, mask, options, logits.shape());
  const LossTerm term = start_cross_entropy(logits.shape(), labels, held, logits.needs_gradient());
  Context<B>& context = logits.context();
  const LocalMatrix scores = local_matrix(logits);
  if (context.computes())
    record_cross_entropy<T>(context, scores, first_column_of(logits), held, {0, held.rows}, term);
  return with_accuracy(context, term, held);
}

template <Backend B, Real T>
const Buffer& mask_for(const Ids<B, T>& labels, const Input<B, T>& mask) {
  require(mask.shape() == labels.shape(), "cross_entropy: the mask is ", mask.shape(),
          ", but the labels are ", labels.shape());
  return mask.exact();
}

}  // namespace detail

/// Returns the cross-entropy of logits[..., vocabulary], averaged over all labels in the global
/// batch that are not `ignored_label`. The logits are `Replicate` or `Shard<feature>`, and a split
/// vocabulary is never gathered. Throws unless the labels have the shape [...] and lie within the
/// vocabulary.
template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels,
                   const CrossEntropyOptions& options = {}) {
  return detail::masked_cross_entropy(logits, labels, Buffer(), options);
}

template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& /*logits*/, const Input<B, T>& /*labels*/) {
  static_assert(sizeof(T) == 0,
                "zeropar: cross_entropy got float labels; make that field a HostTensor<Token>, or "
                "use binary_cross_entropy");
  return Loss(detail::LossTerm{});
}

/// Returns sum(cross-entropy * mask) / sum(mask), where both sums skip the ignored labels.
template <Backend B, Real T, class P>
Loss cross_entropy(const Tensor<B, T, P>& logits, const Ids<B, T>& labels, const Input<B, T>& mask,
                   const CrossEntropyOptions& options = {}) {
  return detail::masked_cross_entropy(logits, labels, detail::mask_for(labels, mask), options);
}

/// Returns log_softmax(logits) at each label, as an fp32 tensor of the labels' shape. An
/// `ignored_label` gives 0. It takes the same inputs as `cross_entropy`, and never gathers the
/// logits either.
template <Backend B, Real T, class P>
Tensor<B, float, Replicate> log_probabilities(const Tensor<B, T, P>& logits,
                                              const Ids<B, T>& labels) {
  detail::require_labels_of(logits.shape(), labels, "log_probabilities");
  const detail::LocalMatrix scores = detail::local_matrix(logits);
  return detail::record_log_probabilities(
      labels, logits.needs_gradient(),
      [&](const detail::HeldTargets& held, const detail::LossTerm& term) {
        detail::record_cross_entropy<T>(logits.context(), scores, detail::first_column_of(logits),
                                        held, {0, held.rows}, term);
      });
}

}  // namespace zeropar
