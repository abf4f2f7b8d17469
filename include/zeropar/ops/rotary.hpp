#pragma once

#include <bit>

#include "zeropar/ops/attention.hpp"
#include "zeropar/ops/rotary_table.hpp"

namespace zeropar {

/// Rotary positions 0, 1, ... on x[batch, seq, heads * head_size]. Element j of a head pairs with
/// element j + head_size / 2, as in Hugging Face's Llama. They restart in each of `documents`. x is
/// whole or `Shard<feature>`. Throws on an odd head size.
template <Backend B, Real T, class P>
Tensor<B, T, P> rotary(const Tensor<B, T, P>& x, const RotaryOptions& options,
                       const Documents& documents = {}) {
  static_assert(detail::holds_whole_heads<P>,
                "zeropar: rotary needs whole sequences, but its input is Partial or split on the "
                "sequence; redistribute it to Replicate or Shard<feature> first");
  const Index heads = detail::local_heads(x, options.head_size, "rotary");
  detail::require(options.head_size % 2 == 0 && options.theta > 0.0,
                  "rotary: needs an even head size and a positive theta, but got ",
                  options.head_size, " and ", options.theta);
  Context<B>& context = x.context();
  // A power of two, so that batches of varying length share a few tables.
  const detail::RotaryTable wanted{
      options,
      static_cast<Index>(std::bit_ceil(detail::to_size(context.full_length(x.shape()[seq]))))};
  const auto turn = [&context, table = context.constant(wanted, wanted), rows = x.rows(),
                     length = x.local_shape()[seq],
                     positions = context.sequence().positions(x.shape()[seq]), heads,
                     held = documents.held_of(x, "rotary"),
                     head_size = options.head_size](T* to, const T* from, bool inverse) {
    context.run(detail::kernels::Rotary<T>{to, from, table.template data<float>(), rows, length,
                                           heads, head_size, inverse, positions, held.table()});
  };
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  turn(y.data(), x.data(), false);

  context.on_backward(y.node(),
                      [&context, turn, input = x.node(), size = x.size()](const Buffer& dy) {
                        const Buffer dx = context.reuse(dy, size * bytes_of<T>);
                        turn(dx.data<T>(), dy.data<T>(), true);
                        context.template add_gradient<T>(*input, dx, size);
                      });
  return y;
}

}  // namespace zeropar
