#pragma once

#include <deque>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "zeropar/nn/const_forward.hpp"
#include "zeropar/nn/scope.hpp"
#include "zeropar/tensor/recompute.hpp"

namespace zeropar {

/// A stack of layers of one type, named `<scope>.0`, `<scope>.1` and so on. ZeRO gathers and
/// reduces each block as one unit, a policy can recompute it, and a pipeline can be cut between
/// blocks.
template <class Block>
class Blocks {
 public:
  /// Constructs each block as `Block(scope, arguments...)`.
  template <class... Arguments>
  Blocks(const Scope& scope, Index count, const Arguments&... arguments) {
    detail::require(count >= 0, scope.path(), ": the number of blocks is ", count);
    for (Index i = 0; i < count; ++i) {
      const Scope own = scope.block(i);
      records_.push_back(scope.model().declare_block(
          own.path(), [&] { blocks_.emplace_back(own, arguments...); }));
    }
  }

  Index size() const { return static_cast<Index>(blocks_.size()); }
  const Block& operator[](Index i) const { return blocks_.at(detail::to_size(i)); }

  /// Runs `x = block(x, extra...)` for each block in turn. A recomputed block runs again after the
  /// loss function has returned, with copies of `extra`. So `extra` must not refer to that
  /// function's local variables.
  template <Backend B, Real T, class P, class... Extra>
  Tensor<B, T, P> operator()(Tensor<B, T, P> x, const Extra&... extra) const {
    if constexpr (detail::check_const_forward<Block>()) {
      using Result = decltype(blocks_.front()(x, extra...));
      constexpr bool chains = std::is_same_v<Result, Tensor<B, T, P>>;
      static_assert(chains,
                    "zeropar: a block must return the placement that it takes; end it with a "
                    "RowWise layer, GatherOutput or redistribute");
      if constexpr (chains) {
        for (Index i = 0; i < size(); ++i) x = run(i, x, extra...);
      }
    }
    return x;
  }

  /// Runs only block `i`, for a loop of your own. Use this and not `(*this)[i](x)`, which bypasses
  /// pipelining and recomputation.
  template <Backend B, Real T, class P, class... Extra>
  auto run(Index i, const Tensor<B, T, P>& x, const Extra&... extra) const {
    const Block& block = (*this)[i];
    const detail::BlockRecord* record = records_[detail::to_size(i)];
    if (record == nullptr) return block(x, extra...);
    Context<B>& context = x.context();
    if (context.state().watch.states == 0) show(x);
    context.enter_chunk(record->chunk, record->name);
    context.state().recomputation.ask_for(record->recomputed);
    auto y = [&] {
      if constexpr ((detail::copies_whole<Extra> && ...)) {
        return recompute_if(Region::full, std::cref(block), x, extra...);
      } else {
        detail::require(
            record->recomputed != Region::full, record->name,
            " cannot be recomputed: backward runs it after the loss function has returned, so "
            "its arguments must be copyable values, not pointers, spans or references");
        return block(x, extra...);
      }
    }();
    context.state().recomputation.ask_for(Region::none);
    show(y);
    context.enter_chunk(record->next_chunk, record->name);
    return y;
  }

 private:
  /// Passes a hidden state to the `Observer`, if one wants it.
  template <class X>
  static void show([[maybe_unused]] const X& state) {
    if constexpr (requires { X::placement; }) {
      detail::Watch& watch = state.context().state().watch;
      if (watch.wants_state()) detail::tap(state, detail::Tap::Kind::state, watch.states - 1);
    }
  }

  std::deque<Block> blocks_;
  std::vector<const detail::BlockRecord*> records_;
};

/// Marks a position between blocks while a model is constructed. A forward pass needs one if it
/// skips the blocks before that position, or returns there to run the later blocks again.
class Bookmark {
 public:
  explicit Bookmark(const Scope& scope)
      : before_(scope.blocks_so_far() > 0 ? &scope.model().blocks().back() : nullptr) {}

  /// Assigns the operations that follow to the pipeline stage of the marked position.
  template <Backend B>
  void enter(Context<B>& context) const {
    if (before_ == nullptr) return context.enter_chunk(0, "the model's start");
    context.enter_chunk(before_->next_chunk, before_->name);
  }

 private:
  const detail::BlockRecord* before_;
};

}  // namespace zeropar
