#pragma once

#include <type_traits>

#include "zeropar/core/dtype.hpp"

namespace zeropar {

/// In place of a number: the value comes from `EngineOptions` at run time.
inline constexpr int dynamic = -1;

namespace detail {
struct ZeroSetting {};
struct PrecisionSetting {};
struct AccumulateSetting {};
}  // namespace detail

/// What the data-parallel ranks shard: 1 the optimizer state, 2 also gradients, 3 also weights.
template <int Stage>
struct Zero : detail::ZeroSetting {
  static_assert(Stage == dynamic || (Stage >= 0 && Stage <= 3),
                "zeropar: there is no such ZeRO stage; use Zero<0> to Zero<3>, or Zero<dynamic>");
  static constexpr int value = Stage;
};

struct Fp32 : detail::PrecisionSetting {
  using Type = float;
};

/// bf16 weights and activations, with fp32 master weights and fp32 gradients.
struct Bf16 : detail::PrecisionSetting {
  using Type = BFloat16;
};

/// Cuts each step's batch into this many micro-batches.
template <int Count>
struct Accumulate : detail::AccumulateSetting {
  static_assert(Count == dynamic || Count >= 1,
                "zeropar: a step needs at least one micro-batch; use Accumulate<1> or more, or "
                "Accumulate<dynamic>");
  static constexpr int value = Count;
};

namespace detail {

template <class Kind, class... Settings>
inline constexpr int count_of = (0 + ... + (std::is_base_of_v<Kind, Settings> ? 1 : 0));

template <class Kind, class Candidate, class... Rest>
struct FirstOf : std::conditional_t<std::is_base_of_v<Kind, Candidate>,
                                    std::type_identity<Candidate>, FirstOf<Kind, Rest..., Kind>> {};

}  // namespace detail

/// Compile-time settings, in any order. The defaults are `Zero<0>`, `Fp32` and `Accumulate<1>`.
template <class... Settings>
struct Policy {
  static_assert(detail::count_of<detail::PrecisionSetting, Settings...> <= 1,
                "zeropar: this Policy has two precisions; keep one of Fp32 and Bf16");
  static_assert(detail::count_of<detail::ZeroSetting, Settings...> <= 1,
                "zeropar: this Policy has two ZeRO stages; keep one Zero<N>");
  static_assert(detail::count_of<detail::AccumulateSetting, Settings...> <= 1,
                "zeropar: this Policy has two accumulation counts; keep one Accumulate<N>");
  static_assert(detail::count_of<detail::PrecisionSetting, Settings...> +
                        detail::count_of<detail::ZeroSetting, Settings...> +
                        detail::count_of<detail::AccumulateSetting, Settings...> ==
                    sizeof...(Settings),
                "zeropar: this Policy has an unknown setting; it takes Zero<N>, Fp32 or Bf16, and "
                "Accumulate<N>");

  using Compute = typename detail::FirstOf<detail::PrecisionSetting, Settings..., Fp32>::type::Type;
  static constexpr int zero_stage =
      detail::FirstOf<detail::ZeroSetting, Settings..., Zero<0>>::type::value;
  static constexpr int micro_batches =
      detail::FirstOf<detail::AccumulateSetting, Settings..., Accumulate<1>>::type::value;
};

}  // namespace zeropar
