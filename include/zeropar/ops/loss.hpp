#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// One part of a loss: coefficient * (the sum of all sums) / (the sum of all weights), where both
/// run over every micro-batch of the step on every dp and cp rank.
struct LossTerm {
  Buffer sum;     // one float on the device; empty where only shapes flow
  Buffer weight;  // one float on the device
  NodeRef node;   // its gradient is one float: d loss / d sum
  float coefficient = 1.0F;
  bool late = false;  // `sum` is written only in the backward pass
};

/// A term that is only reported. The terms of one name add up.
struct StatisticTerm {
  static constexpr std::size_t max_name = 47;

  std::array<char, max_name + 1> name{};  // in place, so that a step allocates nothing
  int part = 0;                           // among the terms of this name
  Buffer sum, weight;                     // both empty if it is another chunk's
  float factor = 1.0F;                    // of the sum; with a weight alone, the value itself
  bool absent = false;                    // the host had no value this time

  kernels::HostNumber number() const { return {factor, absent ? 0 : 1}; }
};

}  // namespace detail

/// The result of a loss function. It holds up to eight terms, which you combine with `+` and scale
/// with `*`, and optionally some statistics to report. Each term is a sum divided by a weight, and
/// both are totalled over the global batch.
class Loss {
 public:
  explicit Loss(detail::LossTerm term) : count_(1), late_(term.late) {
    terms_[0] = std::move(term);
  }

  std::span<const detail::LossTerm> terms() const { return {terms_.data(), count_}; }

  std::span<const detail::StatisticTerm> statistics() const { return {statistics_.data(), named_}; }

  /// Returns whether any of its sums is computed only in the backward pass.
  bool late() const { return late_; }

  /// Returns this loss with `statistic` added to its report under `name`. The statistic is averaged
  /// by its own weights, and gets no gradient.
  Loss with(std::string_view name, const Loss& statistic) const {
    Loss result = *this;
    result.late_ = late_ || statistic.late_;
    int part = 0;
    for (const detail::LossTerm& term : statistic.terms()) {
      result.add(
          {spelled(name), part++, term.sum, term.sum ? term.weight : Buffer(), term.coefficient});
    }
    return result;
  }

  /// Returns this loss with a host number added to its report, averaged by the weight of the first
  /// term. Every rank must name the same statistics in the same order. A rank that has no value
  /// passes `std::nullopt`.
  Loss with(std::string_view name, std::optional<double> value) const {
    Loss result = *this;
    result.add({spelled(name), 0, Buffer(), terms_[0].sum ? terms_[0].weight : Buffer(),
                static_cast<float>(value.value_or(0.0)), !value});
    return result;
  }

  friend Loss operator+(Loss a, const Loss& b) {
    detail::require(a.count_ + b.count_ <= a.terms_.size(), "a loss has at most ",
                    detail::kernels::max_loss_terms, " terms");
    for (const detail::LossTerm& term : b.terms()) a.terms_[a.count_++] = term;
    for (const detail::StatisticTerm& term : b.statistics()) a.add(term);
    a.late_ = a.late_ || b.late_;
    return a;
  }
  friend Loss operator*(float factor, Loss loss) {
    for (detail::LossTerm& term : loss.terms_) term.coefficient *= factor;
    return loss;
  }
  friend Loss operator*(const Loss& loss, float factor) { return factor * loss; }

 private:
  static decltype(detail::StatisticTerm::name) spelled(std::string_view name) {
    const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
    detail::require(!name.empty() && name.size() <= detail::StatisticTerm::max_name &&
                        std::all_of(name.begin(), name.end(), printable),
                    "a statistic's name must be 1 to ", detail::StatisticTerm::max_name,
                    " printable ASCII characters, not \"", name, "\"");
    decltype(detail::StatisticTerm::name) letters{};
    name.copy(letters.data(), name.size());
    return letters;
  }

  void add(const detail::StatisticTerm& term) {
    for (const detail::StatisticTerm& other : statistics()) {
      detail::require(other.name != term.name || other.part != term.part,
                      "a loss has two statistics named ", term.name.data());
    }
    detail::require(named_ < statistics_.size(), "a loss's statistics have at most ",
                    detail::kernels::max_statistic_terms, " terms");
    statistics_[named_++] = term;
  }

  std::array<detail::LossTerm, detail::kernels::max_loss_terms> terms_{};
  std::size_t count_;
  bool late_;
  std::array<detail::StatisticTerm, detail::kernels::max_statistic_terms> statistics_{};
  std::size_t named_ = 0;
};

namespace detail {

/// A term whose sum is zero so far.
template <Backend B>
LossTerm start_term(Context<B>& context, float weight, bool needs_gradient) {
  require(!context.discarding(), "a loss cannot be taken inside a recomputed region");
  LossTerm term{context.template allocate<float>(1), context.allocate_weight(),
                context.make_node(needs_gradient)};
  context.run(kernels::Fill{term.sum.data<float>(), 1, 0.0F});
  context.weigh(kernels::Fill{term.weight.data<float>(), 1, weight});
  return term;
}

template <class... Placements>
constexpr void check_loss_inputs() {
  static_assert((std::is_same_v<Placements, Replicate> && ...),
                "zeropar: this loss needs a Replicate input; redistribute<Replicate> it first, or "
                "add GatherOutput to the layer before it");
}

/// *total += the sum of x, whose gradient is that of `node`.
template <Backend B, Real T, class P>
void record_total(const Tensor<B, T, P>& x, float* total, const NodeRef& node) {
  Context<B>& context = x.context();
  context.run(kernels::Total<T>{total, x.data(), x.size()});
  context.on_backward(node, [&context, input = x.node(), size = x.size()](const Buffer& seed) {
    const Buffer dx = context.template allocate<T>(size);
    context.run(kernels::TotalBackward<T>{dx.data<T>(), seed.data<float>(), size});
    context.template add_gradient<T>(*input, dx, size);
  });
}

/// The same for (x - target)^2. `target` is in fp32, and `target_node` is null if it is data.
template <Backend B, Real T, class P>
void record_squares(const Tensor<B, T, P>& x, const Shape& target_shape, const Buffer& target,
                    const NodeRef& target_node, float* total, const NodeRef& node,
                    const char* operation) {
  require(x.shape() == target_shape, operation, ": the prediction is ", x.shape(),
          ", but the target is ", target_shape);
  require_no_scalar(x.shape(), operation);
  Context<B>& context = x.context();
  require_paired(context, x.shape(), target_shape, operation);
  require_shared_out(context, x.shape(), operation);
  const Index size = x.size();
  context.run(kernels::SquaredDistance<T>{total, x.data(), target.data<float>(), size});
  context.on_backward(node, [=, &context](const Buffer& seed) {
    const auto pull = [&](const NodeRef& input, float factor) {
      if (!input || !input->needs_gradient) return;
      const Buffer dx = context.template allocate<T>(size);
      context.run(kernels::SquaredDistanceBackward<T>{dx.data<T>(), x.data(), target.data<float>(),
                                                      seed.data<float>(), factor, size});
      context.template add_gradient<T>(*input, dx, size);
    };
    pull(x.node(), 2.0F);
    pull(target_node, -2.0F);
  });
}

template <Backend B, Real T, class P>
Loss squared_error(const Tensor<B, T, P>& x, const Shape& target_shape, const Buffer& target,
                   const NodeRef& target_node) {
  const LossTerm term =
      start_term(x.context(), static_cast<float>(x.size()),
                 x.needs_gradient() || (target_node && target_node->needs_gradient));
  record_squares(x, target_shape, target, target_node, term.sum.data<float>(), term.node, "mse");
  return Loss(term);
}

/// The scalar 0, for a sum over data that is placed `P`.
template <class P, Backend B>
auto start_sum(Context<B>& context, bool needs_gradient) {
  Scalar<B, std::conditional_t<P::placement.sharded(), Partial, P>> total(context, {},
                                                                          needs_gradient);
  context.run(kernels::Fill{total.data(), 1, 0.0F});
  return total;
}

}  // namespace detail

/// Returns the sum of all elements as a `Scalar`, which is `Partial` if x is a `Shard`. Add scalars
/// with `+`, and turn them into a loss with `sum_loss`.
template <Backend B, Real T, class P>
auto sum(const Tensor<B, T, P>& x) {
  detail::require_shared_out(x.context(), x.shape(), "sum");
  auto total = detail::start_sum<P>(x.context(), x.needs_gradient());
  detail::record_total(x, total.data(), total.node());
  return total;
}

/// Returns the sum of (a - b)^2 over all elements, as a `Scalar` like that of `sum`.
template <Backend B, Real T, class P>
auto squared_distance(const Tensor<B, T, P>& a, const Tensor<B, T, P>& b) {
  static_assert(!P::placement.summed(),
                "zeropar: squared_distance got Partial inputs, which are only parts of sums; "
                "redistribute<Replicate> them first");
  Context<B>& context = a.context();
  auto total = detail::start_sum<P>(context, a.needs_gradient() || b.needs_gradient());
  const Buffer wide = context.converted(b.buffer(), dtype_of<T>, DType::fp32, b.size());
  detail::record_squares(a, b.shape(), wide, b.node(), total.data(), total.node(),
                         "squared_distance");
  return total;
}

/// Returns the loss sum(x) / weight, where both are totalled over the global batch. `weight` is
/// this micro-batch's part of the divisor. x must be `Replicate`.
template <Backend B, Real T, class P>
Loss sum_loss(const Tensor<B, T, P>& x, float weight) {
  detail::check_loss_inputs<P>();
  Context<B>& context = x.context();
  detail::require_shared_out(context, x.shape(), "sum_loss");
  // `weight` is that of whole sequences, so it counts on one cp rank.
  const detail::LossTerm term = detail::start_term(
      context, context.sequence().index == 0 ? weight : 0.0F, x.needs_gradient());
  detail::record_total(x, term.sum.data<float>(), term.node);
  return Loss(term);
}

/// Returns the mean of all elements of x over the global batch. x must be `Replicate`. Throws on a
/// `Scalar`.
template <Backend B, Real T, class P>
Loss mean_loss(const Tensor<B, T, P>& x) {
  detail::require_no_scalar(x.shape(), "mean_loss");
  detail::check_loss_inputs<P>();
  // A function of parameters alone is the same everywhere, and so is its mean.
  if (x.shape().roles() != detail::no_roles)
    detail::require_shared_out(x.context(), x.shape(), "mean_loss");
  const detail::LossTerm term =
      detail::start_term(x.context(), static_cast<float>(x.size()), x.needs_gradient());
  detail::record_total(x, term.sum.data<float>(), term.node);
  return Loss(term);
}

/// Returns the mean squared error against a field of the batch, which is read in fp32. The
/// prediction must be `Replicate`. Throws if the shapes differ.
template <Backend B, Real T, class P>
Loss mse(const Tensor<B, T, P>& prediction, const Input<B, T>& target) {
  detail::check_loss_inputs<P>();
  return detail::squared_error(prediction, target.shape(), target.exact(), nullptr);
}

/// Returns the mean squared error between two activations. Both get a gradient.
template <Backend B, Real T, class P, class Q>
Loss mse(const Tensor<B, T, P>& prediction, const Tensor<B, T, Q>& target) {
  detail::check_loss_inputs<P, Q>();
  const Buffer wide = target.context().template allocate<float>(target.size());
  target.context().run(
      detail::kernels::Convert<T, float>{wide.data<float>(), target.data(), target.size()});
  return detail::squared_error(prediction, target.shape(), wide, target.node());
}

}  // namespace zeropar
