#pragma once

#include <algorithm>

#include "zeropar/ops/ids.hpp"
#include "zeropar/tensor/redistribute.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar {
namespace detail {

template <Backend B, Real T>
void require_enough_frames(const Ids<B, T>& tokens, Index frames) {
  const Index length = tokens.shape()[seq];
  for (Index row = 0; row < tokens.shape()[0]; ++row) {
    const Token* own = tokens.host() + (row * length);
    const Index wanted = std::count_if(own, own + length, [](Token id) { return id < 0; });
    require(wanted <= frames, "splice: row ", row, " of a micro-batch has ", wanted,
            " placeholders, but there are ", frames, " frames");
  }
}

template <Backend B, Real T>
Tensor<B, T, Replicate> splice_whole(const Tensor<B, T, Replicate>& x,
                                     const Tensor<B, T, Replicate>& frames,
                                     const Ids<B, T>& tokens) {
  const Shape& shape = x.shape();
  require_field(tokens, "splice");
  require(shape.dims() == 3 && frames.shape().dims() == 3 &&
              frames.shape().with(seq, shape[seq]) == shape &&
              tokens.shape() == Shape{shape[0], shape[seq]},
          "splice: expected embeddings [batch, seq, hidden], frames [batch, count, hidden] and "
          "tokens [batch, seq], but got ",
          shape, ", ", frames.shape(), " and ", tokens.shape());
  for (const Shape* each : {&shape, &frames.shape()})
    require_batch_and_sequence(x.context(), *each, "splice");
  require_enough_frames(tokens, frames.shape()[seq]);
  Context<B>& context = x.context();
  Tensor<B, T, Replicate> y(context, shape, x.needs_gradient() || frames.needs_gradient());
  const WholeSequences<B> all(context, frames.shape(), dtype_of<T>, "the frames to splice");
  const Buffer gathered = all.gathered(frames.buffer());
  const T* embedded = x.data();
  if (!context.computes()) return y;

  using kernels::RowNumber;
  using Gather = kernels::GatherRows<T>;
  const Index rows = x.rows();
  const Index frame_rows = frames.shape().before(feature);
  const Index width = shape[feature];
  const Buffer tables = context.template allocate<RowNumber>((2 * rows) + frame_rows);
  auto* kept = tables.data<RowNumber>();
  RowNumber* frame_of = kept + rows;
  RowNumber* token_of = frame_of + rows;
  context.run(kernels::Clear{kept, ((2 * rows) + frame_rows) * bytes_of<RowNumber>});
  context.run(kernels::PairPlaceholders{{},
                                        kept,
                                        frame_of,
                                        token_of,
                                        tokens.whole().template data<Token>(),
                                        held_positions(context, shape),
                                        frames.shape()[seq]});
  context.run(Gather{{}, y.data(), embedded, kept, nullptr, rows, width});
  context.run(Gather{{}, y.data(), gathered.data<T>(), frame_of, nullptr, rows, width, 1, true});

  context.on_backward(y.node(), [=, &context, held = tables, text = x.node(), other = frames.node(),
                                 size = frames.size()](const Buffer& dy) {
    if (text->needs_gradient) {
      const GradientTarget<T> dx = context.template gradient<T>(*text, rows * width);
      context.run(Gather{{}, dx.data, dy.data<T>(), kept, nullptr, rows, width, 1, dx.accumulate});
    }
    if (!other->needs_gradient) return;
    const Buffer dframes = context.template allocate<T>(frame_rows * width);
    context.run(Gather{{}, dframes.data<T>(), dy.data<T>(), token_of, nullptr, frame_rows, width});
    context.template add_gradient<T>(*other, all.summed(dframes), size);
  });
  return y;
}

}  // namespace detail

/// Inserts frames[batch, count, hidden], such as audio or image features, into embeddings[batch,
/// seq, hidden]. In each row, the frames replace, in order, the embeddings whose `tokens` are
/// negative. So rows may differ in where they take frames and how many. Leftover frames are
/// ignored. Throws if a row has too few.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> splice(const Tensor<B, T, P>& embeddings, const Tensor<B, T, Q>& frames,
                       const Ids<B, T>& tokens) {
  const auto text = redistribute<Replicate>(embeddings);
  return redistribute<P>(detail::splice_whole(text, redistribute<Replicate>(frames), tokens));
}

}  // namespace zeropar
