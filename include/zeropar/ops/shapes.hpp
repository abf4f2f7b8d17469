#pragma once

// These operations reshape or reorder dimensions. They are linear, so they take any placement, and
// a split follows its dimension.

#include <algorithm>
#include <utility>

#include "zeropar/ops/operation.hpp"

namespace zeropar {
namespace detail {

/// Swaps two dimensions of a dense array of the shape [outer, rows, middle, columns, inner].
template <Real T, Backend B>
Buffer swap_dimensions(const Context<B>& context, const Buffer& x, const Shape& five) {
  const Index outer = five[0], rows = five[1], middle = five[2], columns = five[3], inner = five[4];
  if ((rows > 1 ? 1 : 0) + (middle > 1 ? 1 : 0) + (columns > 1 ? 1 : 0) <= 1) return x;
  Buffer y = context.template allocate<T>(five.elements());
  if (inner == 1) {
    context.run(kernels::Transpose<T>{y.data<T>(), x.data<T>(), outer, rows, middle, columns});
    return y;
  }
  const Shape swapped{outer, columns, middle, rows, inner};
  std::array arrays{kernels::strides_of(swapped, 5), kernels::strides_of(five, 5)};
  std::swap(arrays[1][1], arrays[1][3]);
  context.run(
      kernels::map_multiple(kernels::MapLayout::of(swapped, arrays), y.data<T>(), x.data<T>()));
  return y;
}

template <Backend B, Real T>
AnyTensor<B, T> transposed(const AnyTensor<B, T>& x, int one, int other) {
  const Shape& shape = x.shape();
  const int a = std::min(shape.resolve(one), shape.resolve(other));
  const int b = std::max(shape.resolve(one), shape.resolve(other));
  if (a == b) return x;
  const auto swapped = [&](int d) { return d == a ? b : d == b ? a : d; };
  const Roles roles{swapped(shape.roles().samples), swapped(shape.roles().positions)};
  const Shape local = x.local_shape();
  Index middle = 1;
  for (int d = a + 1; d < b; ++d) middle *= local[d];
  const Shape before{local.before(a), local[a], middle, local[b], local.after(b)};
  const Shape after = before.with(1, local[b]).with(3, local[a]);
  Context<B>& context = x.context();
  return record_unary(
      x, shape.with(a, 1).with(b, shape[a]).with(a, shape[b]).with(roles),
      x.placed().sharded() ? shard_on(swapped(x.split_dim())) : x.placed(),
      [&](const Buffer& values) { return swap_dimensions<T>(context, values, before); },
      [&context, after](const Buffer& dy) { return swap_dimensions<T>(context, dy, after); });
}

/// A split of `outer` is also one of `outer` x `inner` only if it is even.
template <Backend B, Real T>
void require_even_split(const AnyTensor<B, T>& x, int dim, Index outer, Index inner,
                        const char* operation) {
  const Mesh& mesh = x.context().rank().mesh();
  if (x.split_dim() != dim || inner == 1 || outer % mesh.tp == 0) return;
  fail(operation, ": ", outer, " groups of ", inner, " cannot be split over tp=", mesh.tp,
       "; use a tp that divides ", outer, ", as in the mesh ",
       mesh.narrowed(Axis::tp, [&](int tp) { return outer % tp == 0; }));
}

template <Backend B, Real T>
AnyTensor<B, T> unflattened(const AnyTensor<B, T>& x, int given, Index outer, Index inner) {
  const int dim = x.shape().resolve(given);
  require(outer > 0 && inner > 0 && x.shape()[dim] % inner == 0 && x.shape()[dim] / inner == outer,
          "unflatten: dimension ", given, " of ", x.shape(), " is not ", outer, " x ", inner);
  require_unshared(x.context(), x.shape(), dim, "unflatten");
  require_even_split(x, dim, outer, inner, "unflatten");
  return reshaped(x, spliced(x.shape(), dim, 1, {outer, inner}), placement_after(x, dim, 1, 2));
}

template <Backend B, Real T>
AnyTensor<B, T> flattened(const AnyTensor<B, T>& x, int given) {
  const Shape& shape = x.shape();
  const int dim = shape.resolve(given);
  require(dim + 1 < shape.dims(), "flatten: dimension ", given, " of ", shape, " has no next one");
  require(x.split_dim() != dim + 1, "flatten: ", x.placed(), " splits the inner of dimensions ",
          dim, " and ", dim + 1, " of ", shape, "; transpose them, or redistribute first");
  require_even_split(x, dim, shape[dim], shape[dim + 1], "flatten");
  // A dimension of 1 can simply go, whatever its neighbour holds.
  for (const int unit : {dim + 1, dim}) {
    if (shape[unit] == 1 && unit != shape.roles().samples && unit != x.split_dim())
      return reshaped(x, spliced(shape, unit, 1), placement_after(x, dim, 2, 1));
  }
  for (const int d : {dim, dim + 1}) require_unshared(x.context(), shape, d, "flatten");
  return reshaped(x, spliced(shape, dim, 2, {shape[dim] * shape[dim + 1]}),
                  placement_after(x, dim, 2, 1));
}

template <Backend B, Real T>
AnyTensor<B, T> unsqueezed(const AnyTensor<B, T>& x, int given) {
  require_no_scalar(x.shape(), "unsqueeze");
  const int dims = x.shape().dims();
  require(given >= -dims - 1 && given <= dims, "unsqueeze: ", x.shape(), " cannot get a dimension ",
          given);
  const int dim = given < 0 ? given + dims + 1 : given;
  return reshaped(x, spliced(x.shape(), dim, 0, {1}), placement_after(x, dim, 0, 1));
}

}  // namespace detail

/// Reshapes dimension `Dim` into [outer, inner], without a copy. If `Dim` is split, the result is
/// split on `outer`, which tp must then divide. For example, `unflatten<feature>(x, heads, size)`
/// turns `Shard<feature>` into `Shard<-2>`.
template <int Dim, Backend B, Real T, class P>
auto unflatten(const Tensor<B, T, P>& x, Index outer, Index inner) {
  constexpr detail::placing::Ruling ruling{detail::placing::after_splice(P::placement, Dim, 1, 2)};
  return detail::typed<ruling>(detail::unflattened(x, Dim, outer, inner), "unflatten");
}

/// Merges dimension `Dim` with the next one, without a copy. Only the first of them may be split.
template <int Dim, Backend B, Real T, class P>
auto flatten(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::flatten(P::placement, Dim)>(detail::flattened(x, Dim),
                                                                    "flatten");
}

/// Inserts an extent of 1, which becomes dimension `Dim` of the result.
template <int Dim, Backend B, Real T, class P>
auto unsqueeze(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::unsqueeze(P::placement, Dim)>(detail::unsqueezed(x, Dim),
                                                                      "unsqueeze");
}

/// Returns a copy of x with two dimensions swapped.
template <int First, int Second, Backend B, Real T, class P>
auto transpose(const Tensor<B, T, P>& x) {
  constexpr detail::placing::Ruling ruling{detail::placing::transpose(P::placement, First, Second)};
  return detail::typed<ruling>(detail::transposed(x, First, Second), "transpose");
}

}  // namespace zeropar
