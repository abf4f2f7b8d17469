#pragma once

#include <bit>

#include "zeropar/ops/attention.hpp"
#include "zeropar/ops/rotary_table.hpp"

namespace zeropar {
namespace detail {

/// The rotary positions of one tensor's rows, for forward and backward alike.
template <Backend B, Real T>
class Rotation {
 public:
  /// `x` gives the shape and the placement. Its values are not read.
  template <class P>
  Rotation(const Tensor<B, T, P>& x, const RotaryOptions& options, const Documents& documents)
      : context_(&x.context()) {
    static_assert(holds_whole_heads<P>,
                  "zeropar: rotary needs whole sequences, but its input is Partial or split on the "
                  "sequence; redistribute it to Replicate or Shard<feature> first");
    const Index heads = local_heads(x, options.head_size, "rotary");
    validate(options);
    const Index length = context_->full_length(x.shape()[seq]);
    // A power of two, so that batches of varying length share a few tables.
    const RotaryTable wanted{options, static_cast<Index>(std::bit_ceil(to_size(length))),
                             options.scaling.kind == RotaryScaling::Kind::longrope &&
                                 static_cast<double>(length) > options.scaling.original_context};
    table_ = context_->constant(wanted, wanted);
    documents_ = documents.held_of(x, "rotary");
    kernel_ = kernels::Rotary<T>{nullptr,
                                 nullptr,
                                 table_.data<float>(),
                                 x.rows(),
                                 x.local_shape()[seq],
                                 heads,
                                 options.head_size,
                                 false,
                                 context_->sequence().positions(x.shape()[seq]),
                                 documents_.table()};
    kernel_.turning = options.turning();
  }

  /// The rows of `x` lie `pitch` elements apart.
  void forward(T* y, const T* x, Index pitch) const {
    kernels::Rotary<T> turn = kernel_;
    turn.y = y;
    turn.x = x;
    turn.x_pitch = pitch;
    context_->run(turn);
  }

  /// The rows of `dx` lie `pitch` elements apart.
  void backward(T* dx, Index pitch, const T* dy) const {
    kernels::Rotary<T> turn = kernel_;
    turn.y = dx;
    turn.y_pitch = pitch;
    turn.x = dy;
    turn.inverse = true;
    context_->run(turn);
  }

 private:
  Context<B>* context_;
  Buffer table_;
  Documents documents_;
  kernels::Rotary<T> kernel_{};  // points into those two
};

}  // namespace detail

/// Applies rotary position embeddings to x[batch, seq, heads * head_size]. Positions count from 0,
/// and restart in each of `documents`. Element j of a head is paired with element
/// `j + options.turning() / 2`, as in Hugging Face's Llama. x is unsplit, `Shard<feature>` or
/// `Shard<0>`. Throws on an odd head size.
template <Backend B, Real T, class P>
Tensor<B, T, P> rotary(const Tensor<B, T, P>& x, const RotaryOptions& options,
                       const Documents& documents = {}) {
  const detail::Rotation<B, T> rotation(x, options, documents);
  Context<B>& context = x.context();
  const Index size = x.size();
  const Index columns = x.columns();
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  rotation.forward(y.data(), x.data(), columns);

  context.on_backward(y.node(), [=, &context, input = x.node()](const Buffer& dy) {
    const Buffer dx = context.reuse(dy, size * bytes_of<T>);
    rotation.backward(dx.data<T>(), columns, dy.data<T>());
    context.template add_gradient<T>(*input, dx, size);
  });
  return y;
}

}  // namespace zeropar
