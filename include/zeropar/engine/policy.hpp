#pragma once

#include <optional>
#include <type_traits>

#include "zeropar/core/dtype.hpp"
#include "zeropar/pipeline/schedule.hpp"
#include "zeropar/tensor/region.hpp"

namespace zeropar {

/// Write `Zero<dynamic>` or `Accumulate<dynamic>` to take the value from `EngineOptions` at run
/// time.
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

/// The ZeRO stage. Stage 0 shards nothing. Stage 1 shards the optimizer state over the
/// data-parallel ranks, stage 2 also the gradients, and stage 3 also the weights.
template <int Stage>
struct Zero : detail::ZeroSetting {
  static_assert(Stage == dynamic || (Stage >= 0 && Stage <= 3),
                "zeropar: there is no such ZeRO stage; use Zero<0> to Zero<3>, or Zero<dynamic>");
  static constexpr int value = Stage;
};

/// Weights, activations and products are all in fp32. This is the default precision.
struct Fp32 : detail::PrecisionSetting {
  using Type = float;     // of weights and activations
  using Product = float;  // of the operands of matrix products and attention
};

/// `Bf16` and `Fp16` keep weights and activations in 16 bits, with fp32 master weights (AMP level
/// O2).
struct Bf16 : detail::PrecisionSetting {
  using Type = BFloat16;
  using Product = BFloat16;
};
struct Fp16 : detail::PrecisionSetting {
  using Type = Float16;
  using Product = Float16;
};

/// Like `Bf16`, but each linear layer in `Blocks` takes FP8 operands in its three matrix products:
/// the output, the input gradient and the weight gradient.
struct Fp8 : Bf16 {};

/// Weights and activations stay in fp32, and the operands of each matrix product are rounded to
/// `Bf16` or `Fp16` (AMP level O1).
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

/// Splits each step's batch into this many micro-batches, and accumulates their gradients.
template <int Count>
struct Accumulate : detail::AccumulateSetting {
  static_assert(Count == dynamic || Count >= 1,
                "zeropar: a step needs at least one micro-batch; use Accumulate<1> or more, or "
                "Accumulate<dynamic>");
  static constexpr int value = Count;
};

/// The pipeline schedule that runs all forward passes, and then all backward passes.
using GPipe = detail::FixedSchedule<ScheduleKind::gpipe>;
/// The default pipeline schedule, 1F1B, which alternates forward and backward passes.
using OneFOneB = detail::FixedSchedule<ScheduleKind::one_f_one_b>;
/// The 1F1B pipeline schedule with several chunks of the model on each stage.
template <int ChunksPerStage = 2>
using Interleaved = detail::FixedSchedule<ScheduleKind::interleaved, ChunksPerStage>;
/// The 1F1B pipeline schedule with the weight gradients deferred to fill the idle time.
using ZeroBubble = detail::FixedSchedule<ScheduleKind::zero_bubble>;

/// Recomputes this part of every block in the backward pass, except in the blocks that
/// `RecomputeOptions::exempt` names.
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

/// An engine's compile-time settings, given in any order, as in `Policy<Zero<3>, Bf16>`. The
/// defaults are `Zero<0>`, `Fp32` and `Accumulate<1>`.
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
