#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "zeropar/tensor/context.hpp"

namespace zeropar::detail {

/// Parameters that ZeRO stores one after another, so that a kernel can take them as one array. They
/// share a unit, so a closure that writes all their gradients is recorded for the first alone.
template <std::size_t Count>
using ParameterStack = std::array<Parameter, Count>;

template <Backend B, std::size_t Count>
bool is_stacked(const Context<B>& context, const ParameterStack<Count>& parameters) {
  for (std::size_t i = 1; i < Count; ++i) {
    if (!context.adjoins(parameters[i - 1], parameters[i])) return false;
  }
  return true;
}

inline Parameter first_of(Parameter parameter) { return parameter; }

template <std::size_t Count>
Parameter first_of(const ParameterStack<Count>& stack) {
  return stack.front();
}

template <Backend B>
GradientTarget<float> gradient_of(Context<B>& context, Parameter parameter) {
  return context.gradient(parameter);
}

/// Only for a closure of `on_weight_backward`, whose gradients are never set aside.
template <Backend B, std::size_t Count>
GradientTarget<float> gradient_of(Context<B>& context, const ParameterStack<Count>& stack) {
  std::array<GradientTarget<float>, Count> parts;
  for (std::size_t i = 0; i < Count; ++i) parts[i] = context.gradient(stack[i]);
  const bool accumulate = std::ranges::any_of(parts, &GradientTarget<float>::accumulate);
  // Another use of one parameter may have written its gradient before the others'.
  for (std::size_t i = 0; i < Count; ++i) {
    if (!accumulate || parts[i].accumulate) continue;
    context.run(
        kernels::Clear{parts[i].data, stack[i]->local_shape().elements() * bytes_of<float>});
  }
  return {parts.front().data, accumulate};
}

}  // namespace zeropar::detail
