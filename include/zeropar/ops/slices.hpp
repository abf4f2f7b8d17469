#pragma once

// These operations slice, pad or concatenate along one dimension. They are linear, and keep any
// placement. Each throws if that dimension holds the samples, or is split by tp or cp.

#include <type_traits>

#include "zeropar/ops/broadcast.hpp"

namespace zeropar {
namespace detail {

/// Where a part of one dimension lies in a dense array, as `rows` runs of `run` elements.
template <Real T>
struct Window {
  Index rows, run, pitch, start;

  Window(const Shape& whole, int dim, Range part)
      : rows(whole.before(dim)),
        run(part.size() * whole.after(dim)),
        pitch(whole[dim] * whole.after(dim)),
        start(part.begin * whole.after(dim)) {}

  kernels::Copy extract(T* part, const T* whole) const {
    return {part, whole + start, run * bytes_of<T>, rows, run * bytes_of<T>, pitch * bytes_of<T>};
  }
  kernels::Copy insert(T* whole, const T* part) const {
    return {whole + start, part, run * bytes_of<T>, rows, pitch * bytes_of<T>, run * bytes_of<T>};
  }
  auto clear(T* whole) const {
    return kernels::map_multiple<T>(kernels::MapLayout::matrix(rows, run, {pitch, 0}),
                                    whole + start, nullptr);
  }
  auto add(T* whole, const T* part) const {
    return kernels::map_values(functions::Sum{},
                               kernels::MapLayout::matrix(rows, run, {pitch, pitch, run}),
                               whole + start, whole + start, part);
  }
};

/// The dimension, counted from 0.
template <Backend B, Real T>
int whole_dimension(const AnyTensor<B, T>& x, int given, const char* operation) {
  const int dim = x.shape().resolve(given);
  require_unshared(x.context(), x.shape(), dim, operation);
  require(dim != x.split_dim(), operation, ": ", x.placed(), " splits dimension ", dim, " of ",
          x.shape(), "; redistribute it first");
  return dim;
}

/// The `part` of this rank's entries of `dim`, as a tensor with `extent` there. Several parts of
/// one tensor write into one gradient.
template <Backend B, Real T>
AnyTensor<B, T> local_slice(const AnyTensor<B, T>& x, int dim, Range part, Index extent) {
  const Window<T> window(x.local_shape(), dim, part);
  return record<B, T>({&x}, x.shape().with(dim, extent), x.placed(), [&](const AnyTensor<B, T>& y) {
    Context<B>& context = x.context();
    context.run(window.extract(y.data(), x.data()));
    context.on_backward(y.node(),
                        [=, &context, input = x.node(), size = x.size()](const Buffer& dy) {
                          const GradientTarget<T> dx = context.template gradient<T>(*input, size);
                          if (dx.accumulate) return context.run(window.add(dx.data, dy.data<T>()));
                          context.run(kernels::Clear{dx.data, size * bytes_of<T>});
                          context.run(window.insert(dx.data, dy.data<T>()));
                        });
  });
}

/// Copies x into y from entry `first` of `dim` on.
template <Backend B, Real T>
void place_within(const AnyTensor<B, T>& y, const AnyTensor<B, T>& x, int dim, Index first) {
  Context<B>& context = y.context();
  const Window<T> window(y.local_shape(), dim, {first, first + x.shape()[dim]});
  context.run(window.insert(y.data(), x.data()));
  if (!x.needs_gradient()) return;
  context.on_backward(y.node(), [=, &context, input = x.node(), size = x.size()](const Buffer& dy) {
    const Buffer dx = context.template allocate<T>(size);
    context.run(window.extract(dx.data<T>(), dy.data<T>()));
    context.template add_gradient<T>(*input, dx, size);
  });
}

template <Backend B, Real T>
AnyTensor<B, T> padded(const AnyTensor<B, T>& x, int given, Index before, Index after) {
  const int dim = whole_dimension(x, given, "pad");
  require(before >= 0 && after >= 0 && std::max(before, after) <= Shape::max_elements,
          "pad: cannot add ", before, " and ", after, " entries; use slice to remove some");
  const Shape shape = spliced(x.shape(), dim, 1, {before + x.shape()[dim] + after});
  return record<B, T>({&x}, shape, x.placed(), [&](const AnyTensor<B, T>& y) {
    for (const Range margin : {Range{0, before}, Range{shape[dim] - after, shape[dim]}}) {
      y.context().run(Window<T>(y.local_shape(), dim, margin).clear(y.data()));
    }
    place_within(y, x, dim, before);
  });
}

/// An operand with no samples, such as a parameter, is repeated for each of the other's.
template <Backend B, Real T>
AnyTensor<B, T> concatenated(const AnyTensor<B, T>& a, const AnyTensor<B, T>& b, int given,
                             Placement placed) {
  constexpr const char* name = "concatenate";
  const auto repeats = [](const AnyTensor<B, T>& x) { return x.shape().roles() == no_roles; };
  const int dim = (repeats(a) ? b : a).shape().resolve(given);
  require(a.shape().dims() == b.shape().dims() &&
              (repeats(a) || repeats(b) || a.shape().with(dim, 0) == b.shape().with(dim, 0)),
          "concatenate: expected two shapes that are alike but for dimension ", given, ", but got ",
          a.shape(), " and ", b.shape());
  for (const AnyTensor<B, T>* x : {&a, &b}) whole_dimension(*x, dim, name);
  const Shape common = broadcast_shapes(a.shape().with(dim, 1), b.shape().with(dim, 1),
                                        a.context().sequence(), name);
  const AnyTensor<B, T> first = expanded(a, common.with(dim, a.shape()[dim]), placed, name);
  const AnyTensor<B, T> second = expanded(b, common.with(dim, b.shape()[dim]), placed, name);
  const Shape shape = common.with(dim, a.shape()[dim] + b.shape()[dim]);
  return record<B, T>({&first, &second}, shape, placed, [&](const AnyTensor<B, T>& y) {
    place_within(y, first, dim, 0);
    place_within(y, second, dim, a.shape()[dim]);
  });
}

}  // namespace detail

/// Returns a copy of the entries [part.begin, part.end) of one dimension. Throws if they are out of
/// range.
template <Backend B, Real T, class P>
Tensor<B, T, P> slice(const Tensor<B, T, P>& x, int dim, Range part) {
  const int cut = detail::whole_dimension(x, dim, "slice");
  detail::require(part.begin >= 0 && part.begin <= part.end && part.end <= x.shape()[cut],
                  "slice: dimension ", dim, " of ", x.shape(), " has no entries ", part.begin,
                  " to ", part.end);
  return {detail::local_slice(x, cut, part, part.size()), "slice"};
}

/// Pads one dimension with `before` zeros at its start and `after` zeros at its end.
template <Backend B, Real T, class P>
Tensor<B, T, P> pad(const Tensor<B, T, P>& x, int dim, Index before, Index after) {
  return {detail::padded(x, dim, before, after), "pad"};
}

/// Concatenates a and b along `dim`, the only dimension in which their shapes may differ. Their
/// placements must be compatible as for `+`. One operand may be a parameter, such as a class token,
/// which is repeated for each sample.
template <class X, class Y>
  requires detail::AreOperands<X, Y> && (!std::is_arithmetic_v<X> && !std::is_arithmetic_v<Y>)
auto concatenate(const X& a, const Y& b, int dim) {
  constexpr detail::placing::Ruling ruling = detail::placing::elementwise(
      detail::placing::Combination::sum, {detail::operand_kind<X>(), detail::operand_kind<Y>()});
  const auto& leader = detail::leading_tensor(a, b);
  const std::array both{detail::operand_of(leader, a, ruling.gives),
                        detail::operand_of(leader, b, ruling.gives)};
  return detail::typed<ruling>(
      detail::concatenated(*both[0].tensor, *both[1].tensor, dim, ruling.gives), "concatenate");
}

/// Concatenates a and b along the last dimension.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> concatenate(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  static_assert(std::is_same_v<P, Q> && !std::is_same_v<P, Shard<feature>>,
                "zeropar: concatenate needs two inputs of one placement that are not split on "
                "features; redistribute them first");
  return {detail::concatenated(a, b, feature, P::placement), "concatenate"};
}

}  // namespace zeropar
