#pragma once

// Linear layers that read the same input. On a GPU they take one product where they can: if they
// are placed alike, have no adapters, and ZeRO could store them together.

#include <initializer_list>
#include <tuple>
#include <type_traits>

#include "zeropar/nn/plan.hpp"
#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/joint_product.hpp"

namespace zeropar::detail {

/// Asks ZeRO to store the layers' weights one after another, and their biases too.
inline void store_together(std::initializer_list<const LinearParameters*> layers) {
  const LinearParameters* before = nullptr;
  for (const LinearParameters* layer : layers) {
    if (before != nullptr) {
      layer->weight().record().follows = &before->weight().record();
      if (layer->bias() && before->bias())
        layer->bias().record().follows = &before->bias().record();
    }
    before = layer;
  }
}

template <class Wanted, class... Layers>
inline constexpr bool all_are = (std::is_same_v<typename Unplanned<Layers>::Type, Wanted> && ...);

/// Whether the types allow one product. Otherwise the layers themselves say what is wrong.
template <class B, class P, class... Layers>
inline constexpr bool may_join =
    !B::is_host &&
    ((all_are<Linear, Layers...> && is_one_of<P, Replicate, Fanout>) ||
     (all_are<Parallel<ColWise, Linear>, Layers...> && !is_one_of<P, Partial, Shard<feature>>));

template <Backend B, Real T, class P, class... Layers>
bool can_join(const Tensor<B, T, P>& x, const Layers&... layers) {
  const Context<B>& context = x.context();
  const bool no_bias = (!layers.bias() && ...);
  return context.rank().gpu_bytes() > 0 && (!layers.adapter() && ...) &&
         ((layers.weight()->dtype == dtype_of<T>) && ...) &&
         is_stacked(context, std::array{layers.weight()...}) &&
         (no_bias || ((layers.bias() && ...) && is_stacked(context, std::array{layers.bias()...})));
}

template <Backend B, Real T, class P, class... Layers>
auto joint_product(const Tensor<B, T, P>& x, const Layers&... layers) {
  constexpr bool split = (Layers::splits_output && ...);
  return JointProduct<B, T, std::conditional_t<split, Shard<feature>, P>, sizeof...(Layers)>(
      redistribute<std::conditional_t<split, Fanout, P>>(x), {layers.weight()...},
      {layers.bias()...});
}

/// `rotary(q(x))`, `rotary(k(x))` and `v(x)`.
template <Backend B, Real T, class P, class Q, class K, class V>
auto project_and_rotate(const Tensor<B, T, P>& x, const Q& q, const K& k, const V& v,
                        const RotaryOptions& options, const Documents& documents) {
  if constexpr (may_join<B, P, Q, K, V>) {
    if (can_join(x, q, k, v))
      return std::tuple_cat(joint_product(x, q, k, v).rotated(options, documents));
  }
  const auto queries = rotary(q(x), options, documents);
  const auto keys = rotary(k(x), options, documents);
  return std::tuple{queries, keys, v(x)};
}

/// `gated(gate(x), up(x), activation)`
template <Backend B, Real T, class P, class Gate, class Up>
auto project_and_gate(const Tensor<B, T, P>& x, const Gate& gate, const Up& up,
                      Activation activation) {
  if constexpr (may_join<B, P, Gate, Up>) {
    if (can_join(x, gate, up)) {
      const auto both = joint_product(x, gate, up);
      return with_gated(activation, [&](auto function) { return both.gated(function); });
    }
  }
  const auto gates = gate(x);  // statements, because compilers order arguments differently
  const auto values = up(x);
  return gated(gates, values, activation);
}

}  // namespace zeropar::detail
