#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "zeropar/ops/experts/options.hpp"
#include "zeropar/ops/ids.hpp"
#include "zeropar/ops/loss.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar::detail {

/// Where each token of one layer's input goes, as tables on the device. A cheap handle.
template <Backend B>
class Router {
 public:
  /// `options` are resolved. The logits are `Replicate` or `Fanout`.
  Router(const AnyTensor<B, float>& logits, const ExpertOptions& options)
      : context_(&logits.context()),
        logits_(logits.node()),
        summands_(logits.placed() == Fanout::placement ? context_->rank().size(Axis::tp) : 1) {
    Context<B>& context = *context_;
    const kernels::HeldPositions at = held_positions(context, logits.shape());
    const float rate = context.sequence_hook() != nullptr ? 0.0F
                       : context.state().noise.training   ? *options.capacity
                                                          : *options.evaluation_capacity;
    r_ = {options.gate, at, options.count, *options.top_k, at.sequence, {}, {}, {}, {}, {}};
    r_.renormalizes = options.gate == Gate::softmax && options.renormalizes;
    if (rate > 0.0F) {
      r_.capacity = capacity_at(rate);
      slots_ = std::min(r_.capacity, at.held);
    }
    const bool noisy = options.noisy && options.gate != Gate::naive;
    const kernels::Noise noise = context.draw(noisy ? 0.5F : 0.0F);
    const Buffer whole = WholeSequences<B>(context, logits.shape(), DType::fp32, "a gate's logits")
                             .gathered(logits.buffer());
    require(std::max(most_rows(), choices()) < std::numeric_limits<kernels::RowNumber>::max(),
            "Experts: a micro-batch of ", logits.shape(), " needs more than 2^31 rows");
    if (!context.computes()) return;
    allocate_tables();
    context.run(kernels::ChooseExperts{{}, r_, whole.data<float>(), noise});
    context.run(kernels::AdmitTokens{{}, r_});
    context.run(kernels::PlaceLoads{{}, r_, slots_, counts_});
    context.run(kernels::Clear{token_of_, most_rows() * bytes_of<kernels::RowNumber>});
    context.run(kernels::PlaceTokens{{}, r_, token_of_, weight_of_});
  }

  const kernels::Routing& routing() const { return r_; }
  /// The rows that each sample has for each expert, or 0 if that depends on the data.
  Index slots() const { return slots_; }
  /// On the device: the rows that this rank sends to each expert.
  const Index* counts() const { return counts_; }
  Index choices() const { return r_.held_tokens() * r_.top_k; }
  /// By row.
  const kernels::RowNumber* token_of() const { return token_of_; }
  const float* weight_of() const { return weight_of_; }
  bool needs_gradient() const { return logits_->needs_gradient; }

  /// The sum of the samples' balance losses.
  Scalar<B> balance() const {
    const Scalar<B> total = start_sum<Replicate>(*context_, needs_gradient());
    const Buffer terms = context_->template allocate<float>(r_.held_tokens());
    context_->run(kernels::BalanceTerms{{}, r_, terms.data<float>()});
    context_->run(kernels::Total<float>{total.data(), terms.data<float>(), r_.held_tokens()});
    context_->on_backward(
        total.node(), [*this](const Buffer& seed) { add_gradient(nullptr, seed.data<float>()); });
    return total;
  }

  /// How many of the tokens' choices found their expert full.
  Scalar<B> dropped() const {
    const Scalar<B> total = start_sum<Replicate>(*context_, false);
    const Buffer counts = context_->template allocate<float>(r_.held_tokens());
    context_->run(kernels::CountDropped{{}, r_, counts.data<float>()});
    context_->run(kernels::Total<float>{total.data(), counts.data<float>(), r_.held_tokens()});
    return total;
  }

  /// [samples, experts]: the mean probabilities, of which each cp rank holds an equal share.
  Tensor<B, float, Replicate> mean_probabilities() const {
    const Tensor<B, float, Replicate> means(*context_, per_expert(), needs_gradient());
    const auto positions = static_cast<float>(r_.at.sequence * context_->sequence().mesh.cp);
    context_->run(kernels::ReduceColumns<float>{means.data(), r_.probabilities, r_.at.samples,
                                                r_.at.sequence, r_.experts, false, 1 / positions});
    context_->on_backward(means.node(), [*this](const Buffer& dmeans) {
      add_gradient(nullptr, nullptr, dmeans.data<float>());
    });
    return means;
  }

  /// The shares and the sum of the peaks, as `MeasureLoads` defines them.
  std::pair<Tensor<B, float, Replicate>, Scalar<B>> loads() const {
    const Tensor<B, float, Replicate> shares(*context_, per_expert(), false);
    const Scalar<B> total = start_sum<Replicate>(*context_, false);
    const Buffer peaks = context_->template allocate<float>(r_.at.samples);
    context_->run(kernels::MeasureLoads{
        {}, r_, shares.data(), peaks.data<float>(), context_->sequence().index == 0 ? 1.0F : 0.0F});
    context_->run(kernels::Total<float>{total.data(), peaks.data<float>(), r_.at.samples});
    return {shares, total};
  }

  /// Gives the logits their gradient, from that of the weights or of a balance loss.
  void add_gradient(const float* dweights, const float* dbalance,
                    const float* dmeans = nullptr) const {
    const Index size = r_.held_tokens() * r_.experts;
    const Buffer dlogits = context_->template allocate<float>(size);
    context_->run(kernels::GateBackward{{},
                                        r_,
                                        dlogits.data<float>(),
                                        dweights,
                                        dbalance,
                                        dmeans,
                                        1.0F / static_cast<float>(summands_)});
    context_->template add_gradient<float>(*logits_, dlogits, size);
  }

 private:
  /// The rounding of a rate such as 1.2F must not add a token.
  Index capacity_at(float rate) const {
    const double even =
        static_cast<double>(r_.top_k * r_.at.sequence) / static_cast<double>(r_.experts);
    const double tokens = std::ceil(static_cast<double>(rate) * even * (1.0 - 1e-7));
    return static_cast<Index>(std::min(tokens, static_cast<double>(r_.at.sequence)));
  }

  Shape per_expert() const { return Shape{r_.at.samples, r_.experts}.with(Roles{0, Roles::none}); }

  Index most_rows() const { return slots_ > 0 ? r_.experts * r_.at.samples * slots_ : choices(); }

  void allocate_tables() {
    tables_ = pooled_list<Buffer>(context_->rank().memory());
    const auto table = [&]<class Item>(Item*& pointer, Index count) {
      pointer =
          tables_->emplace_back(context_->template allocate<Item>(count)).template data<Item>();
    };
    const Index tokens = r_.at.samples * r_.at.sequence;
    table(r_.probabilities, tokens * r_.experts);
    table(r_.choices, tokens * r_.top_k);
    table(r_.loads, r_.at.samples * r_.experts);
    table(r_.rows, choices());
    table(r_.weights, choices());
    table(counts_, r_.experts);
    table(token_of_, most_rows());
    table(weight_of_, most_rows());
  }

  Context<B>* context_;
  NodeRef logits_;
  int summands_;  // the tp ranks whose gradients of the logits are added up
  kernels::Routing r_{};
  Index slots_ = 0;
  Index* counts_ = nullptr;
  kernels::RowNumber* token_of_ = nullptr;
  float* weight_of_ = nullptr;
  PooledList<Buffer> tables_;
};

}  // namespace zeropar::detail
