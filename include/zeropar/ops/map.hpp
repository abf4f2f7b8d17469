#pragma once

// `map` turns any element-wise function into a differentiable operation, with broadcasting.

#include <array>
#include <type_traits>

#include "zeropar/ops/broadcast.hpp"

namespace zeropar {
namespace detail {

template <class Function>
concept HasConstantSlopes = requires(const Function& f) { f.constant_slope(0); };
/// Such a function is a step, so its result needs no gradient.
template <class Function>
concept IsFlat = Function::is_flat;

/// One call of a function on operands that have been fitted to its result. Unless it `Broadcasts`,
/// they all have the result's shape, and far less is compiled.
template <Backend B, Real T, class Function, int Arity, bool Broadcasts>
class MappedCall {
 public:
  using Operands = std::array<Operand<B, T>, Arity>;

  MappedCall(const Function& function, const Operands& operands, const AnyTensor<B, T>& y)
      : context_(&y.context()), function_(function), shape_(y.local_shape()) {
    for (std::size_t i = 0; i < Arity; ++i) {
      const std::optional<AnyTensor<B, T>>& x = operands[i].tensor;
      inputs_[i] = x ? Input{x->buffer(), x->node(), x->local_shape()} : Input{};
      inputs_[i].number = operands[i].number;
    }
  }

  void forward(T* y) const {
    kernels::MapValues<T, Function, Arity> kernel{{{y}, {}, {}, layout(1)}, function_};
    bind(kernel, 0);
    context_->run(kernel);
  }

  void drop_values() {
    for (Input& input : inputs_) input.value = {};
  }

  void backward(const Buffer& dy) const {
    std::array<Buffer, Arity> gradients;
    if constexpr (HasConstantSlopes<Function>) {
      gradients.fill(dy);
    } else {
      gradients = differentiate(dy);
    }
    for (std::size_t i = 0; i < Arity; ++i) {
      const Input& x = inputs_[i];
      if (!x.needs_gradient()) continue;
      Buffer dx = std::move(gradients[i]);
      if constexpr (Broadcasts) dx = summed_to<T>(*context_, std::move(dx), shape_, x.shape);
      if constexpr (HasConstantSlopes<Function>)
        dx = scaled(dx, x.shape.elements(), function_.constant_slope(static_cast<int>(i)));
      context_->template add_gradient<T>(*x.node, dx, x.shape.elements());
    }
  }

 private:
  struct Input {
    Buffer value{};
    NodeRef node{};  // null for a number
    Shape shape{};
    float number = 0.0F;

    bool needs_gradient() const { return node && node->needs_gradient; }
  };

  /// The first `dense` slots have the shape of the result.
  kernels::MapLayout layout(std::size_t dense) const {
    if constexpr (!Broadcasts) return kernels::MapLayout::dense(shape_.elements());
    std::array<kernels::Strides, Arity + 2> strides{};
    for (std::size_t slot = 0; slot < dense + Arity; ++slot)
      strides[slot] =
          kernels::strides_of(slot < dense ? shape_ : inputs_[slot - dense].shape, shape_.dims());
    return kernels::MapLayout::of(shape_, std::span(strides).first(dense + Arity));
  }

  void bind(auto& kernel, std::size_t first) const {
    for (std::size_t i = 0; i < Arity; ++i) {
      kernel.in[first + i] = inputs_[i].value.template data<T>();
      kernel.constants[first + i] = inputs_[i].number;
    }
  }

  /// A gradient takes the memory of its input, if nothing else holds that.
  std::array<Buffer, Arity> differentiate(const Buffer& dy) const {
    kernels::MapGradients<T, Function, Arity> kernel{{{}, {dy.data<T>()}, {}, layout(2)},
                                                     function_};
    bind(kernel, 1);
    std::array<Buffer, Arity> gradients;
    for (std::size_t i = 0; i < Arity; ++i) {
      const Input& x = inputs_[i];
      if (!x.needs_gradient()) continue;
      const Index count = shape_.elements();
      gradients[i] = x.shape.elements() == count ? context_->reuse(x.value, count * bytes_of<T>)
                                                 : context_->template allocate<T>(count);
      kernel.out[i] = gradients[i].template data<T>();
    }
    context_->run(kernel);
    return gradients;
  }

  Buffer scaled(const Buffer& values, Index count, float factor) const {
    if (factor == 1.0F) return values;
    Buffer result = context_->reuse(values, count * bytes_of<T>);
    context_->run(kernels::Scale<T>{result.data<T>(), values.data<T>(), count, factor});
    return result;
  }

  Context<B>* context_;
  Function function_;
  Shape shape_;
  std::array<Input, Arity> inputs_;
};

/// The shape of the result. `Scalar`s may only be added to each other, or scaled by one value.
template <Backend B, Real T>
Shape broadcast_operands(std::span<const Operand<B, T>> operands, placing::Combination kind,
                         const char* operation) {
  std::optional<Shape> shape;
  std::size_t shares = 0;
  for (const Operand<B, T>& x : operands) {
    if (!x.tensor) continue;
    const Shape& own = x.tensor->shape();
    shares += own.is_share() ? 1U : 0U;
    shape = shape ? broadcast_shapes(*shape, own, x.tensor->context().sequence(), operation) : own;
  }
  const auto& first = operands.front().tensor;
  const bool is_linear = kind == placing::Combination::sum ? shares == operands.size()
                         : kind == placing::Combination::product
                             ? shares == 1
                             : kind == placing::Combination::quotient && shares == 1 && first &&
                                   first->shape().is_share();
  if (shares > 0 && (!is_linear || shape->dims() > 0)) require_no_scalar({}, operation);
  return *shape;
}

template <Backend B, Real T, class Function, std::size_t Arity>
AnyTensor<B, T> mapped(Context<B>& context, const Function& function,
                       std::array<Operand<B, T>, Arity> operands, placing::Combination kind,
                       Placement placed, const char* operation) {
  const Shape shape = broadcast_operands<B, T>(operands, kind, operation);
  bool needs_gradient = false;
  for (Operand<B, T>& x : operands) {
    if (!x.tensor) continue;
    x.tensor = fitted(*x.tensor, shape, placed, operation);
    needs_gradient = needs_gradient || (!IsFlat<Function> && x.tensor->needs_gradient());
  }
  AnyTensor<B, T> y(context, shape, placed, needs_gradient);
  MappedCall<B, T, Function, static_cast<int>(Arity), true> call(function, operands, y);
  call.forward(y.data());
  if constexpr (HasConstantSlopes<Function>) call.drop_values();
  if constexpr (!IsFlat<Function>)
    context.on_backward(y.node(), [call](const Buffer& dy) { call.backward(dy); });
  return y;
}

/// `map` for tensors of one shape and placement, which is not `Partial`.
template <class Function, Backend B, Real T, class P, class... Others>
Tensor<B, T, P> map_alike(const char* operation, const Function& function, const Tensor<B, T, P>& x,
                          const Others&... others) {
  Context<B>& context = x.context();
  require_no_scalar(x.shape(), operation);
  (require_paired(context, x.shape(), others.shape(), operation), ...);
  Tensor<B, T, P> y(context, x.shape(), (x.needs_gradient() || ... || others.needs_gradient()));
  const MappedCall<B, T, Function, 1 + sizeof...(Others), false> call(
      function, {Operand<B, T>{x}, Operand<B, T>{others}...}, y);
  call.forward(y.data());
  context.on_backward(y.node(), [call](const Buffer& dy) { call.backward(dy); });
  return y;
}

/// `map`, for any kind of combination and with the name that errors give.
template <placing::Combination Kind, class Function, class... X>
auto combine(const char* operation, const Function& function, const X&... x) {
  constexpr placing::Ruling ruling = placing::elementwise(Kind, {operand_kind<X>()...});
  const auto& leader = leading_tensor(x...);
  const std::array operands{operand_of(leader, x, ruling.gives)...};
  return typed<ruling>(mapped(leader.context(), function, operands, Kind, ruling.gives, operation),
                       operation);
}

template <class Function, class... X>
auto map_named(const char* operation, const Function& function, const X&... x) {
  return combine<placing::Combination::function>(operation, function, x...);
}

}  // namespace detail

/// Applies `function.value(x...)` to each element of one to three operands. They are tensors,
/// parameters or numbers, are broadcast as in NumPy, and cannot be `Partial`.
///
/// `function.derivative(x...)` returns the derivative, or `Slopes` with one for each operand. Write
/// both members as `ZEROPAR_MATH` templates, since they are called on the back end's vector type.
template <class Function, class... X>
  requires detail::AreOperands<X...>
auto map(const Function& function, const X&... x) {
  return detail::map_named("map", function, x...);
}

}  // namespace zeropar
