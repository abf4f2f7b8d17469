#pragma once

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// The kernel's view of a tensor [batch, seq, ...] or [batch, features], without its pointers.
template <Backend B, Real T>
kernels::Dropout<T> dropout_view(Context<B>& context, const Shape& whole, Placement placement,
                                 kernels::Noise noise) {
  const bool has_sequence = whole.dims() >= 3;
  const Shape shape = context.sequence().local(whole);
  kernels::Dropout<T> view{nullptr, nullptr, shape[0], 1, shape.after(0), {}, {}, noise};
  if (has_sequence) {
    view.sequence = shape[seq];
    view.inner = shape.after(seq);
    view.positions = context.sequence().positions(whole[seq]);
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

}  // namespace detail

/// In training, zeroes each element of x[batch, ...] with probability `rate` (in steps of 2^-16)
/// and scales the rest to keep the mean. The mask is the same in every layout, and is never stored.
/// It keeps any placement. Throws on a rate outside [0, 1), and on a `Scalar`.
template <Backend B, Real T, class P>
Tensor<B, T, P> dropout(const Tensor<B, T, P>& x, float rate) {
  detail::require_dropout_rate(rate, "dropout");
  detail::require_no_scalar(x.shape(), "dropout");
  Context<B>& context = x.context();
  const detail::kernels::Noise noise = context.noise().draw(rate, context.computes());
  if (noise.threshold == 0) return x;
  if (x.shape().dims() < 3) context.require_whole_sequences("dropout", x.shape());
  const detail::DropoutMask<B, T> mask(context, x.shape(), P::placement, noise);
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  mask(y.data(), x.data());

  context.on_backward(y.node(),
                      [&context, mask, input = x.node(), size = x.size()](const Buffer& dy) {
                        const Buffer dx = context.reuse(dy, size * bytes_of<T>);
                        mask(dx.data<T>(), dy.data<T>());
                        context.template add_gradient<T>(*input, dx, size);
                      });
  return y;
}

}  // namespace zeropar
