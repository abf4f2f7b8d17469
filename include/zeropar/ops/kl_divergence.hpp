#pragma once

#include "zeropar/backend/portable/divergence.hpp"
#include "zeropar/ops/loss.hpp"

namespace zeropar {

/// Returns the distillation loss temperature^2 * KL(teacher || student), where both distributions
/// are softmax(logits / temperature). It is averaged over all positions whose label is not ignored.
/// Only the student gets a gradient.
///
/// Both logits are [..., vocabulary], and `Replicate` or `Shard<feature>`. A split vocabulary is
/// never gathered. Throws if the shapes disagree.
template <Backend B, Real T, class P>
Loss kl_divergence(const Tensor<B, T, P>& student, const Tensor<B, T, P>& teacher,
                   const Ids<B, T>& labels, float temperature = 1.0F) {
  static_assert(detail::is_one_of<P, Replicate, Shard<feature>>,
                "zeropar: kl_divergence needs logits that are Replicate or split on the vocabulary "
                "(Shard<feature>); redistribute them first");
  Shape expected = labels.shape();
  expected.push_back(student.shape()[feature]);
  detail::require(student.shape() == expected && teacher.shape() == expected,
                  "kl_divergence: the student's logits are ", student.shape(), ", the teacher's ",
                  teacher.shape(), " and the labels ", labels.shape());
  detail::require(temperature > 0.0F, "kl_divergence: the temperature must be positive, not ",
                  temperature);
  detail::require_features_apart(student.context(), student.shape(), "kl_divergence");
  detail::require_shared_out(student.context(), student.shape(), "kl_divergence");
  for (const Shape* scores : {&student.shape(), &teacher.shape()})
    detail::require_paired(student.context(), *scores, labels.shape(), "kl_divergence");
  labels.require_within(expected[feature], true, "kl_divergence");

  Context<B>& context = student.context();
  const detail::kernels::Targets targets{labels.data(), nullptr, labels.size()};
  const detail::LossTerm term = detail::start_term(context, 0.0F, student.needs_gradient());
  context.weigh(detail::kernels::CountTargets{term.weight.data<float>(), targets});
  const T* own = student.data();
  const T* taught = teacher.data();
  if (!context.computes()) return Loss(term);

  using detail::kernels::PairSummary;
  constexpr bool split = P::placement.sharded();
  const Index shards = split ? context.rank().size(Axis::tp) : 1;
  const Index rows = targets.rows;
  const Index columns = student.columns();
  const float inverse = 1.0F / temperature;
  const Buffer summaries = context.template allocate<PairSummary>(shards * rows);
  auto* all = summaries.data<PairSummary>();
  PairSummary* mine = all + ((split ? context.rank().index(Axis::tp) : 0) * rows);
  context.run(detail::kernels::SummarizePairs<T>{{}, mine, own, taught, rows, columns, inverse});
  if constexpr (split) {
    context.communicate(Axis::tp, {Collective::Kind::all_gather, all, mine,
                                   rows * bytes_of<PairSummary> / bytes_of<float>, DType::fp32,
                                   "softmax summaries"});
  }
  const Buffer losses = context.template allocate<float>(rows);
  const Buffer totals = context.template allocate<detail::kernels::PairTotals>(rows);
  context.run(detail::kernels::JoinPairs{{},
                                         losses.data<float>(),
                                         totals.data<detail::kernels::PairTotals>(),
                                         all,
                                         shards,
                                         targets,
                                         temperature * temperature});
  context.run(detail::kernels::Total<float>{term.sum.data<float>(), losses.data<float>(), rows});

  // `targets` points into the labels, so the closure holds them.
  context.on_backward(term.node, [=, &context, held = labels.buffer()](const Buffer& seed) {
    const Buffer dstudent = context.template allocate<T>(rows * columns);
    context.run(detail::kernels::DivergenceBackward<T>{{},
                                                       dstudent.data<T>(),
                                                       student.data(),
                                                       teacher.data(),
                                                       totals.data<detail::kernels::PairTotals>(),
                                                       seed.data<float>(),
                                                       targets,
                                                       rows,
                                                       columns,
                                                       inverse});
    context.template add_gradient<T>(*student.node(), dstudent, rows * columns);
  });
  return Loss(term);
}

}  // namespace zeropar
