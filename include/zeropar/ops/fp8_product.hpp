#pragma once

// A linear layer's three products with 8-bit operands. Each matrix has one scale, from its values.

#include "zeropar/ops/fp8_operand.hpp"
#include "zeropar/ops/local_matrix.hpp"
#include "zeropar/ops/parameter_stack.hpp"

namespace zeropar::detail {

/// As `record_product`. Backward keeps one byte for each element of x.
template <Backend B, class Weight, class Weights>
void record_fp8_product(Context<B>& context, const LocalMatrix& x, const Weight& weight,
                        const LocalMatrix& y, bool accumulate, const Weights& weights) {
  const Parameter first = first_of(weight);
  context.require_here(first);
  if (!context.computes()) return;
  const Index rows = x.rows, in = x.columns, out = y.columns;
  const auto rounded_weight = [=, &context](Fp8Forms forms) {
    return quantized_weight(context, first, out, in, forms, weights);
  };
  const bool trains = first->trainable && y.node->needs_gradient && !context.discarding();
  const Fp8Matrix w = rounded_weight({true, false});
  Fp8Matrix input = quantized(context, x.value, rows, in, e4m3, {true, trains});
  context.run(kernels::Fp8Gemm<BFloat16>{y.value.data<BFloat16>(), input.operand(input.straight),
                                         w.operand(w.straight), rows, out, in, accumulate});
  input.straight = {};

  // The input's gradient comes first, and leaves its rounding of dy here.
  const auto rounded_dy = pooled_list<Fp8Matrix>(context.rank().memory());
  context.on_weight_backward(y.node, first, [=, &context](const Buffer& gradient) {
    const Fp8Matrix dy = rounded_dy->empty()
                             ? quantized(context, gradient, rows, out, e5m2, {false, true})
                             : rounded_dy->front();
    const GradientTarget<float> dw = gradient_of(context, weight);
    context.run(kernels::Fp8Gemm<float>{dw.data, dy.operand(dy.transposed),
                                        input.operand(input.transposed), out, in,
                                        round_up(rows, kernels::fp8_multiple), dw.accumulate});
  });
  if (!x.node->needs_gradient) return;
  context.on_backward(y.node, [=, &context, node = x.node](const Buffer& gradient) {
    Fp8Matrix& dy =
        rounded_dy->emplace_back(quantized(context, gradient, rows, out, e5m2, {true, trains}));
    const Fp8Matrix current = rounded_weight({false, true});
    const GradientTarget<BFloat16> dx = context.template gradient<BFloat16>(*node, rows * in);
    context.run(kernels::Fp8Gemm<BFloat16>{dx.data, dy.operand(dy.straight),
                                           current.operand(current.transposed), rows, in, out,
                                           dx.accumulate});
    dy.straight = {};
  });
}

}  // namespace zeropar::detail
