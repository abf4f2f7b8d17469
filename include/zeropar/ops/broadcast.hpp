#pragma once

// These helpers turn tensors, parameters and numbers into the operands of one operation.

#include <algorithm>
#include <optional>
#include <type_traits>

#include "zeropar/backend/portable/softmax.hpp"
#include "zeropar/ops/operation.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar {
namespace detail {

template <class X>
concept IsTensor = requires(const X& x) {
  X::placement;
  x.node();
};
template <class X>
concept IsField = IsTensor<X> && requires(const X& x) { x.exact(); };
template <class X>
concept IsOperand = IsTensor<X> || std::is_same_v<X, Parameter> || std::is_arithmetic_v<X>;
/// A tensor must be among them, since it brings the context.
template <class... X>
concept AreOperands = (IsOperand<X> && ...) && (IsTensor<X> || ...);

template <class X>
constexpr placing::Operand operand_kind() {
  if constexpr (IsTensor<X>) {
    return {X::placement, IsField<X>};
  } else {
    return {Replicate::placement, true};
  }
}

/// The tensor that gives an operation its dtype: the first, but a field only if there is no other.
template <class First, class... Rest>
const auto& leading_tensor(const First& first, [[maybe_unused]] const Rest&... rest) {
  constexpr bool is_outranked = IsField<First> && ((IsTensor<Rest> && !IsField<Rest>) || ...);
  if constexpr (IsTensor<First> && !is_outranked) {
    return first;
  } else {
    return leading_tensor(rest...);
  }
}

/// A copy of a parameter, so that ZeRO-3 can free the original. It meets data that is placed
/// `data`. It stays split only if that is split in the same dimension from the end.
template <Real T, Backend B>
AnyTensor<B, T> parameter_tensor(Context<B>& context, Parameter parameter, Placement data) {
  require(parameter->segments == 1, parameter->name, " is fused and split, so it is no operand");
  context.apply(parameter, data);
  const Placement whole = data == Replicate::placement ? data : Fanout::placement;
  const Placement stored =
      parameter->split_dim ? shard_on(*parameter->split_dim - parameter->shape.dims()) : whole;
  const AnyTensor<B, T> y(context, parameter->shape.with(no_roles), stored, parameter->trainable);
  const Index size = y.size();
  const Buffer value = context.template value<T>(parameter);
  context.run(kernels::Copy{y.data(), value.data(), size * bytes_of<T>});
  context.on_weight_backward(y.node(), parameter, [=, &context](const Buffer& dy) {
    context.add_gradient(parameter, context.converted(dy, dtype_of<T>, DType::fp32, size));
  });
  return stored == data ? y : moved(y, whole);
}

template <Backend B, Real T>
struct Operand {
  std::optional<AnyTensor<B, T>> tensor{};
  float number = 0.0F;
};

/// `data` is the placement of the operation's result.
template <Backend B, Real T, class X>
Operand<B, T> operand_of([[maybe_unused]] const AnyTensor<B, T>& leader, const X& x,
                         [[maybe_unused]] Placement data) {
  if constexpr (std::is_arithmetic_v<X>) {
    return {.number = static_cast<float>(x)};
  } else if constexpr (std::is_same_v<X, Parameter>) {
    return {parameter_tensor<T>(leader.context(), x, data)};
  } else if constexpr (std::is_same_v<typename X::Element, T>) {
    return {x};
  } else if constexpr (IsField<X> && std::is_same_v<T, float>) {
    return {x.in_fp32()};
  } else {
    static_assert(sizeof(X) == 0, "zeropar: the operands have different dtypes; cast one of them");
    return {};
  }
}

/// y[outer, inner] from x[outer, extent, inner], by whichever kernel suits the shape.
template <Backend B, Real T>
void reduce_middle(const Context<B>& context, const kernels::ReduceColumns<T>& k) {
  if (k.inner != 1) return context.run(k);
  context.run(kernels::ReduceRows<T>{{}, k.y, k.x, k.outer, k.extent, k.largest, k.scale});
}

/// The gradient of a broadcast: `values` of `from`, summed down to `to`. Both shapes are local.
template <Real T, Backend B>
Buffer summed_to(const Context<B>& context, Buffer values, Shape from, const Shape& to) {
  const auto is_summed = [&](int d) {
    return from[d] != (d < from.dims() - to.dims() ? 1 : to[d - from.dims()]);
  };
  for (int d = 0; d < from.dims(); ++d) {
    if (!is_summed(d)) continue;
    const Index outer = from.before(d);
    Index extent = 1;
    for (; d < from.dims() && (is_summed(d) || from[d] == 1); ++d) {
      extent *= from[d];
      from = from.with(d, 1);
    }
    const Index inner = from.after(d - 1);
    // One tall matrix, as for a bias, needs the kernel that shares out its rows.
    const Buffer sums = outer == 1 ? context.template allocate<float>(inner)
                                   : context.template allocate<T>(outer * inner);
    if (outer == 1) {
      context.run(kernels::ColumnSum<T>{sums.data<float>(), values.data<T>(), nullptr, extent,
                                        inner, false});
    } else {
      reduce_middle<B, T>(context, {sums.data<T>(), values.data<T>(), outer, extent, inner, false});
    }
    values = outer == 1 ? context.converted(sums, DType::fp32, dtype_of<T>, inner) : sums;
  }
  return values;
}

/// This cp rank's positions of a tensor that has them all in `dim`.
template <Backend B, Real T>
AnyTensor<B, T> own_positions(const AnyTensor<B, T>& x, int dim, const char* operation) {
  require(x.split_dim() != dim, operation, ": both tp and cp would split dimension ", dim, " of ",
          x.shape(), "; redistribute it first");
  Context<B>& context = x.context();
  const Roles roles{x.shape().roles().samples, dim};
  const Shape whole = x.local_shape().with(roles);
  const auto copy = [&context, whole](const Buffer& all, const Buffer& part, Towards direction) {
    copy_positions(context.rank().stream(), context.sequence(), whole, bytes_of<T>, all, part,
                   direction);
  };
  const auto forward = [&](const Buffer& all) {
    Buffer part = context.template allocate<T>(context.sequence().local(whole).elements());
    copy(all, part, Towards::part);
    return part;
  };
  return record_unary(x, x.shape().with(roles), x.placed(), forward,
                      [&context, copy, size = x.size()](const Buffer& dy) {
                        Buffer dx = context.template allocate<T>(size);
                        context.run(kernels::Clear{dx.data(), size * bytes_of<T>});
                        copy(dx, dy, Towards::whole);
                        return dx;
                      });
}

/// What this rank needs of x for its part of a result of `shape`. Where x is whole and the result
/// is split, by tp or cp, that is a slice. Nothing is communicated.
template <Backend B, Real T>
AnyTensor<B, T> fitted(AnyTensor<B, T> x, const Shape& shape, Placement placed,
                       const char* operation) {
  const SequenceSplit& split = x.context().sequence();
  const int offset = shape.dims() - x.shape().dims();
  const auto spans = [&](int dim) { return dim >= 0 && x.shape()[dim] != 1; };
  const int position_dim = split.split_dim(shape) - offset;
  if (spans(position_dim) && split.split_dim(x.shape()) != position_dim)
    x = own_positions(x, position_dim, operation);
  if (!placed.sharded()) return x;
  const int dim = shape.resolve(placed.dim) - offset;
  if (!x.placed().sharded()) return spans(dim) ? moved(x, shard_on(dim)) : x;
  require(x.split_dim() == dim && x.shape()[dim] == shape[placed.dim], operation, ": ", x.shape(),
          " is ", x.placed(), ", but the result of ", shape, " is split in dimension ",
          dim + offset, "; count the splits from the end, or redistribute it");
  return x;
}

/// x, repeated to fill `shape`.
template <Backend B, Real T>
AnyTensor<B, T> expanded(const AnyTensor<B, T>& given, const Shape& shape, Placement placed,
                         const char* operation) {
  const AnyTensor<B, T> x = fitted(given, shape, placed, operation);
  Context<B>& context = x.context();
  const Shape from = x.local_shape();
  const Shape to = AnyTensor<B, T>(context, shape, placed, Buffer(), NodeRef()).local_shape();
  if (x.shape().elements() == shape.elements() && from.elements() == to.elements())
    return reshaped(x, shape, placed);
  const auto forward = [&](const Buffer& values) {
    Buffer y = context.template allocate<T>(to.elements());
    const std::array arrays{kernels::strides_of(to, to.dims()),
                            kernels::strides_of(from, to.dims())};
    context.run(
        kernels::map_multiple(kernels::MapLayout::of(to, arrays), y.data<T>(), values.data<T>()));
    return y;
  };
  return record_unary(x, shape, placed, forward, [&context, from, to](const Buffer& dy) {
    return summed_to<T>(context, dy, to, from);
  });
}

}  // namespace detail

/// Returns a parameter as a replicated tensor, for a function that depends only on parameters. A
/// parameter that tp splits is gathered. `like` is any tensor of the micro-batch, and supplies the
/// dtype.
template <Backend B, Real T, class P>
Tensor<B, T, Replicate> as_tensor(Parameter parameter, const Tensor<B, T, P>& like) {
  return {detail::parameter_tensor<T>(like.context(), parameter, Replicate::placement),
          "as_tensor"};
}

/// Broadcasts x to `shape`, as NumPy does. Derive the shape from a tensor's, as in
/// `other.shape().with(seq, 1)`, so that it records which dimension holds the samples. Throws if x
/// cannot be broadcast to it.
template <Backend B, Real T, class P>
Tensor<B, T, P> broadcast(const Tensor<B, T, P>& x, const Shape& shape) {
  detail::require_no_scalar(x.shape(), "broadcast");
  const Shape joined =
      detail::broadcast_shapes(x.shape(), shape, x.context().sequence(), "broadcast");
  detail::require(joined == shape, "broadcast: ", x.shape(), " does not fit into ", shape);
  detail::require_cuttable(x.context(), joined, "broadcast");
  return {detail::expanded(x, joined, P::placement, "broadcast"), "broadcast"};
}

}  // namespace zeropar
