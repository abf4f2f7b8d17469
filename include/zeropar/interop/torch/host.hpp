#pragma once

// What every stage of the LibTorch adapter does with one tensor.

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include "zeropar/interop/torch/inventory.hpp"

namespace zeropar::detail {

/// Only the order of one stream keeps torch's kernels and the rank's from racing.
template <class AnyRank>
void require_own_stream([[maybe_unused]] AnyRank& rank, torch::Device device) {
  if (!device.is_cuda()) return;
  void* own = nullptr;
  if constexpr (requires { rank.stream().handle(); }) {
    own = rank.stream().handle();
  } else if constexpr (requires { own = rank.stream(); }) {
    own = rank.stream();
  }
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  require(current.native_handle() == own,
          "torch's current stream is not the rank's; attach with torch_attach_options(), and train "
          "on the stream that was current then");
}

/// Hands the parameter's gradient to the optimizer, or says that it has none, and frees it.
template <class Sharded>
void take_gradient(Sharded& sharded, const ModuleParameter& parameter) {
  torch::Tensor gradient = std::exchange(parameter.tensor.mutable_grad(), {});
  if (!gradient.defined()) return sharded.ready(parameter.name, nullptr);
  gradient = (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
  sharded.ready(parameter.name, gradient.data_ptr());
}

}  // namespace zeropar::detail
