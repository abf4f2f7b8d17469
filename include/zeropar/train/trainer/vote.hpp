#pragma once

#include <cstddef>

#include "zeropar/comm/rank.hpp"
#include "zeropar/train/trainer/signals.hpp"

namespace zeropar::detail {

/// What a rank asks of the run between two steps.
struct Wishes {
  bool save = false;
  bool stop = false;
  int signal = 0;  // one of `StopSignals::stopping`, which also stops the run
};

/// Tells all ranks what any of them wishes. It travels on the compute stream, so a vote cast
/// before a step can be read while that step runs.
template <Backend B>
class Vote {
 public:
  explicit Vote(Rank<B>& rank)
      : rank_(rank),
        votes_(rank.memory().template allocate<float>(choices, Use::buffers)),
        counted_(rank.device()),
        host_(static_cast<float*>(rank.device().allocate_host(bytes))) {}
  Vote(const Vote&) = delete;
  Vote& operator=(const Vote&) = delete;
  ~Vote() {
    rank_.drain();
    rank_.device().release_host(host_, bytes);
  }

  /// Collective.
  void cast(const Wishes& wishes) {
    float* votes = votes_.data<float>();
    rank_.stream().run(kernels::Fill{votes, choices, 0.0F});
    const auto choose = [&](std::size_t choice, bool chosen) {
      if (chosen) rank_.stream().run(kernels::Fill{votes + choice, 1, 1.0F});
    };
    choose(save, wishes.save);
    choose(stop, wishes.stop || wishes.signal != 0);
    for (std::size_t s = 0; s < signals.size(); ++s) choose(s, wishes.signal == signals[s]);
    const Collective sum{Collective::Kind::all_reduce, votes, votes, choices, DType::fp32,
                         "the wishes to stop"};
    rank_.communicate(Axis::tp, sum);
    rank_.communicate(rank_.groups().replicas(), sum);
    rank_.communicate(Axis::pp, sum);
    rank_.stream().download(host_, votes, bytes);
    rank_.stream().record(counted_);
  }

  /// Of the last vote, which it waits for.
  Wishes outcome() {
    counted_.synchronize();
    Wishes any{.save = host_[save] > 0.0F, .stop = host_[stop] > 0.0F};
    for (std::size_t s = 0; s < signals.size() && any.signal == 0; ++s)
      any.signal = host_[s] > 0.0F ? signals[s] : 0;
    return any;
  }

 private:
  // There is a count for each signal, and then one for each of the other two wishes.
  static constexpr auto signals = StopSignals::stopping;
  static constexpr std::size_t save = signals.size(), stop = save + 1;
  static constexpr Index choices = stop + 1;
  static constexpr Index bytes = choices * bytes_of<float>;

  Rank<B>& rank_;
  Buffer votes_;
  typename B::Event counted_;
  float* host_;
};

}  // namespace zeropar::detail
