#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "zeropar/backend/portable/routing.hpp"

namespace zeropar {

/// "naive", "switch", "gshard" or "softmax".
inline std::string to_string(Gate gate) {
  if (gate == Gate::softmax) return "softmax";
  return gate == Gate::naive ? "naive" : gate == Gate::gshard ? "gshard" : "switch";
}

namespace detail {

inline std::optional<Gate> gate_named(const std::string& name) {
  for (const Gate gate : {Gate::naive, Gate::switch_top1, Gate::gshard, Gate::softmax}) {
    if (to_string(gate) == name) return gate;
  }
  return std::nullopt;
}

}  // namespace detail

/// The routing of a mixture. `count` has no default.
struct ExpertOptions {
  static constexpr Index max_count = 4096;

  Index count = 0;
  Gate gate = Gate::gshard;
  /// The naive and softmax gates take any, and by default 2. Switch takes 1, and gshard 2.
  std::optional<Index> top_k{};
  /// An expert takes ceil(capacity * top_k * seq / count) tokens of each sequence, the earliest
  /// first, which keeps shapes static. With 0 nothing is dropped, and each layer reads its counts
  /// from the device. The default is 1.2, or 0 for the naive and softmax gates.
  std::optional<float> capacity{};
  /// The same outside training. The default is twice `capacity`.
  std::optional<float> evaluation_capacity{};
  /// Switch's jitter and gshard's random routing, in training.
  bool noisy = true;
  /// Of the balance loss in `with_balance`. The naive gate has none.
  float balance_weight = 0.01F;
  /// Whether the softmax gate scales the weights of a token's experts to add up to 1.
  bool renormalizes = true;
  /// Of the gate's first weights. By default they are uniform within 1 / sqrt(hidden).
  std::optional<float> init_deviation{};

  bool operator==(const ExpertOptions&) const = default;

  /// With the defaults filled in. Throws if settings contradict each other.
  ExpertOptions resolved() const {
    ExpertOptions o = *this;
    const Index usual = gate == Gate::switch_top1 ? 1 : 2;
    const bool is_plain = gate == Gate::naive || gate == Gate::softmax;
    if (gate == Gate::softmax) o.noisy = false;
    o.top_k = top_k.value_or(usual);
    o.capacity = capacity.value_or(is_plain ? 0.0F : 1.2F);
    o.evaluation_capacity = evaluation_capacity.value_or(2 * *o.capacity);
    detail::require(is_plain || o.top_k == usual, "Experts: the ", gate, " gate has a top_k of ",
                    usual, ", not ", *o.top_k, "; use the naive gate");
    detail::require(*o.top_k >= 1 && count >= *o.top_k && count <= max_count,
                    "Experts: cannot choose ", *o.top_k, " of ", count,
                    " experts; there may be up to ", max_count);
    for (const float value : {*o.capacity, *o.evaluation_capacity, balance_weight}) {
      detail::require(std::isfinite(value) && value >= 0.0F,
                      "Experts: a capacity or balance weight cannot be ", value);
    }
    return o;
  }
};

}  // namespace zeropar
