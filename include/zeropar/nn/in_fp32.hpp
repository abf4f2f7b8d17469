#pragma once

#include <utility>

#include "zeropar/nn/scope.hpp"
#include "zeropar/nn/wrapping.hpp"
#include "zeropar/ops/cast.hpp"

namespace zeropar {

/// `Layer` with fp32 weights and arithmetic under any precision. It takes and gives tensors of the
/// model's own dtype; its first argument is a tensor or ids.
template <class Layer>
class InFp32 : public Layer {
 public:
  template <class... Arguments>
  explicit InFp32(const Scope& scope, const Arguments&... arguments)
      : Layer(scope.in_fp32(), arguments...) {}

  // So that callers can write the options of a Linear or an Embedding in braces.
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
