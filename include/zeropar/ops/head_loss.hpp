#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "zeropar/ops/cross_entropy.hpp"
#include "zeropar/ops/map_matrices.hpp"

namespace zeropar::detail {

/// The cross-entropy of x weight^T, a chunk of rows at a time.
///
/// In training all of it runs in the backward pass, when the loss's gradient is known. Each chunk's
/// logits are then made, differentiated and freed in turn, and none is computed twice.
template <Backend B, Real T>
class HeadLoss {
 public:
  HeadLoss(Context<B>& context, LocalMatrix x, Parameter weight, HeldTargets targets, LossTerm term,
           float cap = 0.0F)
      : context_(&context),
        products_(context),
        x_(std::move(x)),
        weight_(weight),
        targets_(std::move(targets)),
        term_(std::move(term)),
        dx_(context.make_node(x_.node->needs_gradient)),
        cap_(cap) {}

  void record(Index chunk_rows) const {
    if (!term_.late) {
      const Buffer w = weights();
      for (Index i = 0; i < chunks(chunk_rows); ++i) run(chunk(i, chunk_rows), w);
      return;
    }
    // This runs last, and until then keeps the weight's gradient from being reduced.
    context_->on_backward(
        term_.node, weight_,
        [context = context_, input = x_.node, dx = dx_, size = x_.size()](const Buffer&) {
          if (dx->gradient) context->template add_gradient<T>(*input, dx->gradient, size);
        });
    // Not the term's own node: as a statistic alone, it has no gradient and still needs its sum.
    const NodeRef trigger = context_->make_trigger(true);
    context_->on_backward(trigger, [*this, trigger, chunk_rows](const Buffer&) {
      const Buffer w = weights();
      for (Index i = chunks(chunk_rows) - 1; i >= 0; --i) {
        context_->on_backward(
            trigger, [*this, w, rows = chunk(i, chunk_rows)](const Buffer&) { run(rows, w); });
      }
    });
  }

 private:
  /// A rank with no rows still runs one, because its peers gather the weight.
  Index chunks(Index chunk_rows) const { return std::max<Index>(1, ceil_div(x_.rows, chunk_rows)); }
  Range chunk(Index i, Index chunk_rows) const {
    return {i * chunk_rows, std::min(x_.rows, (i + 1) * chunk_rows)};
  }

  /// Once for all chunks, since it may take a conversion.
  Buffer weights() const {
    return products_.operand(context_->template value<T>(weight_),
                             weight_->local_shape().elements());
  }

  void run(Range rows, const Buffer& w) const {
    Context<B>& context = *context_;
    const Index row_bytes = x_.columns * bytes_of<T>;
    const bool whole = rows.size() == x_.rows;
    const LocalMatrix x{x_.value.at(rows.begin * row_bytes),
                        whole ? dx_ : context.make_node(dx_->needs_gradient), rows.size(),
                        x_.columns};
    if (!whole) {
      context.on_backward(x.node, [=, &context, dx = dx_, size = x_.size()](const Buffer& part) {
        T* all = context.template gradient<T>(*dx, size).data;
        context.run(kernels::Copy{reinterpret_cast<std::byte*>(all) + (rows.begin * row_bytes),
                                  part.data(), rows.size() * row_bytes});
      });
    }
    const Index columns = weight_->local_shape()[0];
    LocalMatrix logits{context.template allocate<T>(rows.size() * columns),
                       context.make_node(term_.late), rows.size(), columns};
    record_product(context, products_, x, weight_, logits, false, [w] { return w; });
    if (cap_ > 0.0F) logits = map_matrices<T>(context, functions::SoftCap{cap_}, logits);
    std::optional<Index> first_column;
    if (weight_->split_dim) first_column = context.rank().share(Axis::tp, weight_->shape[0]).begin;
    record_cross_entropy<T>(context, logits, first_column, targets_, rows, term_);
  }

  Context<B>* context_;
  Products<B, T> products_;
  LocalMatrix x_;
  Parameter weight_;
  HeldTargets targets_;
  LossTerm term_;
  NodeRef dx_;  // collects the chunks' gradients
  float cap_;   // of the logits, or 0
};

/// `x` is `Replicate` for a whole weight[vocabulary, hidden], and `Fanout` for one split by rows.
template <Backend B, Real T, class P>
Loss chunked_head_loss(const Tensor<B, T, P>& x, Parameter weight, const Ids<B, T>& labels,
                       const Buffer& mask, Index chunk_rows, const CrossEntropyOptions& options,
                       float cap) {
  require_input_of(weight, x.shape());
  Context<B>& context = x.context();
  context.apply(weight, P::placement);
  context.require_here(weight);
  const HeldTargets targets{labels.buffer(), mask, labels.size(),
                            smoothing_of(options, weight->shape[0])};
  LossTerm term = start_cross_entropy(x.shape().with(feature, weight->shape[0]), labels, targets,
                                      x.needs_gradient() || weight->trainable);
  const LocalMatrix rows = local_matrix(x);
  if (!context.computes()) return Loss(term);
  term.late = term.node->needs_gradient;
  HeadLoss<B, T>(context, rows, weight, targets, term, cap).record(chunk_rows);
  return Loss(term);
}

/// The gradient of each row is not known yet, so backward computes each chunk's logits again.
template <Backend B, Real T, class P>
Tensor<B, float, Replicate> chunked_log_probabilities(const Tensor<B, T, P>& x, Parameter weight,
                                                      const Ids<B, T>& labels, Index chunk_rows) {
  require_input_of(weight, x.shape());
  require_labels_of(x.shape().with(feature, weight->shape[0]), labels, "head_log_probabilities");
  Context<B>& context = x.context();
  context.apply(weight, P::placement);
  context.require_here(weight);
  const LocalMatrix rows = local_matrix(x);
  const auto record_both = [&](HeldTargets targets, LossTerm term) {
    const NodeRef detached = context.make_node(false);
    HeadLoss<B, T>(context, {rows.value, detached, rows.rows, rows.columns}, weight, targets,
                   {term.sum, {}, detached})
        .record(chunk_rows);
    targets.log_probabilities = {};
    term.late = term.node->needs_gradient;
    if (term.late) HeadLoss<B, T>(context, rows, weight, targets, term).record(chunk_rows);
  };
  return record_log_probabilities(labels, x.needs_gradient() || weight->trainable, record_both);
}

}  // namespace zeropar::detail
