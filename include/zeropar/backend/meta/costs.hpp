#pragma once

// What each kernel must do at the least: its arithmetic, and the bytes that it reads and writes.

#include <cstdint>

#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::meta {

/// Kinds of arithmetic that a processor does at different rates.
enum class Arithmetic : std::uint8_t {
  products16,
  products32,
  attention16,
  attention32,
  exponentials
};

struct Cost {
  double bytes = 0.0;
  double operations = 0.0;
  Arithmetic arithmetic = Arithmetic::exponentials;
};

template <class... Counts>
double times(Counts... counts) {
  return (static_cast<double>(counts) * ...);
}

template <class T>
Cost passes(Index elements, int arrays, int exponentials = 0) {
  return {times(elements, arrays, sizeof(T)), times(elements, exponentials)};
}

/// One that is not listed below counts as reading and writing a float for each of its items.
template <class Kernel>
Cost cost_of([[maybe_unused]] const Kernel& k) {
  if constexpr (requires { k.items(); }) {
    return passes<float>(k.items(), 2);
  } else if constexpr (requires { k.rows * k.columns; }) {
    return passes<float>(k.rows * k.columns, 2);
  } else if constexpr (requires { k.tokens * k.columns; }) {
    return passes<float>(k.tokens * k.columns, 2);
  } else if constexpr (requires { k.count + 0; }) {
    return passes<float>(k.count, 2);
  } else {
    return {};
  }
}

inline Cost cost_of(const kernels::Clear& k) { return passes<char>(k.bytes, 1); }
inline Cost cost_of(const kernels::Copy& k) { return passes<char>(k.bytes * k.rows, 2); }

template <class From, class To>
Cost cost_of(const kernels::Convert<From, To>& k) {
  return {times(k.count, sizeof(From) + sizeof(To))};
}
template <class T>
Cost cost_of(const kernels::Add<T>& k) {
  return passes<T>(k.count, 3);
}
template <class T, Activation Kind>
Cost cost_of(const kernels::ActivationForward<T, Kind>& k) {
  return passes<T>(k.count, 2, Kind == Activation::relu ? 0 : 1);
}
template <class T, Activation Kind>
Cost cost_of(const kernels::ActivationBackward<T, Kind>& k) {
  return passes<T>(k.count, 3, Kind == Activation::relu ? 0 : 1);
}
template <class T>
Cost cost_of(const kernels::SwiGluForward<T>& k) {
  return passes<T>(k.rows * k.count, 3, 1);
}
template <class T>
Cost cost_of(const kernels::SwiGluBackward<T>& k) {
  return passes<T>(k.rows * k.count, 5, 1);
}
template <class T>
Cost cost_of(const kernels::Rotary<T>& k) {
  return passes<T>(k.rows * k.heads * k.head_size, 2);
}
template <class T>
Cost cost_of(const kernels::Dropout<T>& k) {
  return passes<T>(k.samples * k.sequence * k.inner, 2, 1);
}
template <class T>
Cost cost_of(const kernels::SquaredDistance<T>& k) {
  return passes<T>(k.count, k.target != nullptr ? 2 : 1);
}
template <class T>
Cost cost_of(const kernels::RmsNormForward<T>& k) {
  return passes<T>(k.rows * k.columns, k.residual != nullptr ? 4 : 2);
}
template <class T>
Cost cost_of(const kernels::RmsNormBackward<T>& k) {
  return passes<T>(k.rows * k.columns, k.accumulate_dx ? 4 : 3);
}
template <class T>
Cost cost_of(const kernels::MergeAttention<T>& k) {
  return passes<float>(k.batch * k.sequence * k.heads * k.head_size, 3);
}
template <class T>
Cost cost_of(const kernels::SummarizeLogits<T>& k) {
  return passes<T>(k.targets.rows * k.columns, 1, 1);
}
template <class T>
Cost cost_of(const kernels::CrossEntropyBackward<T>& k) {
  return passes<T>(k.targets.rows * k.columns, 2, 1);
}

template <class Rule, class T>
Cost cost_of(const kernels::Update<Rule, T>& k) {
  return {times(k.arrays.count, (4 * (3 + (2 * Rule::states))) + (k.rounded != nullptr ? 2 : 0))};
}

template <class T, class Out>
Cost cost_of(const kernels::Gemm<T, Out>& k) {
  return {times(k.m + k.n, k.k, sizeof(T)) + times(k.m, k.n, sizeof(Out), k.accumulate ? 2 : 1),
          times(2, k.m, k.n, k.k),
          sizeof(T) == 2 ? Arithmetic::products16 : Arithmetic::products32};
}

/// A causal mask halves it. Documents would lower it further, by how much only the data can say.
template <class T>
Cost attention_cost(const kernels::AttentionShape& s, int products, int arrays) {
  return {times(s.batch, s.sequence, s.heads + s.kv_heads, s.head_size, sizeof(T), arrays),
          times(s.causal ? 1 : 2, products, s.batch, s.heads, s.sequence, s.sequence, s.head_size),
          sizeof(T) == 2 ? Arithmetic::attention16 : Arithmetic::attention32};
}

template <class T>
Cost cost_of(const kernels::AttentionForward<T>& k) {
  return attention_cost<T>(k.shape, 2, 2);
}
template <class T>
Cost cost_of(const kernels::AttentionBackward<T>& k) {
  return attention_cost<T>(k.shape, 5, 4);
}

}  // namespace zeropar::detail::meta
