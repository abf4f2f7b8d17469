#pragma once

#include "zeropar/ops/shapes.hpp"

namespace zeropar {
namespace detail {

/// Whether the kernel can tell each element's sample and position as the tensor lies.
inline bool has_roles_first(const Shape& shape) {
  const Roles roles = shape.roles();
  return roles.samples == 0 && (roles.positions == Roles::none || roles.positions == seq);
}

/// The kernel's view of a tensor [batch, seq, ...] or [batch, features], without its pointers.
template <Backend B, Real T>
kernels::Dropout<T> dropout_view(Context<B>& context, const Shape& whole, Placement placement,
                                 kernels::Noise noise) {
  require(has_roles_first(whole), "dropout needs the samples and then the positions first in ",
          whole, "; transpose or broadcast it");
  require_features_apart(context, whole, "dropout");
  const bool has_sequence = whole.dims() >= 3;
  const Shape shape = context.sequence().local(whole);
  kernels::Dropout<T> view{nullptr, nullptr, shape[0], 1, shape.after(0), {}, {}, noise};
  if (has_sequence) {
    view.sequence = shape[seq];
    view.inner = shape.after(seq);
    if (shape[seq] != whole[seq]) view.positions = context.sequence().positions(whole[seq]);
  }
  if (!placement.sharded()) return view;
  const int dim = shape.resolve(placement.dim);
  const Range mine = context.rank().share(Axis::tp, shape[dim]);
  if (dim == 0) {
    view.samples = mine.size();
    view.noise.first_row += mine.begin;
  } else if (dim == seq && has_sequence) {
    view.sequence = mine.size();
    view.positions.first += mine.begin;
    view.positions.split -= mine.begin;
  } else if (view.inner > 0) {
    const Index after = shape.after(dim);
    view.inner = view.inner / shape[dim] * mine.size();
    view.map = {mine.size() * after, shape[dim] * after, mine.begin * after};
  }
  return view;
}

/// One call's mask, for forward and backward alike.
template <Backend B, Real T>
class DropoutMask {
 public:
  DropoutMask(Context<B>& context, const Shape& whole, Placement placement, kernels::Noise noise)
      : context_(&context), view_(dropout_view<B, T>(context, whole, placement, noise)) {}

  void operator()(T* to, const T* from) const {
    kernels::Dropout<T> kernel = view_;
    kernel.y = to;
    kernel.x = from;
    context_->run(kernel);
  }

 private:
  Context<B>* context_;
  kernels::Dropout<T> view_;
};

template <Backend B, Real T>
AnyTensor<B, T> dropped(const AnyTensor<B, T>& x, const kernels::Noise& noise) {
  const Roles roles = x.shape().roles();
  if (roles.samples > 0)
    return transposed(dropped(transposed(x, 0, roles.samples), noise), 0, roles.samples);
  if (roles.samples == 0 && roles.positions > seq)
    return transposed(dropped(transposed(x, seq, roles.positions), noise), seq, roles.positions);
  Context<B>& context = x.context();
  const DropoutMask<B, T> mask(context, x.shape(), x.placed(), noise);
  const auto forward = [&](const Buffer& values) {
    Buffer y = context.template allocate<T>(x.size());
    mask(y.data<T>(), values.data<T>());
    return y;
  };
  return record_unary(x, x.shape(), x.placed(), forward,
                      [&context, mask, size = x.size()](const Buffer& dy) {
                        Buffer dx = context.reuse(dy, size * bytes_of<T>);
                        mask(dx.data<T>(), dy.data<T>());
                        return dx;
                      });
}

}  // namespace detail

/// During training, zeroes each element of x with probability `rate`, and scales the others to
/// preserve the mean. The rate is rounded to a multiple of 2^-16. The mask is the same in every
/// layout, and is never stored. The result has the placement of x. Throws on a rate outside [0, 1),
/// and on a `Scalar`.
template <Backend B, Real T, class P>
Tensor<B, T, P> dropout(const Tensor<B, T, P>& x, float rate) {
  detail::require_dropout_rate(rate, "dropout");
  detail::require_no_scalar(x.shape(), "dropout");
  const detail::kernels::Noise noise = x.context().draw(rate);
  if (noise.threshold == 0) return x;
  return {detail::dropped(x, noise), "dropout"};
}

}  // namespace zeropar
