#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "zeropar/backend/portable/routing.hpp"

namespace zeropar {

/// Returns "naive", "switch", "gshard" or "softmax".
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

/// The routing options of a mixture of experts. `count`, the number of experts, must be set.
struct ExpertOptions {
  static constexpr Index max_count = 4096;

  Index count = 0;
  Gate gate = Gate::gshard;
  /// The number of experts per token. The naive and softmax gates allow any number, and default to
  /// 2. The switch gate needs 1, and the gshard gate 2.
  std::optional<Index> top_k{};
  /// The capacity factor. An expert takes the first ceil(capacity * top_k * seq / count) tokens
  /// routed to it from each sequence, which keeps shapes static. With 0, no token is dropped, and
  /// the host waits in each layer to read the counts from the device. The default is 1.2, or 0 for
  /// the naive and softmax gates.
  std::optional<float> capacity{};
  /// The capacity factor outside training. The default is twice `capacity`.
  std::optional<float> evaluation_capacity{};
  /// Enables the switch gate's jitter and the gshard gate's random routing during training.
  bool noisy = true;
  /// The coefficient of the load-balancing loss in `with_balance`. The naive gate has no such loss.
  float balance_weight = 0.01F;
  /// Whether the softmax gate scales the weights of a token's experts to add up to 1.
  bool renormalizes = true;
  /// If set, the gate's initial weights are normal with this standard deviation. By default they
  /// are uniform in [-1 / sqrt(hidden), 1 / sqrt(hidden)].
  std::optional<float> init_deviation{};

  bool operator==(const ExpertOptions&) const = default;

  /// Returns these options with the defaults filled in. Throws if they contradict each other.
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
