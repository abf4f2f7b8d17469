#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "zeropar/ops/adapter.hpp"
#include "zeropar/ops/cross_entropy.hpp"
#include "zeropar/ops/map_matrices.hpp"

namespace zeropar::detail {

/// A head's logits before they are computed: a sum of products input * weight^T. The first is that
/// of the head's own weight. Its bias, and an adapter's second factor and bias, may follow.
class HeadProducts {
 public:
  static constexpr std::size_t most = 4;

  struct Product {
    LocalMatrix input;
    Parameter weight;
  };

  /// `x` is `Replicate` for a whole weight[vocabulary, hidden], and `Fanout` for one split by rows.
  template <Backend B, Real T, class P>
  HeadProducts(const Tensor<B, T, P>& x, Parameter weight, Parameter bias, const Adapter& adapter) {
    require_input_of(weight, x.shape());
    shape_ = x.shape().with(feature, weight->shape[0]);
    Context<B>& context = x.context();
    const auto add = [&](const LocalMatrix& input, Parameter factor) {
      context.apply(factor, P::placement);
      context.require_here(factor);
      products_[count_++] = {input, factor};
    };
    const LocalMatrix rows = local_matrix(x);
    add(rows, weight);
    if (bias) add(constant_column<T>(context, rows.rows, 1.0F), bias);
    if (!adapter) return;
    const AdaptedProduct<B, T> adapted(context, weight, adapter);
    adapted.apply_factors(P::placement);
    add(adapted.input_of_up(rows, x.shape(), P::placement), adapter.up);
    if (adapter.up_bias) add(adapted.input_of_bias(rows.rows), adapter.up_bias);
  }

  const Shape& shape() const { return shape_; }  // of the logits
  std::size_t size() const { return count_; }
  const Product& operator[](std::size_t i) const { return products_[i]; }

  bool needs_gradient() const {
    return std::ranges::any_of(std::span(products_).first(count_), [](const Product& product) {
      return product.input.node->needs_gradient || product.weight->trainable;
    });
  }

 private:
  Shape shape_;
  std::array<Product, most> products_{};
  std::size_t count_ = 0;
};

/// The cross-entropy of a head's logits, a chunk of rows at a time.
///
/// In training all of it runs in the backward pass, when the loss's gradient is known. Each chunk's
/// logits are then made, differentiated and freed in turn, and none is computed twice.
template <Backend B, Real T>
class HeadLoss {
 public:
  HeadLoss(Context<B>& context, HeadProducts head, HeldTargets targets, LossTerm term, float cap)
      : context_(&context),
        products_(context),
        head_(std::move(head)),
        targets_(std::move(targets)),
        term_(std::move(term)),
        cap_(cap) {
    for (std::size_t i = 0; i < head_.size(); ++i)
      gradients_[i] = context.make_node(term_.late && head_[i].input.node->needs_gradient);
  }

  void record(Index chunk_rows) const {
    if (!term_.late) {
      const Weights w = weights();
      for (Index i = 0; i < chunks(chunk_rows); ++i) run(chunk(i, chunk_rows), w);
      return;
    }
    // These run last, and until then keep the weights' gradients from being reduced.
    for (std::size_t i = 0; i < head_.size(); ++i) {
      context_->on_backward(term_.node, head_[i].weight,
                            [context = context_, input = head_[i].input.node, dx = gradients_[i],
                             size = head_[i].input.size()](const Buffer&) {
                              if (dx->gradient)
                                context->template add_gradient<T>(*input, dx->gradient, size);
                            });
    }
    // Not the term's own node: as a statistic alone, it has no gradient and still needs its sum.
    const NodeRef trigger = context_->make_trigger(true);
    context_->on_backward(trigger, [*this, trigger, chunk_rows](const Buffer&) {
      const Weights w = weights();
      for (Index i = chunks(chunk_rows) - 1; i >= 0; --i) {
        context_->on_backward(
            trigger, [*this, w, rows = chunk(i, chunk_rows)](const Buffer&) { run(rows, w); });
      }
    });
  }

 private:
  using Weights = std::array<Buffer, HeadProducts::most>;

  Index all_rows() const { return head_[0].input.rows; }
  /// A rank with no rows still runs one, because its peers gather the weight.
  Index chunks(Index chunk_rows) const {
    return std::max<Index>(1, ceil_div(all_rows(), chunk_rows));
  }
  Range chunk(Index i, Index chunk_rows) const {
    return {i * chunk_rows, std::min(all_rows(), (i + 1) * chunk_rows)};
  }

  /// Once for all chunks, since it may take a conversion.
  Weights weights() const {
    Weights all;
    for (std::size_t i = 0; i < head_.size(); ++i) {
      all[i] = products_.operand(context_->template value<T>(head_[i].weight),
                                 head_[i].weight->local_shape().elements());
    }
    return all;
  }

  /// Some rows of `input`, whose gradient goes to its place in that of `collector`.
  LocalMatrix rows_of(const LocalMatrix& input, const NodeRef& collector, Range rows) const {
    Context<B>& context = *context_;
    if (rows.size() == input.rows) return {input.value, collector, input.rows, input.columns};
    const Index row_bytes = input.columns * bytes_of<T>;
    const NodeRef node = context.make_node(collector->needs_gradient);
    context.on_backward(node, [=, &context, size = input.size()](const Buffer& part) {
      T* all = context.template gradient<T>(*collector, size).data;
      context.run(kernels::Copy{reinterpret_cast<std::byte*>(all) + (rows.begin * row_bytes),
                                part.data(), rows.size() * row_bytes});
    });
    return {input.value.at(rows.begin * row_bytes), node, rows.size(), input.columns};
  }

  void run(Range rows, const Weights& w) const {
    Context<B>& context = *context_;
    const Parameter weight = head_[0].weight;
    const Index columns = weight->local_shape()[0];
    LocalMatrix logits{context.template allocate<T>(rows.size() * columns),
                       context.make_node(term_.late), rows.size(), columns};
    for (std::size_t i = 0; i < head_.size(); ++i) {
      record_product(context, products_, rows_of(head_[i].input, gradients_[i], rows),
                     head_[i].weight, logits, i > 0, [operand = w[i]] { return operand; });
    }
    if (cap_ > 0.0F) logits = map_matrices<T>(context, functions::SoftCap{cap_}, logits);
    std::optional<Index> first_column;
    if (weight->split_dim) first_column = context.rank().share(Axis::tp, weight->shape[0]).begin;
    record_cross_entropy<T>(context, logits, first_column, targets_, rows, term_);
  }

  Context<B>* context_;
  Products<B, T> products_;
  HeadProducts head_;
  HeldTargets targets_;
  LossTerm term_;
  std::array<NodeRef, HeadProducts::most> gradients_;  // of the inputs, collected from the chunks
  float cap_;                                          // of the logits, or 0
};

template <Backend B, Real T>
Loss chunked_head_loss(const HeadProducts& head, const Ids<B, T>& labels, const Buffer& mask,
                       Index chunk_rows, const CrossEntropyOptions& options, float cap) {
  Context<B>& context = labels.context();
  const HeldTargets targets = held_targets(labels, mask, options, head.shape());
  LossTerm term = start_cross_entropy(head.shape(), labels, targets, head.needs_gradient());
  if (context.computes()) {
    term.late = term.node->needs_gradient;
    HeadLoss<B, T>(context, head, targets, term, cap).record(chunk_rows);
  }
  return with_accuracy(context, term, targets);
}

/// The gradient of each row is not known yet, so backward computes each chunk's logits again.
template <Backend B, Real T>
Tensor<B, float, Replicate> chunked_log_probabilities(const HeadProducts& head,
                                                      const Ids<B, T>& labels, Index chunk_rows,
                                                      float cap) {
  require_labels_of(head.shape(), labels, "head_log_probabilities");
  Context<B>& context = labels.context();
  const auto record_both = [&](HeldTargets targets, LossTerm term) {
    HeadLoss<B, T>(context, head, targets, {term.sum, {}, context.make_node(false)}, cap)
        .record(chunk_rows);
    targets.log_probabilities = {};
    term.late = term.node->needs_gradient;
    if (term.late) HeadLoss<B, T>(context, head, targets, term, cap).record(chunk_rows);
  };
  return record_log_probabilities(labels, head.needs_gradient(), record_both);
}

}  // namespace zeropar::detail
