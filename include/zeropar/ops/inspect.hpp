#pragma once

#include "zeropar/tensor/redistribute.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar {
namespace detail {

/// Collective over tp and cp.
template <Backend B, Real T>
HostTensor<float> whole_on_host(const AnyTensor<B, T>& x) {
  Context<B>& context = x.context();
  const Shape& shape = x.shape();
  if constexpr (requires { context.rank().stream().capturing(); }) {
    require(!context.rank().stream().capturing(),
            "inspect waits for the GPU, which a captured step cannot; use engine.step");
  }
  const Buffer wide = context.converted(x.buffer(), dtype_of<T>, DType::fp32, x.size());
  const Buffer held = Relayout<B>(context, context.sequence().local(shape), DType::fp32, "inspect")
                          .move(wide, x.placed(), Replicate::placement);
  const Buffer whole = WholeSequences<B>(context, shape, DType::fp32, "inspect").gathered(held);
  HostTensor<float> values(shape.with(Roles{}));
  context.rank().stream().download(values.data(), whole.data(), values.size() * bytes_of<float>);
  context.rank().stream().synchronize();
  return values;
}

}  // namespace detail

/// Calls `look(values)` with the full tensor x on the host in fp32, once per micro-batch, for
/// debugging. `look` runs on one rank per data-parallel replica: the first in tp and cp, on the
/// pipeline stage that computes this call. It waits for the device.
template <Backend B, Real T, class P, class Look>
void inspect(const Tensor<B, T, P>& x, const Look& look) {
  Context<B>& context = x.context();
  x.buffer();
  if (!context.computes() || context.state().repeats || detail::DryBackend<B>) return;
  const HostTensor<float> values = detail::whole_on_host(x);
  if (context.rank().index(Axis::tp) == 0 && context.rank().index(Axis::cp) == 0) look(values);
}

}  // namespace zeropar
