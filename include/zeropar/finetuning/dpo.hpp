#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "zeropar/backend/portable/preference.hpp"
#include "zeropar/finetuning/reference.hpp"
#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/documents.hpp"
#include "zeropar/ops/experts.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar {

/// The options of `dpo_loss`.
struct DpoOptions {
  /// Scales the rewards. A larger beta keeps the model closer to its reference.
  float beta = 0.1F;
};

namespace detail {

inline void validate(const DpoOptions& options) {
  require(options.beta > 0.0F && std::isfinite(options.beta),
          "DpoOptions: beta must be positive, not ", options.beta);
}

template <Backend B, Real T>
void require_pairs(const Ids<B, T>& ends, const Shape& scores) {
  const Shape& shape = ends.shape();
  require(shape.dims() == 2 && (ends.host() != nullptr || shape.elements() == 0) && shape == scores,
          "dpo_loss: the ends must be a field [batch, seq] of the batch, in the shape of the "
          "log-probabilities, but they are ",
          shape, " and those are ", scores);
  for (Index row = 0; row < shape[0]; ++row) {
    const Token* own = ends.host() + (row * shape[seq]);
    const auto count = std::count(own, own + shape[seq], 1);
    require(count % 2 == 0, "dpo_loss: row ", row, " of a micro-batch has ", count,
            " ends, but each pair has two: that of its chosen text, and that of its rejected one");
  }
}

/// A term whose weight is the number of pairs. Every cp rank sees all of them, and the first
/// counts.
template <Backend B, Real T>
LossTerm start_pair_term(const Ids<B, T>& ends, bool needs_gradient) {
  Context<B>& context = ends.context();
  LossTerm term = start_term(context, 0.0F, needs_gradient);
  if (context.pass() < Pass::weigh || context.sequence().index != 0) return term;
  const Index rows = ends.shape()[0];
  const Buffer pairs = context.rank().memory().template allocate<float>(rows);
  context.weigh(kernels::CountPairs{
      {}, pairs.data<float>(), ends.whole().template data<Token>(), rows, ends.shape()[seq]});
  context.weigh(kernels::Total<float>{term.weight.data<float>(), pairs.data<float>(), rows});
  return term;
}

}  // namespace detail

/// Returns the loss of direct preference optimization (DPO), averaged over the pairs of the global
/// batch. `policy` and `reference` are log-probabilities [batch, seq] that are 0 outside the
/// answers. A row holds complete pairs, each with its chosen text before its rejected text. `ends`
/// is 1 at the last position of each text, and a row with an odd number of ends throws.
///
/// It reports the statistics "rewards/chosen", "rewards/rejected", "rewards/margins" and
/// "rewards/accuracies".
template <Backend B, Real T>
Loss dpo_loss(const Tensor<B, float, Replicate>& policy,
              const Tensor<B, float, Replicate>& reference, const Ids<B, T>& ends,
              const DpoOptions& options = {}) {
  using Compare = detail::kernels::ComparePairs;
  detail::validate(options);
  detail::require_pairs(ends, policy.shape());
  Context<B>& context = ends.context();
  const Tensor<B, float, Replicate> ratios = policy - reference;
  const Shape shape = ratios.shape();
  const Index rows = shape[0];
  const detail::LossTerm term = detail::start_pair_term(ends, ratios.needs_gradient());

  const Buffer whole = detail::WholeSequences<B>(context, shape, DType::fp32, "DPO's ratios")
                           .gathered(ratios.buffer());
  const Buffer totals = context.template allocate<float>(Compare::sums * rows);
  const Buffer slopes = context.template allocate<float>(shape.elements());
  context.run(Compare{{},
                      totals.data<float>(),
                      slopes.data<float>(),
                      whole.data<float>(),
                      ends.whole().template data<Token>(),
                      rows,
                      shape[seq],
                      options.beta});
  context.on_backward(
      term.node, [=, &context, input = ratios.node(), size = ratios.size()](const Buffer& seed) {
        const Buffer dx = context.template allocate<float>(size);
        detail::copy_positions(context.rank().stream(), context.sequence(), shape, bytes_of<float>,
                               slopes, dx, detail::Towards::part);
        context.run(detail::kernels::SeedSlopes{
            {}, dx.data<float>(), dx.data<float>(), seed.data<float>(), size});
        context.template add_gradient<float>(*input, dx, size);
      });

  const auto mean_of = [&](Compare::Sum which, const detail::LossTerm& mean) {
    if (context.computes() && context.sequence().index == 0) {
      context.run(detail::kernels::Total<float>{mean.sum.data<float>(),
                                                totals.data<float>() + (which * rows), rows});
    }
    return Loss(mean);
  };
  const auto statistic = [&](Compare::Sum which) {
    detail::LossTerm mean = detail::start_term(context, 0.0F, false);
    mean.weight = term.weight;
    return mean_of(which, mean);
  };
  const Loss chosen = statistic(Compare::chosen), rejected = statistic(Compare::rejected);
  const Loss wins = statistic(Compare::wins);
  return mean_of(Compare::loss, term)
      .with("rewards/chosen", chosen)
      .with("rewards/rejected", rejected)
      .with("rewards/margins", chosen + (-1.0F * rejected))
      .with("rewards/accuracies", wins);
}

/// Returns the DPO loss of a model against its own reference weights, plus any load-balancing loss.
/// The model must have `log_probabilities(tokens, labels, documents)`. Dropout is off, because it
/// would add noise to the rewards.
template <class Model, Backend B, Real T>
Loss dpo_loss(const Model& model, const Ids<B, T>& tokens, const Ids<B, T>& labels,
              const Ids<B, T>& ends, const DpoOptions& options = {}) {
  const Documents packed = documents(ends, 1);
  const auto score = [&] { return model.log_probabilities(tokens, labels, packed); };
  const auto reference = as_reference(tokens, score);
  bool& training = tokens.context().state().noise.training;
  const bool before = std::exchange(training, false);
  const auto policy = score();
  training = before;
  return with_balance(dpo_loss(policy, reference, ends, options), tokens);
}

}  // namespace zeropar
