#pragma once

#include <optional>
#include <type_traits>

#include "zeropar/core/dtype.hpp"
#include "zeropar/pipeline/schedule.hpp"
#include "zeropar/tensor/region.hpp"

namespace zeropar {

/// In place of a number: the value comes from `EngineOptions` at run time.
inline constexpr int dynamic = -1;

namespace detail {

struct ZeroSetting {};
struct PrecisionSetting {};
struct AccumulateSetting {};
struct OffloadSetting {};

// A Policy without one of these leaves it to `EngineOptions`.
struct ScheduleSetting {
  static constexpr std::optional<ScheduleKind> kind{};
  static constexpr std::optional<int> chunks{};
};
struct RecomputeSetting {
  static constexpr std::optional<Region> region{};
};

template <ScheduleKind Kind, int Chunks = 1>
struct FixedSchedule : ScheduleSetting {
  static_assert(Chunks >= 1, "zeropar: a stage needs at least one chunk; use Interleaved<2>");
  static constexpr std::optional<ScheduleKind> kind = Kind;
  static constexpr std::optional<int> chunks = Chunks;
};

}  // namespace detail

/// What the data-parallel ranks shard: 1 the optimizer state, 2 also gradients, 3 also weights.
template <int Stage>
struct Zero : detail::ZeroSetting {
  static_assert(Stage == dynamic || (Stage >= 0 && Stage <= 3),
                "zeropar: there is no such ZeRO stage; use Zero<0> to Zero<3>, or Zero<dynamic>");
  static constexpr int value = Stage;
};

/// The default precision.
struct Fp32 : detail::PrecisionSetting {
  using Type = float;     // of weights and activations
  using Product = float;  // of the operands of matrix products and attention
};

/// 16-bit weights and activations, with fp32 master weights (AMP level O2).
struct Bf16 : detail::PrecisionSetting {
  using Type = BFloat16;
  using Product = BFloat16;
};
struct Fp16 : detail::PrecisionSetting {
  using Type = Float16;
  using Product = Float16;
};

/// `Bf16`, but the three products of each linear layer in `Blocks` take 8-bit operands.
struct Fp8 : Bf16 {};

/// fp32 weights and activations, rounded to `Bf16` or `Fp16` for each product (AMP level O1).
template <class Narrow>
struct Autocast : detail::PrecisionSetting {
  static_assert(std::is_same_v<Narrow, Bf16> || std::is_same_v<Narrow, Fp16>,
                "zeropar: write Autocast<Bf16> or Autocast<Fp16>");
  using Type = float;
  using Product = typename Narrow::Type;
};

/// Turns on `ZeroOptions::offload_optimizer`.
struct OffloadOptimizer : detail::OffloadSetting {};
/// Turns on `ZeroOptions::offload_parameters`.
struct OffloadParameters : detail::OffloadSetting {};
/// Turns on `ZeroOptions::offload_gradients`.
struct OffloadGradients : detail::OffloadSetting {};
/// Sets `ZeroOptions::state_dtype` to bf16.
struct Bf16Moments {};

/// Cuts each step's batch into this many micro-batches.
template <int Count>
struct Accumulate : detail::AccumulateSetting {
  static_assert(Count == dynamic || Count >= 1,
                "zeropar: a step needs at least one micro-batch; use Accumulate<1> or more, or "
                "Accumulate<dynamic>");
  static constexpr int value = Count;
};

/// All forward passes, then all backward passes.
using GPipe = detail::FixedSchedule<ScheduleKind::gpipe>;
/// Alternates forward and backward passes. It is the default.
using OneFOneB = detail::FixedSchedule<ScheduleKind::one_f_one_b>;
/// 1F1B over several chunks on each stage.
template <int ChunksPerStage = 2>
using Interleaved = detail::FixedSchedule<ScheduleKind::interleaved, ChunksPerStage>;
/// 1F1B, with the weights' gradients put off into idle time.
using ZeroBubble = detail::FixedSchedule<ScheduleKind::zero_bubble>;

/// Recomputes this part of every block that `EngineOptions` does not exempt.
template <Region Part = Region::full>
struct Recompute : detail::RecomputeSetting {
  static constexpr std::optional<Region> region = Part;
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
  template <class Kind>
  static constexpr int count = detail::count_of<Kind, Settings...>;
  template <class Kind, class Default = Kind>
  using Setting = typename detail::FirstOf<Kind, Settings..., Default>::type;

  static_assert(
      count<detail::PrecisionSetting> <= 1,
      "zeropar: this Policy has two precisions; keep one of Fp32, Bf16, Fp16, Fp8 and Autocast");
  static_assert(count<detail::ZeroSetting> <= 1,
                "zeropar: this Policy has two ZeRO stages; keep one Zero<N>");
  static_assert(count<detail::AccumulateSetting> <= 1,
                "zeropar: this Policy has two accumulation counts; keep one Accumulate<N>");
  static_assert(count<detail::ScheduleSetting> <= 1,
                "zeropar: this Policy has two pipeline schedules; keep one");
  static_assert(count<detail::RecomputeSetting> <= 1,
                "zeropar: this Policy has two Recompute settings; keep one");
  static_assert(
      count<detail::PrecisionSetting> + count<detail::ZeroSetting> +
              count<detail::AccumulateSetting> + count<detail::ScheduleSetting> +
              count<detail::RecomputeSetting> + count<detail::OffloadSetting> +
              count<Bf16Moments> ==
          sizeof...(Settings),
      "zeropar: this Policy has an unknown setting; it takes Zero<N>, a precision, "
      "Accumulate<N>, a pipeline schedule, Recompute<Region>, the offloads and Bf16Moments");

  using Compute = typename Setting<detail::PrecisionSetting, Fp32>::Type;
  using Product = typename Setting<detail::PrecisionSetting, Fp32>::Product;
  static constexpr DType products = dtype_of<Product>;
  static constexpr bool uses_fp8 = count<Fp8> > 0;
  static constexpr bool offloads_optimizer = count<OffloadOptimizer> > 0;
  static constexpr bool offloads_parameters = count<OffloadParameters> > 0;
  static constexpr bool offloads_gradients = count<OffloadGradients> > 0;
  static constexpr bool has_bf16_moments = count<Bf16Moments> > 0;
  static constexpr int zero_stage = Setting<detail::ZeroSetting, Zero<0>>::value;
  static constexpr int micro_batches = Setting<detail::AccumulateSetting, Accumulate<1>>::value;
  static constexpr std::optional<ScheduleKind> schedule = Setting<detail::ScheduleSetting>::kind;
  static constexpr std::optional<int> chunks_per_stage = Setting<detail::ScheduleSetting>::chunks;
  static constexpr std::optional<Region> recomputed = Setting<detail::RecomputeSetting>::region;
};

}  // namespace zeropar
