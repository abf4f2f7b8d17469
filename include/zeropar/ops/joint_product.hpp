#pragma once

// One product for several linear layers of the same input, and the operations that read its
// columns in place. A GPU takes one large product faster than several small ones.

#include <array>
#include <cstddef>

#include "zeropar/ops/affine.hpp"
#include "zeropar/ops/product.hpp"
#include "zeropar/ops/rotary.hpp"

namespace zeropar::detail {

/// The outputs of `Count` linear layers, side by side in the rows of one matrix. Each is placed
/// `P`.
template <Backend B, Real T, class P, std::size_t Count>
class JointProduct {
 public:
  /// The biases are all empty, or a stack too.
  template <class Input>
  JointProduct(const Tensor<B, T, Input>& x, const ParameterStack<Count>& weights,
               const ParameterStack<Count>& biases)
      : context_(x.context()) {
    require_features_apart(context_, x.shape(), weights.front()->name);
    for (std::size_t i = 0; i < Count; ++i) {
      require_input_of(weights[i], x.shape());
      context_.require_here(weights[i]);
      context_.apply(weights[i], Input::placement);
      if (biases[i]) context_.apply(biases[i], P::placement);
      shapes_[i] = x.shape().with(feature, weights[i]->shape[0]);
      starts_[i + 1] = starts_[i] + weights[i]->local_shape()[0];
    }
    const Products<B, T> products(context_);
    all_ = new_matrix(x.rows(), x.needs_gradient() || weights.front()->trainable);
    record_product(context_, products, local_matrix(x), weights, all_, false,
                   [&context = context_, products, first = weights.front(),
                    count = all_.columns * x.columns()] {
                     return products.operand(context.template value<T>(first), count);
                   });
    if (biases.front()) add(biases);
  }

  /// function(first, second)
  template <class Function>
  Tensor<B, T, P> gated(Function /*function*/) const
    requires(Count == 2)
  {
    require(shapes_[0] == shapes_[1], "swiglu: the shapes ", shapes_[0], " and ", shapes_[1],
            " differ");
    const Index half = starts_[1];
    Tensor<B, T, P> y = new_output(0);
    if (!context_.computes()) return y;
    const T* gate = all_.value.data<T>();
    const auto halves = kernels::MapLayout::matrix(all_.rows, half, {half, 2 * half, 2 * half});
    run_before_product<T>(context_,
                          kernels::map_values(Function{}, halves, y.data(), gate, gate + half),
                          y.buffer(), y.size());

    context_.on_backward(y.node(), [&context = context_, all = all_, gate, half](const Buffer& dy) {
      const Buffer dall = context.reuse(all.value, all.size() * bytes_of<T>);
      const auto layout =
          kernels::MapLayout::matrix(all.rows, half, {2 * half, half, 2 * half, 2 * half});
      run_before_product<T>(
          context,
          kernels::map_gradients(Function{}, layout, {dall.data<T>(), dall.data<T>() + half},
                                 dy.data<T>(), gate, gate + half),
          dall, all.size());
      context.template add_gradient<T>(*all.node, dall, all.size());
    });
    return y;
  }

  /// The first two with rotary positions, and the third as it is.
  std::array<Tensor<B, T, P>, 3> rotated(const RotaryOptions& options,
                                         const Documents& documents) const
    requires(Count == 3)
  {
    const std::array<Tensor<B, T, P>, 3> y{new_output(0), new_output(1), new_output(2)};
    const std::array rotations{Rotation<B, T>(y[0], options, documents),
                               Rotation<B, T>(y[1], options, documents)};
    if (!context_.computes()) return y;
    const Index rows = all_.rows;
    const Index pitch = all_.columns;
    const Index value_bytes = y[2].columns() * bytes_of<T>;
    const T* all = all_.value.data<T>();
    for (std::size_t i = 0; i < 2; ++i) rotations[i].forward(y[i].data(), all + starts_[i], pitch);
    context_.run(kernels::Copy{y[2].data(), all + starts_[2], value_bytes, rows, value_bytes,
                               pitch * bytes_of<T>});

    const auto join_gradients =
        [=, &context = context_, input = all_.node, starts = starts_,
         outputs = std::array{y[0].node(), y[1].node(), y[2].node()}](const Buffer&) {
          const auto given = std::ranges::count_if(
              outputs, [](const NodeRef& node) { return static_cast<bool>(node->gradient); });
          if (given == 0) return;
          T* dall = context.template gradient<T>(*input, rows * pitch).data;
          if (given < 3) context.run(kernels::Clear{dall, rows * pitch * bytes_of<T>});
          for (std::size_t i = 0; i < 2; ++i) {
            if (const Buffer& dy = outputs[i]->gradient)
              rotations[i].backward(dall + starts[i], pitch, dy.data<T>());
          }
          if (const Buffer& dy = outputs[2]->gradient) {
            context.run(kernels::Copy{dall + starts[2], dy.data(), value_bytes, rows,
                                      pitch * bytes_of<T>, value_bytes});
          }
        };
    context_.on_backward(context_.make_trigger(all_.node->needs_gradient), join_gradients);
    return y;
  }

 private:
  LocalMatrix new_matrix(Index rows, bool needs_gradient) const {
    return {context_.template allocate<T>(rows * starts_.back()),
            context_.make_node(needs_gradient), rows, starts_.back()};
  }

  Tensor<B, T, P> new_output(std::size_t i) const {
    return {context_, shapes_[i], all_.node->needs_gradient};
  }

  /// In place, since no closure reads the product itself.
  void add(const ParameterStack<Count>& biases) {
    const Buffer bias = context_.template value<T>(biases.front());
    T* y = all_.value.data<T>();
    context_.run(kernels::map_values(functions::Sum{}, Matrix{all_.rows, all_.columns}.layout(), y,
                                     y, bias.data<T>()));
    if (!biases.front()->trainable) return;
    if (!all_.node->needs_gradient) all_.node = context_.make_node(true);
    context_.on_weight_backward(
        all_.node, biases.front(),
        [&context = context_, biases, rows = all_.rows, columns = all_.columns](const Buffer& dy) {
          const GradientTarget<float> db = gradient_of(context, biases);
          context.run(
              kernels::ColumnSum<T>{db.data, dy.data<T>(), nullptr, rows, columns, db.accumulate});
        });
  }

  Context<B>& context_;
  std::array<Shape, Count> shapes_;        // of the whole outputs
  std::array<Index, Count + 1> starts_{};  // of this rank's columns of each
  LocalMatrix all_{};
};

}  // namespace zeropar::detail
