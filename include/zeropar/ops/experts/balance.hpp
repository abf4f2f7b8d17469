#pragma once

// Mixture-of-experts layers add a load-balancing term and some statistics to the loss.

#include <optional>

#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/experts/router.hpp"

namespace zeropar {
namespace detail {

/// Leaves what `with_balance` needs of one mixture.
template <Backend B>
void tap_routing(Context<B>& context, const Router<B>& router, const ExpertOptions& options) {
  if (!context.state().watch.balances) return;
  const kernels::Routing& r = router.routing();
  const auto leave = [&](const AnyTensor<B, float>& x, Tap::Kind kind, Index count) {
    Tap& left = tap(x, kind, 0);
    left.factor =
        kind == Tap::Kind::load || kind == Tap::Kind::dropped ? 1 : options.balance_weight;
    left.count = count;
  };
  if (r.gate == Gate::softmax) {
    const auto [shares, peaks] = router.loads();
    leave(peaks, Tap::Kind::load, r.at.samples);
    if (options.balance_weight > 0.0F) {
      leave(shares, Tap::Kind::choices, 1);
      leave(router.mean_probabilities(), Tap::Kind::probabilities, 1);
    }
  } else if (r.gate != Gate::naive) {
    leave(router.balance(), Tap::Kind::balance, r.at.samples);
  }
  if (router.slots() > 0)
    leave(router.dropped(), Tap::Kind::dropped, r.at.samples * r.at.sequence * r.top_k);
}

template <Backend B>
struct TapSum {
  Tensor<B, float, Replicate> total;
  float count, factor;

  Loss mean() const { return sum_loss(total, count); }
};

/// Removes the side outputs of one kind, and adds them up.
template <Backend B>
std::optional<TapSum<B>> take_sum(Context<B>& context, Tap::Kind kind) {
  std::optional<TapSum<B>> sum;
  for (const Tap& tap : context.taps()) {
    if (tap.kind != kind) continue;
    const Tensor<B, float, Replicate> own(context, tap.shape, tap.value, tap.node);
    const auto count = static_cast<float>(tap.count);
    if (!sum) {
      sum = {own, count, tap.factor};
      continue;
    }
    require(tap.factor == sum->factor, "with_balance: one layer's balance_weight is ", sum->factor,
            " and another's ", tap.factor);
    require(own.shape() == sum->total.shape(), "with_balance: softmax gates are pooled, so they ",
            "need one [samples, experts], not ", sum->total.shape(), " and ", own.shape());
    sum = {sum->total + own, sum->count + count, tap.factor};
  }
  std::erase_if(context.taps(), [&](const Tap& tap) { return tap.kind == kind; });
  return sum;
}

/// The softmax gates' loss, as in transformers: both factors are means over all layers.
template <Backend B>
std::optional<TapSum<B>> take_pooled(Context<B>& context) {
  const std::optional<TapSum<B>> shares = take_sum(context, Tap::Kind::choices);
  const std::optional<TapSum<B>> probabilities = take_sum(context, Tap::Kind::probabilities);
  if (!shares || !probabilities) return std::nullopt;
  const Shape& shape = shares->total.shape();
  const float factor = static_cast<float>(shape[1]) / (shares->count * shares->count);
  const auto terms = probabilities->total * (shares->total * factor);
  const Scalar<B> total = start_sum<Replicate>(context, terms.needs_gradient());
  record_total(terms, total.data(), total.node());
  return TapSum<B>{total, static_cast<float>(shape[0]), shares->factor};
}

}  // namespace detail

/// Returns `loss` plus the load-balancing loss of all mixture-of-experts layers that have run so
/// far, scaled by their `balance_weight`. Without such layers it returns `loss`. `x` only supplies
/// the context, so it can be any tensor or ids of the micro-batch. Throws if the layers' weights
/// differ.
///
/// Where they apply, it also reports three statistics: "balance" is the unscaled balancing loss,
/// "dropped" the fraction of routing choices whose expert was full, and "load" the largest expert
/// load under a softmax gate.
template <class X>
Loss with_balance(const Loss& loss, const X& x) {
  using Kind = detail::Tap::Kind;
  Loss result = loss;
  const auto by_layer = detail::take_sum(x.context(), Kind::balance);
  const auto pooled = detail::take_pooled(x.context());
  detail::require(
      !by_layer || !pooled,
      "with_balance: a softmax gate's balance loss does not combine with another gate's");
  if (const auto& balance = pooled ? pooled : by_layer) {
    const Loss mean = balance->mean();
    result = (result + (balance->factor * mean)).with("balance", mean);
  }
  if (const auto dropped = detail::take_sum(x.context(), Kind::dropped))
    result = result.with("dropped", dropped->mean());
  if (const auto load = detail::take_sum(x.context(), Kind::load))
    result = result.with("load", load->mean());
  return result;
}

}  // namespace zeropar
