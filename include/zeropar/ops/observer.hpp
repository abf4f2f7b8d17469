#pragma once

#include <algorithm>
#include <iterator>
#include <utility>

#include "zeropar/ops/documents.hpp"
#include "zeropar/tensor/redistribute.hpp"

namespace zeropar {

/// The inputs that determine the scores of one call of `attention`.
template <Backend B, Real T>
struct AttentionInputs {
  Tensor<B, T, Shard<feature>> queries, keys;
  Index head_size;
  float scale;
  bool causal;
  Documents documents;
};

/// Captures hidden states, queries and keys from inside any model that is built on `Blocks` and
/// `attention`. It works through recomputation and across pipeline stages, and gradients flow back
/// through the captured tensors. It is valid during one call of the loss function.
template <Backend B, Real T>
class Observer {
 public:
  /// `tokens` may be any ids of the micro-batch. `list` must outlive the step, because the backward
  /// pass reads it too.
  Observer(const Ids<B, T>& tokens, const WatchList& list)
      : context_(tokens.context()), list_(list), taps_(&context_.rank().memory().host_objects()) {}
  Observer(const Ids<B, T>&, const WatchList&&) = delete;

  /// Returns `forward()`, and captures the tensors that the watch list names while it runs.
  template <class Forward>
  auto run(const Forward& forward) {
    std::vector<detail::Tap>& all = context_.taps();
    const auto earlier = std::ssize(all);
    const detail::Watch outside = context_.state().watch;
    context_.state().watch = {&list_, 0, 0, outside.balances};
    auto result = forward();
    context_.state().watch = outside;
    const auto is_ours = [](const detail::Tap& tap) { return tap.kind < Kind::balance; };
    std::copy_if(all.begin() + earlier, all.end(), std::back_inserter(taps_), is_ours);
    all.erase(std::remove_if(all.begin() + earlier, all.end(), is_ours), all.end());
    return result;
  }

  /// Returns a captured hidden state. It is split along the sequence, so that the tp ranks share
  /// the work of a loss on it.
  Tensor<B, T, Shard<seq>> state(Index ordinal) const {
    return restored<Shard<seq>>(find(Kind::state, ordinal));
  }

  AttentionInputs<B, T> attention(Index ordinal) const {
    const detail::Tap& q = find(Kind::queries, ordinal);
    return {restored<Shard<feature>>(q),
            restored<Shard<feature>>(find(Kind::keys, ordinal)),
            q.count,
            q.factor,
            q.causal,
            q.spans ? Documents({q.shape[0], q.shape[seq]}, q.spans) : Documents()};
  }

 private:
  using Kind = detail::Tap::Kind;

  const detail::Tap& find(Kind kind, Index ordinal) const {
    for (const detail::Tap& tap : taps_) {
      if (tap.kind == kind && tap.ordinal == ordinal) return tap;
    }
    detail::fail("Observer: ", kind == Kind::state ? "state " : "attention ", ordinal,
                 " is not on the watch list, or the model did not get that far");
  }

  template <class To>
  Tensor<B, T, To> restored(const detail::Tap& tap) const {
    const bool whole = tap.placement == Replicate::placement;
    detail::require(tap.dtype == dtype_of<T> && (whole || tap.placement == To::placement),
                    "Observer: expected a tensor in ", dtype_of<T>, " that is Replicate or ",
                    To::placement, ", but the model's is in ", tap.dtype, " and ", tap.placement);
    if (!whole) return {context_, tap.shape, tap.value, tap.node};
    return redistribute<To>(Tensor<B, T, Replicate>(context_, tap.shape, tap.value, tap.node));
  }

  Context<B>& context_;
  const WatchList& list_;
  std::pmr::vector<detail::Tap> taps_;
};

}  // namespace zeropar
