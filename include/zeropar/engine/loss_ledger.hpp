#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "zeropar/comm/lane.hpp"
#include "zeropar/engine/averages.hpp"
#include "zeropar/ops/loss.hpp"

namespace zeropar::detail {

/// Adds up each loss term's sums and weights over micro-batches and ranks, on the device. Weights
/// are totalled before the first backward pass, so uneven counts give the exact global mean.
template <Backend B>
class LossLedger {
 public:
  explicit LossLedger(Rank<B>& rank)
      : rank_(rank), totals_(allocate_cleared(rank, bytes_of<kernels::StepTotals>, Use::buffers)) {}

  kernels::StepTotals* totals() const { return totals_.data<kernels::StepTotals>(); }

  void open() {
    rank_.stream().run(kernels::Clear{totals(), bytes_of<kernels::StepTotals>});
    finish_ = {};
    passes_ = 0;
    late_.clear();
  }

  void add_weights(const Loss& loss) { add(loss, &LossTerm::weight, totals()->weights); }

  /// During graph capture, `numbers` is the device array from which each replay reads the host
  /// values of its statistics, indexed by micro-batch.
  void read_numbers_at(const kernels::HostNumber* numbers) { numbers_ = numbers; }

  void add_sums(const Loss& loss, int micro = 0) {
    if (!loss.late()) return tally(loss, micro);
    // Register the names now, so that their order matches a stage whose sums are not deferred.
    for (const StatisticTerm& term : loss.statistics()) slot_of(term);
    late_.emplace_back(loss, micro);
  }

  /// Returns the names of all statistics so far. A new name makes a new list, so that reports can
  /// share the old one.
  const SharedNames& names() const { return names_; }

  /// Sums the weights over the replicas only, since every pipeline stage computes all of them.
  void share_weights() {
    share(rank_.groups().replicas(), totals()->weights, kernels::max_loss_terms,
          "the loss's weights");
  }

  /// Replaces `add_weights` and `share_weights` when the user passes micro-batches one by one.
  /// `own_weight` is this rank's weight, if the host knows it.
  void add_pass(const Loss& loss, int expected_passes, float own_weight = 0.0F) {
    require(expected_passes == 1 || loss.terms().size() == 1, "a loss of ", loss.terms().size(),
            " terms cannot be accumulated by hand, because each needs its weight in the whole step "
            "before the first backward pass; use step(batch, loss), or one micro-batch");
    constexpr Index bytes = bytes_of<kernels::RunningWeights>;
    if (!running_) running_ = rank_.memory().allocate(bytes, Use::buffers);
    float* pass = running()->pass;
    rank_.stream().run(
        kernels::Clear{pass, passes_++ == 0 ? bytes : kernels::max_loss_terms * bytes_of<float>});
    add(loss, &LossTerm::weight, pass);
    share(rank_.groups().replicas(), pass, kernels::max_loss_terms, "the loss's weights");
    rank_.stream().run(kernels::WeighPass{
        {}, running(), totals(), static_cast<float>(expected_passes), own_weight});
  }

  int passes() const { return passes_; }
  kernels::RunningWeights* running() const { return running_.data<kernels::RunningWeights>(); }

  /// Seeds the backward pass with each term's gradient. The weights must have been summed over
  /// ranks.
  void seed(const Loss& loss, Context<B>& context, const kernels::StepState* state) const {
    const float* total_weight = passes_ > 0 ? running()->divisors : totals()->weights;
    for (const LossTerm& term : loss.terms()) {
      const float* weight = total_weight++;
      if (!term.sum) continue;
      const Buffer seed = context.template allocate<float>(1);
      context.run(kernels::SeedLoss{{}, seed.data<float>(), weight, term.coefficient, state});
      context.template add_gradient<float>(*term.node, seed, 1);
    }
  }

  /// Totals the sums, perhaps with the parts of the gradient norm, and writes the loss to `state`.
  void close(kernels::StepState* state, bool with_norm) {
    for (const auto& [loss, micro] : late_) tally(loss, micro);
    late_.clear();
    if (!names_->empty()) {
      rank_.stream().run(kernels::Fill{&totals()->names.low, 1, digest_.low});
      rank_.stream().run(kernels::Fill{&totals()->names.high, 1, digest_.high});
    }
    const std::size_t end =
        with_norm ? sizeof(kernels::StepTotals) : offsetof(kernels::StepTotals, norm_parts);
    const auto count =
        static_cast<Index>((end - offsetof(kernels::StepTotals, statistics)) / sizeof(float));
    float* first = &totals()->statistics[0].sum;
    share(rank_.groups().replicas(), first, count, "the loss's sums");
    share(rank_.groups().along(Axis::pp), first, count, "the loss's sums");
    const auto summands =
        static_cast<float>(rank_.groups().replicas().size() * rank_.size(Axis::pp));
    finish_.names = {summands * digest_.low, summands * digest_.high};
    finish_.state = state;
    finish_.totals = totals();
    rank_.stream().run(finish_);
  }

 private:
  void add(const Loss& loss, Buffer LossTerm::* part, float* total) {
    require_same_terms(loss);
    for (const LossTerm& term : loss.terms()) {
      // Another chunk's term has no sum here.
      if (const Buffer& value = term.*part) {
        rank_.stream().run(kernels::Add<float>{total, total, value.data<float>(), 1});
      }
      ++total;
    }
  }

  void tally(const Loss& loss, int micro) {
    add(loss, &LossTerm::sum, totals()->sums);
    Index place = Index{micro} * kernels::max_statistic_terms;
    for (const StatisticTerm& term : loss.statistics()) {
      kernels::Tally* slot = &totals()->statistics[0] + slot_of(term);
      const kernels::HostNumber* refreshed = numbers_ != nullptr ? numbers_ + place : nullptr;
      ++place;
      if (!term.weight) continue;
      rank_.stream().run(kernels::AddToTally{
          {}, slot, term.sum.data<float>(), term.weight.data<float>(), term.number(), refreshed});
    }
  }

  Index slot_of(const StatisticTerm& term) {
    int earlier_parts = term.part;
    for (std::size_t slot = 0; slot < names_->size(); ++slot) {
      if ((*names_)[slot] == term.name.data() && earlier_parts-- == 0)
        return static_cast<Index>(slot);
    }
    require(std::ssize(*names_) < kernels::max_statistic_terms, "the statistic ", term.name.data(),
            " is one too many: all of an engine's have at most ", kernels::max_statistic_terms,
            " terms");
    std::vector<std::string> longer = *names_;
    longer.emplace_back(term.name.data());
    std::uint64_t hash = 0;
    for (const std::string& name : longer) hash = hash_name(concat(hash, name));
    digest_ = {static_cast<float>(1 + (hash % 251)), static_cast<float>(1 + ((hash >> 32) % 251))};
    names_ = std::make_shared<const std::vector<std::string>>(std::move(longer));
    return std::ssize(*names_) - 1;
  }

  void require_same_terms(const Loss& loss) {
    const auto terms = static_cast<int>(loss.terms().size());
    const bool first = finish_.terms == 0;
    require(first || terms == finish_.terms, "the loss has ", finish_.terms,
            " terms in one micro-batch and ", terms, " in another");
    finish_.terms = terms;
    float* known = finish_.coefficients;
    for (const LossTerm& term : loss.terms()) {
      require(first || *known == term.coefficient, "a loss term has the coefficient ", *known,
              " in one micro-batch and ", term.coefficient, " in another");
      *known++ = term.coefficient;
    }
  }

  void share(const Group& group, float* values, Index count, const char* subject) {
    rank_.communicate(group,
                      {Collective::Kind::all_reduce, values, values, count, DType::fp32, subject});
  }

  Rank<B>& rank_;
  Buffer totals_, running_;
  int passes_ = 0;
  std::vector<std::pair<Loss, int>> late_;
  const kernels::HostNumber* numbers_ = nullptr;
  kernels::FinishLoss finish_{};
  SharedNames names_ = std::make_shared<const std::vector<std::string>>();
  kernels::NameDigest digest_{};
};

}  // namespace zeropar::detail
