#pragma once

// The product with a weight on one rank's shards, whatever their placements.

#include "zeropar/ops/autocast.hpp"
#include "zeropar/ops/fp8_product.hpp"

namespace zeropar::detail {

inline void require_input_of(Parameter weight, const Shape& x) {
  require(weight->shape.dims() == 2 && x.dims() > 0 && x[feature] == weight->shape[1],
          "linear: ", weight->name, " is ", weight->shape, " ([out, in]), but its input is ", x);
}

/// y = x w^T, or += with `accumulate`, and both gradients. `weights()` gives w as an operand of
/// `products`: the shard of `weight`, or something in its place. `weight` is a `Parameter` or a
/// `ParameterStack`.
template <Backend B, Real T, class Weight, class Weights>
void record_product(Context<B>& context, const Products<B, T>& products, const LocalMatrix& x,
                    const Weight& weight, const LocalMatrix& y, bool accumulate,
                    const Weights& weights) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (first_of(weight)->in_fp8)
      return record_fp8_product(context, x, weight, y, accumulate, weights);
  }
  const Index rows = x.rows;
  const Index in = x.columns;
  const Index out = y.columns;
  const Buffer w = weights();
  const Buffer saved = products.operand(x.value, rows * in);
  products.multiply(kernels::Gemm<T, T>{y.value.data<T>(), saved.data<T>(), w.data<T>(), rows, out,
                                        in, false, true, accumulate});

  // Recorded first, so it runs last: the input's gradient is what the rest of backward waits for.
  context.on_weight_backward(y.node, first_of(weight), [=, &context](const Buffer& gradient) {
    const Buffer dy = products.operand(gradient, rows * out);
    const GradientTarget<float> dw = gradient_of(context, weight);
    products.multiply(kernels::Gemm<T, float>{dw.data, dy.data<T>(), saved.data<T>(), out, in, rows,
                                              true, false, dw.accumulate});
  });
  if (!x.node->needs_gradient) return;
  context.on_backward(y.node, [=, &context, input = x.node](const Buffer& gradient) {
    const Buffer dy = products.operand(gradient, rows * out);
    const Buffer current = weights();
    const GradientTarget<T> dx = context.template gradient<T>(*input, rows * in);
    products.multiply(kernels::Gemm<T, T>{dx.data, dy.data<T>(), current.data<T>(), rows, in, out,
                                          false, false, dx.accumulate});
  });
}

/// The same with `values()` of `T`.
template <Real T, Backend B, class Values>
void record_product(Context<B>& context, const LocalMatrix& x, Parameter weight,
                    const LocalMatrix& y, bool accumulate, const Values& values) {
  const Products<B, T> products(context);
  record_product(context, products, x, weight, y, accumulate,
                 [=, count = y.columns * x.columns] { return products.operand(values(), count); });
}

template <Real T, Backend B>
void record_product(Context<B>& context, const LocalMatrix& x, Parameter weight,
                    const LocalMatrix& y, bool accumulate = false) {
  record_product<T>(context, x, weight, y, accumulate,
                    [&context, weight] { return context.template value<T>(weight); });
}

}  // namespace zeropar::detail
