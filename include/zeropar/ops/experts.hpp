#pragma once

#include <optional>
#include <utility>

#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/experts/exchange.hpp"

namespace zeropar {
namespace detail {

/// Takes tokens to their experts, and adds up what those give back.
template <Backend B, Real T>
class Dispatch {
 public:
  using Whole = Tensor<B, T, Replicate>;

  Dispatch(const Whole& x, const Router<B>& router)
      : context_(x.context()),
        x_(x),
        router_(router),
        exchange_(context_, router, x.columns(), dtype_of<T>),
        outputs_(list<Buffer>()),
        input_nodes_(list<NodeRef>()),
        output_nodes_(list<NodeRef>()),
        sent_(context_.make_node(x.needs_gradient())) {
    const Buffer rows = context_.template allocate<T>(exchange_.sent_rows() * x.columns());
    context_.run(Gather{{},
                        rows.data<T>(),
                        x.data(),
                        router.token_of(),
                        nullptr,
                        exchange_.sent_rows(),
                        x.columns()});
    inputs_ = to_experts(context_, exchange_, rows, x.columns());
    record_return_of_gradients();
  }

  Range own_experts() const { return exchange_.own_experts(); }

  /// [1, rows, hidden]. Its shape counts them once for each cp rank, as any sequence's does.
  Whole input_of(Index expert) {
    const Shape shape{1, exchange_.received_rows(expert) * context_.sequence().mesh.cp,
                      x_.columns()};
    const Roles tokens{seq, seq};  // They are of many samples and positions.
    Whole input(context_, shape.with(tokens), std::move((*inputs_)[input_nodes_->size()]),
                x_.needs_gradient());
    input_nodes_->push_back(input.node());
    return input;
  }

  void add_output(const Whole& input, const Whole& output) {
    require(output.shape() == input.shape(),
            "Experts: an expert must return the shape that it takes, ", input.shape(), ", not ",
            output.shape());
    outputs_->push_back(output.buffer());
    output_nodes_->push_back(output.node());
    trains_ = trains_ || output.needs_gradient();
  }

  Whole combined() const {
    const Index width = x_.columns();
    const Buffer rows = context_.template allocate<T>(exchange_.sent_rows() * width);
    exchange_.move(Towards::tokens, rows, *outputs_);
    Whole y(context_, x_.shape(), trains_ || router_.needs_gradient());
    const kernels::Routing& r = router_.routing();
    context_.run(Gather{{}, y.data(), rows.data<T>(), r.rows, r.weights, y.rows(), width, r.top_k});
    if (router_.needs_gradient()) record_gate_gradient(y.node(), rows);
    if (trains_) record_experts_gradients(y.node());
    return y;
  }

 private:
  using Gather = kernels::GatherRows<T>;
  using Towards = typename ExpertExchange<B>::Towards;

  template <class Item>
  PooledList<Item> list() const {
    return pooled_list<Item>(context_.rank().memory());
  }

  static PooledList<Buffer> to_experts(Context<B>& context, const ExpertExchange<B>& exchange,
                                       const Buffer& rows, Index width) {
    auto parts = pooled_list<Buffer>(context.rank().memory());
    for (Index e = exchange.own_experts().begin; e < exchange.own_experts().end; ++e)
      parts->push_back(context.template allocate<T>(exchange.received_rows(e) * width));
    exchange.move(Towards::experts, rows, *parts);
    return parts;
  }

  void record_gate_gradient(const NodeRef& y, const Buffer& rows) const {
    context_.on_backward(
        y, [&context = context_, router = router_, rows, width = x_.columns()](const Buffer& dy) {
          const kernels::Routing& r = router.routing();
          const Buffer dweights = context.template allocate<float>(router.choices());
          context.run(kernels::GatheredDots<T>{{},
                                               dweights.data<float>(),
                                               dy.data<T>(),
                                               rows.data<T>(),
                                               r.rows,
                                               router.choices(),
                                               width,
                                               r.top_k});
          router.add_gradient(dweights.data<float>(), nullptr);
        });
  }

  /// Every expert gets one, even of no rows, so that all ranks run the same closures.
  void record_experts_gradients(const NodeRef& y) const {
    context_.on_backward(
        y, [&context = context_, router = router_, exchange = exchange_, outputs = output_nodes_,
            sent = sent_, width = x_.columns()](const Buffer& dy) {
          const Buffer rows = context.template allocate<T>(exchange.sent_rows() * width);
          context.run(Gather{{},
                             rows.data<T>(),
                             dy.data<T>(),
                             router.token_of(),
                             router.weight_of(),
                             exchange.sent_rows(),
                             width});
          const PooledList<Buffer> parts = to_experts(context, exchange, rows, width);
          for (std::size_t e = 0; e < parts->size(); ++e) {
            const Index expert = exchange.own_experts().begin + static_cast<Index>(e);
            context.template add_gradient<T>(*(*outputs)[e], (*parts)[e],
                                             exchange.received_rows(expert) * width);
          }
          outputs->clear();
          sent->gradient = rows;  // as the room for those that come back
        });
  }

  void record_return_of_gradients() const {
    context_.on_backward(
        sent_, [&context = context_, router = router_, exchange = exchange_, inputs = input_nodes_,
                x = x_.node(), width = x_.columns()](const Buffer& rows) {
          const auto parts = pooled_list<Buffer>(context.rank().memory());
          for (const NodeRef& input : *inputs) {
            require(static_cast<bool>(input->gradient), "Experts: an expert must use its input");
            parts->push_back(input->gradient);
          }
          exchange.move(Towards::tokens, rows, *parts);
          const kernels::Routing& r = router.routing();
          const GradientTarget<T> dx = context.template gradient<T>(*x, r.held_tokens() * width);
          context.run(Gather{{},
                             dx.data,
                             rows.data<T>(),
                             r.rows,
                             nullptr,
                             r.held_tokens(),
                             width,
                             r.top_k,
                             dx.accumulate});
        });
  }

  Context<B>& context_;
  const Whole& x_;
  const Router<B>& router_;
  ExpertExchange<B> exchange_;
  PooledList<Buffer> inputs_, outputs_;
  PooledList<NodeRef> input_nodes_, output_nodes_;
  NodeRef sent_;
  bool trains_ = false;
};

/// Removes the taps of one kind, and gives their mean and their common `factor`.
template <Backend B>
std::optional<Loss> take_mean(Context<B>& context, Tap::Kind kind, float& factor) {
  std::optional<Scalar<B>> total;
  Index count = 0;
  for (const Tap& tap : context.taps()) {
    if (tap.kind != kind) continue;
    require(!total || tap.factor == factor, "with_balance: one layer's balance_weight is ", factor,
            " and another's ", tap.factor);
    const Scalar<B> own(context, {}, tap.value, tap.node);
    total = total ? *total + own : own;
    count += tap.count;
    factor = tap.factor;
  }
  if (!total) return std::nullopt;
  std::erase_if(context.taps(), [&](const Tap& tap) { return tap.kind == kind; });
  return sum_loss(*total, static_cast<float>(count));
}

}  // namespace detail

/// Each token of x[batch, seq, hidden] as the weighted sum of its experts' outputs, by the gate's
/// logits[batch, seq, experts]. `expert(e, rows)` is called for each that this ep rank holds, with
/// [1, any number, hidden], and returns as much. `Experts` is this with its parameters. Throws if
/// the shapes disagree with each other or the options.
template <Backend B, Real T, class Expert>
Tensor<B, T, Replicate> mixture(const Tensor<B, T, Replicate>& x,
                                const Tensor<B, float, Replicate>& logits,
                                const ExpertOptions& options, const Expert& expert) {
  Context<B>& context = x.context();
  detail::require(x.shape().dims() == 3 &&
                      logits.shape() == x.shape().with(feature, options.count) &&
                      options.count % context.rank().mesh().ep == 0,
                  "mixture: expected [batch, seq, hidden] and logits [batch, seq, ", options.count,
                  "] for a multiple of ep experts, but got ", x.shape(), " and ", logits.shape());
  detail::require_batch_and_sequence(x.context(), x.shape(), "mixture");
  const detail::Router<B> router(logits, options.resolved());
  if (options.gate != Gate::naive && context.state().watch.balances) {
    detail::Tap& tap = detail::tap(router.balance(), detail::Tap::Kind::balance, 0);
    tap.factor = options.balance_weight;
    tap.count = x.shape()[0];
  }
  if (router.slots() > 0 && context.state().watch.balances) {
    detail::tap(router.dropped(), detail::Tap::Kind::dropped, 0).count =
        x.shape().before(feature) * router.routing().top_k;
  }
  detail::Dispatch<B, T> dispatch(x, router);
  const bool outside = std::exchange(context.state().noise.in_expert, true);
  for (Index e = dispatch.own_experts().begin; e < dispatch.own_experts().end; ++e) {
    const Tensor<B, T, Replicate> input = dispatch.input_of(e);
    dispatch.add_output(input, expert(e, input));
  }
  context.state().noise.in_expert = outside;
  return dispatch.combined();
}

/// `loss`, plus the balance loss of all mixtures that have run so far: its mean over them and their
/// sequences, times their `balance_weight`. It is also reported, as "balance", and the share of the
/// tokens' choices that found their expert full as "dropped". With no such mixture this is `loss`.
/// `x` is any tensor or ids of the micro-batch. Throws if their weights differ.
template <class X>
Loss with_balance(const Loss& loss, const X& x) {
  using Kind = detail::Tap::Kind;
  Loss result = loss;
  float weight = 0.0F;
  if (const std::optional<Loss> balance = detail::take_mean(x.context(), Kind::balance, weight))
    result = (result + (weight * *balance)).with("balance", *balance);
  if (const std::optional<Loss> dropped = detail::take_mean(x.context(), Kind::dropped, weight))
    result = result.with("dropped", *dropped);
  return result;
}

}  // namespace zeropar
