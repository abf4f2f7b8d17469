#pragma once

#include <ranges>
#include <span>
#include <type_traits>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// Whether a copy of it stays valid after the original's scope has ended, as far as its type shows.
template <class X>
inline constexpr bool copies_whole =
    std::is_copy_constructible_v<X> && !std::is_array_v<X> && !std::is_pointer_v<X> &&
    std::is_same_v<std::unwrap_reference_t<X>, X> && !std::ranges::borrowed_range<X>;

/// The side outputs of a recomputed region, which count as further results of it.
template <Backend B>
class RegionTaps {
 public:
  /// Gives those from `first` on new nodes, outside the region.
  RegionTaps(Context<B>& context, std::size_t first) : context_(&context) {
    if (first == context.taps().size()) return;
    nodes_ = pooled_list<NodeRef>(context.rank().memory());
    for (Tap& tap : std::span(context.taps()).subspan(first)) {
      needs_gradient_ = needs_gradient_ || tap.node->needs_gradient;
      nodes_->push_back(tap.node = context.make_node(tap.node->needs_gradient));
      context.note_made(tap.node, tap.value, tap.elements, tap.dtype);
    }
  }

  bool needs_gradient() const { return needs_gradient_; }

  /// Passes their gradients to the side outputs that the region's second run has just made.
  void feed_and_drop() const {
    for (std::size_t t = nodes_ ? nodes_->size() : 0; t-- > 0; context_->taps().pop_back()) {
      const Tap& again = context_->taps().back();
      const Buffer& gradient = (*nodes_)[t]->gradient;
      if (!gradient) continue;
      visit_dtype(again.dtype, [&]<class T>(T) {
        context_->template add_gradient<T>(*again.node, gradient, again.elements);
      });
    }
  }

 private:
  Context<B>* context_;
  PooledList<NodeRef> nodes_;
  bool needs_gradient_ = false;
};

/// Ends a recomputed region. The result's backward closure calls `again()`, which records the
/// region's real closures.
template <Backend B, Real T, class P, class Again>
Tensor<B, T, P> close_region(const Tensor<B, T, P>& inner, std::size_t first_tap,
                             const Again& again) {
  Context<B>& context = inner.context();
  const Buffer& value = inner.buffer();
  context.end_discarding();
  Tensor<B, T, P> y(context, inner.shape(), value, inner.needs_gradient());
  const RegionTaps<B> taps(context, first_tap);
  const NodeRef trigger = taps.needs_gradient() ? context.make_trigger(true) : y.node();
  context.on_backward(trigger,
                      [&context, again, taps, output = y.node(), size = y.size()](const Buffer&) {
                        const NodeRef result = again().node();
                        context.forget_fanouts();
                        if (output->gradient)
                          context.template add_gradient<T>(*result, output->gradient, size);
                        taps.feed_and_drop();
                      });
  return y;
}

}  // namespace detail

/// Returns `function(x, extra...)`, which must be one tensor, and saves only the arguments. The
/// backward pass calls the function again, with the same dropout masks.
///
/// That call happens after the loss function has returned, on copies of the function and the
/// arguments. So capture layers by reference, and everything else by value.
template <class Function, class X, class... Extra>
auto recompute(const Function& function, const X& x, const Extra&... extra) {
  static_assert((detail::copies_whole<Extra> && ...),
                "zeropar: recompute calls its function again after the loss function has returned, "
                "so a pointer, span or reference would dangle; pass the values themselves");
  auto& context = x.context();
  const auto again = [=, &context, state = context.state()] {
    context.state() = state;
    context.state().repeats = true;
    return function(x, extra...);
  };
  const std::size_t first_tap = context.taps().size();
  context.begin_discarding();
  return detail::close_region(function(x, extra...), first_tap, again);
}

/// Returns `function(x, extra...)` and marks it as a region of a block, such as
/// `Region::full_attn`. It is recomputed only if the engine is set to recompute that region.
template <class Function, class X, class... Extra>
auto recompute_if(Region region, const Function& function, const X& x, const Extra&... extra) {
  using Result = decltype(recompute(function, x, extra...));
  if (!x.context().state().recomputation.claim(region)) return Result(function(x, extra...));
  return recompute(function, x, extra...);
}

}  // namespace zeropar
