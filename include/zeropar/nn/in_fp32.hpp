#pragma once

#include <utility>

#include "zeropar/nn/scope.hpp"
#include "zeropar/nn/wrapping.hpp"
#include "zeropar/ops/cast.hpp"

namespace zeropar {

/// Wraps `Layer` so that its weights and arithmetic are in fp32, whatever the policy's precision.
/// Its inputs and outputs keep the model's dtype. The first argument of a call must be a tensor or
/// ids.
template <class Layer>
class InFp32 : public Layer {
 public:
  template <class... Arguments>
  explicit InFp32(const Scope& scope, const Arguments&... arguments)
      : Layer(scope.in_fp32(), arguments...) {}

  // This overload lets callers write the options of a Linear or an Embedding in braces.
  template <class Same = Layer>
  InFp32(const Scope& scope, Index first, Index second, const typename Same::Settings& options)
      : Layer(scope.in_fp32(), first, second, options) {}

  template <class X, class... Extra>
  auto operator()(const X& x, const Extra&... extra) const {
    auto& autocaster = x.context().state().autocaster;
    const auto* outside = std::exchange(autocaster, nullptr);
    const auto y = Layer::operator()(widened(x), widened(extra)...);
    autocaster = outside;
    return detail::change_tensors(y, [](const auto& t) { return cast<typename X::Element>(t); });
  }

 private:
  template <class X>
  static decltype(auto) widened(const X& x) {
    if constexpr (requires { x.in_fp32(); }) {
      return x.in_fp32();
    } else {
      return detail::change_tensors(x, [](const auto& t) { return cast<float>(t); });
    }
  }
};

}  // namespace zeropar
