#pragma once

// The precision blocks of a DeepSpeed config.

#include <cmath>
#include <string>
#include <string_view>

#include "zeropar/io/deepspeed/worksheet.hpp"
#include "zeropar/train/deepspeed/settings.hpp"

namespace zeropar::detail::ds {

/// `own` is the caller's, which also gives what no key can set.
inline LossScale resolve_loss_scale(Worksheet& sheet, const LossScale& own) {
  const double fixed =
      sheet.decide("fp16.loss_scale", 0.0, own.dynamic ? 0.0 : double{own.initial});
  if (fixed > 0.0) return fixed_loss_scale(static_cast<float>(fixed));
  const Index power =
      sheet.decide("fp16.initial_scale_power", Index{16}, Index{std::ilogb(own.initial)});
  const LossScale scale{
      .initial = std::ldexp(1.0F, static_cast<int>(power)),
      .window = sheet.decide("fp16.loss_scale_window", Index{1000}, own.window),
      .hysteresis =
          static_cast<int>(sheet.decide("fp16.hysteresis", Index{2}, Index{own.hysteresis})),
      .consecutive_hysteresis =
          sheet.decide("fp16.consecutive_hysteresis", false, own.consecutive_hysteresis),
      .factor = own.factor,
      .minimum = static_cast<float>(sheet.decide("fp16.min_loss_scale", 1.0, double{own.minimum})),
      .grows_late = own.grows_late};
  for (const char* path : {"fp16.loss_scale_window", "fp16.hysteresis", "fp16.min_loss_scale"}) {
    require(sheet.given<double>(path) > 0.0, sheet.cite(path),
            " must be positive while the loss scale is dynamic");
  }
  require(scale.minimum <= scale.initial, sheet.cite("fp16.min_loss_scale"),
          " is above the first scale of ", sheet.cite("fp16.initial_scale_power"));
  return scale;
}

/// Apex's levels are fp16 under other names, and are rewritten as those.
inline void translate_amp(Worksheet& sheet) {
  if (sheet.given<bool>("amp.enabled") == true) {
    for (const char* other : {"fp16.enabled", "bf16.enabled", "torch_autocast.enabled"}) {
      if (sheet.given<bool>(other) == true)
        fail(sheet.cite("amp.enabled"), " contradicts ", sheet.cite(other));
    }
    const std::string level = sheet.decide<std::string>("amp.opt_level", "O1");
    if (level == "O3") {
      sheet.refuse(concat(sheet.cite("amp.opt_level"),
                          " is not supported: master weights are always fp32; use O2"));
    }
    sheet.write("fp16.enabled", level == "O2");
    sheet.write("bf16.enabled", false);
    sheet.write("torch_autocast.enabled", level == "O1");
    sheet.write("torch_autocast.dtype", "fp16");
  }
  sheet.forget("amp.enabled");
  sheet.forget("amp.opt_level");
}

inline void resolve_precision(Worksheet& sheet, const deepspeed::Caller& caller,
                              deepspeed::Settings& settings) {
  translate_amp(sheet);
  const auto says = [&](std::string_view path) { return sheet.given<bool>(path) == true; };
  const bool autocast = says("torch_autocast.enabled");
  // "auto" gives way to a precision that the config names.
  const bool named = autocast || says("fp16.enabled") || says("bf16.enabled");
  const bool fp16 = sheet.decide("fp16.enabled", false, !named && caller.precision == DType::fp16);
  const bool bf16 = sheet.decide("bf16.enabled", false, !named && caller.precision == DType::bf16);
  require(!fp16 || !bf16, sheet.cite("fp16.enabled"), " contradicts ", sheet.cite("bf16.enabled"));
  settings.compute = settings.products = fp16 ? DType::fp16 : bf16 ? DType::bf16 : DType::fp32;
  // As in DeepSpeed, this key may only repeat what the blocks say.
  constexpr const char* of_weights = "data_types.param_dtype";
  if (sheet.given<DType>(of_weights).value_or(settings.compute) != settings.compute) {
    sheet.refuse(concat(sheet.cite(of_weights), " contradicts the weights' dtype, ",
                        settings.compute,
                        "; remove it, and choose with fp16.enabled or bf16.enabled"));
  }
  sheet.forget(of_weights);

  if (autocast) {
    settings.products = sheet.decide("torch_autocast.dtype", bf16 ? DType::bf16 : DType::fp16);
    if (settings.compute != DType::fp32 && settings.products != settings.compute) {
      fail(sheet.cite("torch_autocast.dtype"), " contradicts ",
           sheet.cite(fp16 ? "fp16.enabled" : "bf16.enabled"));
    }
  }
  if (const auto dtype = sheet.given<DType>("torch_autocast.dtype")) {
    // DeepSpeed takes only PyTorch's names here.
    sheet.write("torch_autocast.dtype", traits_of(*dtype).in_torch);
  }
  settings.options.fp8 = sheet.decide("fp8.enabled", false, settings.options.fp8);
  require(bf16 || !settings.options.fp8, sheet.cite("fp8.enabled"), " needs bf16.enabled");
  if (!settings.options.fp8) sheet.forget("fp8.enabled");
  sheet.provide(need::fp16, fp16);
  sheet.provide(need::bf16, bf16);
  sheet.provide(need::autocast, settings.compute != settings.products);
  if (settings.products == DType::fp16) {
    settings.options.loss_scale =
        resolve_loss_scale(sheet, caller.options.loss_scale.value_or(LossScale{}));
  }

  ZeroOptions& zero = settings.options.zero;
  zero.gradient_dtype = sheet.decide("data_types.grad_accum_dtype", zero.gradient_dtype);
  constexpr const char* of_moments = "data_types.state_dtype";
  const bool narrows = bf16 && says("bf16.bf16_optimizer_states");
  zero.state_dtype = sheet.decide(of_moments, narrows ? DType::bf16 : zero.state_dtype);
  if (bf16) sheet.forget("bf16.bf16_optimizer_states");
  if (zero.state_dtype == DType::fp16)
    sheet.refuse(concat(sheet.cite(of_moments), " must be fp32 or bf16"));
  if (zero.state_dtype == DType::fp32) sheet.forget(of_moments);
  zero.reduce_dtype = sheet.decide("communication_data_type", zero.reduce_dtype);
  require(zero.gradient_dtype == zero.reduce_dtype || zero.gradient_dtype == DType::fp32 ||
              zero.reduce_dtype == DType::fp32,
          sheet.cite("data_types.grad_accum_dtype"), " cannot be reduced in ",
          sheet.cite("communication_data_type"), "; use the same dtype, or fp32 for one of them");
}

}  // namespace zeropar::detail::ds
