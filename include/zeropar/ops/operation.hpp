#pragma once

// These helpers do what all operations share: they read the inputs, create the result and record
// the backward closure. They also handle shape-only passes, so that their callers need not.

#include <array>
#include <tuple>
#include <utility>

#include "zeropar/tensor/redistribute.hpp"
#include "zeropar/tensor/rules.hpp"

namespace zeropar {
namespace detail {

/// An operation of one input. `forward(x)` gives the value and `backward(dy)` gives dx, as buffers.
/// Both run only where there are values.
template <Backend B, Real T, class Forward, class Backward>
AnyTensor<B, T> record_unary(const AnyTensor<B, T>& x, const Shape& shape, Placement placed,
                             const Forward& forward, const Backward& backward) {
  Context<B>& context = x.context();
  const Buffer& input = x.buffer();
  AnyTensor<B, T> y(context, shape, placed, context.computes() ? forward(input) : Buffer(),
                    x.needs_gradient());
  context.on_backward(y.node(),
                      [&context, backward, node = x.node(), size = x.size()](const Buffer& dy) {
                        context.template add_gradient<T>(*node, backward(dy), size);
                      });
  return y;
}

/// An operation of any number of inputs. `fill(y)` runs only where there are values. It writes the
/// new tensor, and records its own backward closures.
template <Backend B, Real T, class Fill>
AnyTensor<B, T> record(std::initializer_list<const AnyTensor<B, T>*> inputs, const Shape& shape,
                       Placement placed, const Fill& fill) {
  Context<B>& context = (*inputs.begin())->context();
  bool needs_gradient = false;
  for (const AnyTensor<B, T>* x : inputs) {
    x->buffer();
    needs_gradient = needs_gradient || x->needs_gradient();
  }
  AnyTensor<B, T> y(context, shape, placed, needs_gradient);
  if (context.computes()) fill(y);
  return y;
}

/// The same elements in the same order, with no copy.
template <Backend B, Real T>
AnyTensor<B, T> reshaped(const AnyTensor<B, T>& x, const Shape& shape, Placement placed) {
  const auto same = [](const Buffer& values) { return values; };
  return record_unary(x, shape, placed, same, same);
}

/// Of a dimension that counts from 0.
inline Placement shard_on(int dim) { return {Placement::Kind::shard, dim}; }

/// The placement of x once some dimensions have been replaced, as `spliced` does to its shape.
template <Backend B, Real T>
Placement placement_after(const AnyTensor<B, T>& x, int dim, int removed, int inserted) {
  if (!x.placed().sharded()) return x.placed();
  return placing::after_splice(shard_on(x.split_dim()), dim, removed, inserted);
}

/// Gives a result the type that the table has ruled, or refuses to compile.
template <placing::Ruling Ruled, Backend B, Real T>
Tensor<B, T, TagOf<Ruled.gives>> typed(const AnyTensor<B, T>& result, const char* operation) {
  placing::refuse<Ruled.misfit>();
  return {result, operation};
}

}  // namespace detail

/// Defines your own operation on this rank's shards. The result has the full shape `shape` and the
/// placement `P`.
///
/// `forward(y, x...)` and `backward(dy, dx, x...)` receive device pointers; `dx` is an array with
/// one pointer per input. Each must write all of its outputs, and neither runs in a shape-only
/// pass. `backward` is copied, and runs after the loss function has returned.
template <PlacementTag P, class Forward, class Backward, Backend B, Real T, class... Inputs>
Tensor<B, T, P> operation(const Shape& shape, const Forward& forward, const Backward& backward,
                          const Tensor<B, T, Inputs>&... inputs) {
  (detail::require_cuttable(inputs.context(), shape, "operation"), ...);
  const auto fill = [&](const detail::AnyTensor<B, T>& y) {
    forward(y.data(), static_cast<const T*>(inputs.data())...);
    y.context().on_backward(
        y.node(), [&context = y.context(), backward, inputs...](const Buffer& dy) {
          const std::array gradients{context.template allocate<T>(inputs.size())...};
          std::array<T*, sizeof...(Inputs)> dx{};
          for (std::size_t i = 0; i < dx.size(); ++i) dx[i] = gradients[i].template data<T>();
          backward(dy.data<const T>(), dx, static_cast<const T*>(inputs.data())...);
          const Buffer* next = gradients.data();
          (context.template add_gradient<T>(*inputs.node(), *next++, inputs.size()), ...);
        });
  };
  return {detail::record<B, T>({&inputs...}, shape, P::placement, fill), "operation"};
}

/// Returns the value of x, detached so that no gradient flows through it.
template <Backend B, Real T, class P>
Tensor<B, T, P> stop_gradient(const Tensor<B, T, P>& x) {
  return {x.context(), x.shape(), x.buffer(), false};
}

}  // namespace zeropar
