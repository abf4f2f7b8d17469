#pragma once

#include <numeric>
#include <span>

#include "zeropar/ops/experts/router.hpp"

namespace zeropar::detail {

/// The all-to-all between tokens and experts. On both sides the rows lie expert by expert, and
/// those that an expert receives lie sender by sender. A cheap handle.
template <Backend B>
class ExpertExchange {
 public:
  enum class Towards : std::uint8_t { experts, tokens };

  ExpertExchange(Context<B>& context, const Router<B>& router, Index width, DType dtype)
      : context_(&context),
        group_(&context.rank().groups().experts()),
        experts_(router.routing().experts),
        width_(width),
        dtype_(dtype),
        counts_(pooled_list<Index>(context.rank().memory())) {
    counts_->resize(to_size(group_->size() * experts_));
    if (!context.computes()) return;
    if (router.slots() == 0) {
      context.rank().gather_counts(*group_, router.counts(), experts_, counts_->data(),
                                   "the experts' loads");
      if constexpr (DryBackend<B>) assume_the_worst(router.routing());
      return;
    }
    const Index samples = router.routing().at.samples;
    const std::span<const Index> rows =
        group_->size() > 1 ? context.state().peer_rows : std::span(&samples, 1);
    require(rows[to_size(group_->index)] == samples,
            "Experts: with a capacity under ep, the input ", "must have the micro-batch's ",
            rows[to_size(group_->index)], " rows, not ", samples);
    for (std::size_t at = 0; at < counts_->size(); ++at)
      (*counts_)[at] = rows[at / to_size(experts_)] * router.slots();
  }

  /// Those that this rank holds.
  Range own_experts() const { return share_of(experts_, group_->size(), group_->index); }

  Index sent_rows() const { return sent_before(experts_); }

  Index received_rows(Index expert) const { return received_before(expert, group_->size()); }

  Index received_rows() const {
    Index rows = 0;
    for (Index e = own_experts().begin; e < own_experts().end; ++e) rows += received_rows(e);
    return rows;
  }

  /// No rows is no transfer, on either side.
  Buffer moved(Towards direction, const Buffer& rows) const {
    if (!context_->computes() || group_->size() == 1) return rows;
    const bool outward = direction == Towards::experts;
    const Range own = own_experts();
    const Index row = width_ * size_of(dtype_);
    Buffer result =
        context_->template allocate<std::byte>((outward ? received_rows() : sent_rows()) * row);
    for (int peer = 0; peer < group_->size(); ++peer) {
      const Index first = peer * own.size();
      std::byte* here = (outward ? rows : result).data() + (sent_before(first) * row);
      std::byte* of_expert = (outward ? result : rows).data();
      for (Index e = 0; e < own.size(); ++e) {
        const Index mine = count(group_->index, first + e);
        std::byte* there = of_expert + (received_before(own.begin + e, peer) * row);
        if (peer == group_->index) {
          context_->run(kernels::Copy{outward ? there : here, outward ? here : there, mine * row});
        } else {
          transfer(outward, here, mine, peer);
          transfer(!outward, there, count(peer, own.begin + e), peer);
        }
        here += mine * row;
        of_expert += received_rows(own.begin + e) * row;
      }
    }
    context_->lane().launch(*group_);
    context_->lane().join();
    return result;
  }

 private:
  /// Every token chooses the first experts, which gives the first ep rank the most that it can get.
  void assume_the_worst(const kernels::Routing& routing)
    requires DryBackend<B>
  {
    context_->rank().device().recording().depends_on_data = true;
    for (std::size_t at = 0; at < counts_->size(); ++at)
      (*counts_)[at] =
          static_cast<Index>(at) % experts_ < routing.top_k ? routing.held_tokens() : 0;
  }

  Index count(int sender, Index expert) const {
    return (*counts_)[to_size((sender * experts_) + expert)];
  }

  Index sent_before(Index expert) const {
    const auto mine = counts_->begin() + (group_->index * experts_);
    return std::accumulate(mine, mine + expert, Index{0});
  }

  Index received_before(Index expert, int sender) const {
    Index rows = 0;
    for (int earlier = 0; earlier < sender; ++earlier) rows += count(earlier, expert);
    return rows;
  }

  void transfer(bool sends, std::byte* data, Index rows, int peer) const {
    if (rows == 0) return;
    context_->lane().add({sends ? Collective::Kind::send : Collective::Kind::receive,
                          sends ? nullptr : data, sends ? data : nullptr, rows * width_, dtype_,
                          "an expert's tokens", peer});
  }

  Context<B>* context_;
  const Group* group_;
  Index experts_, width_;
  DType dtype_;
  PooledList<Index> counts_;  // [senders, experts]
};

}  // namespace zeropar::detail
