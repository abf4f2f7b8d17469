#pragma once

// The optimizer and scheduler blocks of a DeepSpeed config.

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "zeropar/io/deepspeed/worksheet.hpp"
#include "zeropar/train/deepspeed/settings.hpp"

namespace zeropar::detail::ds {

/// Reads `optimizer.params`. Absent keys have DeepSpeed's defaults if the config names an
/// optimizer; otherwise the optimizer is the caller's, and so are they.
class OptimizerBlock {
 public:
  OptimizerBlock(Worksheet& sheet, const deepspeed::Caller& caller)
      : sheet_(sheet), caller_(caller), named_(sheet.find("optimizer.type") != nullptr) {}

  AnyOptimizer resolve() {
    const std::string type = sheet_.decide<std::string>("optimizer.type", "AdamW");
    if (type == "SGD") return sgd();
    if (type == "Muon") return muon();
    sheet_.provide(need::correction);
    if (type == "Lamb") return lamb();
    sheet_.provide(need::adam);
    constexpr const char* mode = "optimizer.params.adam_w_mode";
    if (sheet_.given<bool>(mode) == false) {
      if (type == "Adam") return adam<Adam>();
      sheet_.pass_over(mode, "it needs the optimizer Adam");
    }
    return adam<AdamW>();
  }

 private:
  float number(const char* name, double usual, std::optional<double> callers = {}) {
    return static_cast<float>(sheet_.decide(concat("optimizer.params.", name),
                                            named_ ? usual : callers.value_or(usual), callers));
  }

  /// DeepSpeed then builds PyTorch's class, which has a default decay of its own.
  template <class Optimizer>
  bool is_torch_adamw() const {
    return std::is_same_v<Optimizer, AdamW> &&
           sheet_.given<bool>("optimizer.params.torch_adam") == true;
  }

  template <class Optimizer>
  Optimizer common() {
    return {.lr = number("lr", 1e-3, caller_.lr),
            .weight_decay = number("weight_decay", is_torch_adamw<Optimizer>() ? 0.01 : 0.0,
                                   caller_.weight_decay),
            .decay_filter = caller_.decay_filter};
  }

  template <class Optimizer>
  Optimizer with_moments() {
    sheet_.provide(need::moments);
    auto optimizer = common<Optimizer>();
    constexpr const char* betas = "optimizer.params.betas";
    if (const Json* given = sheet_.find(betas)) {
      optimizer.beta1 = given->at(0).as_double();
      optimizer.beta2 = given->at(1).as_double();
    } else if (!named_ || sheet_.is_open(betas)) {
      optimizer.beta1 = caller_.beta1;
      optimizer.beta2 = caller_.beta2;
    }
    sheet_.write(betas, boost::json::array{optimizer.beta1, optimizer.beta2});
    optimizer.epsilon = number("eps", 1e-8, caller_.epsilon);
    return optimizer;
  }

  bool corrects_bias() const {
    return sheet_.given<bool>("optimizer.params.bias_correction").value_or(true);
  }

  template <class Optimizer>
  Optimizer adam() {
    auto optimizer = with_moments<Optimizer>();
    optimizer.bias_correction = corrects_bias();
    return optimizer;
  }

  Lamb lamb() {
    sheet_.provide(need::lamb);
    auto optimizer = with_moments<Lamb>();
    optimizer.bias_correction =
        corrects_bias() ? Lamb::BiasCorrection::rate : Lamb::BiasCorrection::none;
    optimizer.min_ratio = number("min_coeff", 0.01);
    optimizer.max_ratio = number("max_coeff", 10.0);
    require(optimizer.min_ratio <= optimizer.max_ratio, sheet_.cite("optimizer.params.min_coeff"),
            " is above ", sheet_.cite("optimizer.params.max_coeff"));
    return optimizer;
  }

  /// DeepSpeed's own has the original scaling.
  Muon muon() {
    sheet_.provide(need::muon);
    sheet_.provide(need::momentum);
    auto optimizer = with_moments<Muon>();
    optimizer.momentum = number("momentum", 0.95);
    optimizer.nesterov = sheet_.decide("optimizer.params.nesterov", true);
    optimizer.steps = static_cast<int>(sheet_.decide("optimizer.params.ns_steps", Index{5}));
    const auto scaling = sheet_.decide<std::string>("optimizer.params.adjust_lr_fn", "original");
    optimizer.scaling =
        scaling == "original" ? Muon::Scaling::original : Muon::Scaling::match_rms_adamw;
    return optimizer;
  }

  Sgd sgd() {
    sheet_.provide(need::sgd);
    sheet_.provide(need::momentum);
    auto optimizer = common<Sgd>();
    optimizer.momentum = number("momentum", 0.0);
    optimizer.dampening = number("dampening", 0.0);
    optimizer.nesterov = sheet_.decide("optimizer.params.nesterov", false);
    require(!optimizer.nesterov || (optimizer.momentum > 0.0F && optimizer.dampening == 0.0F),
            sheet_.cite("optimizer.params.nesterov"), " needs momentum and no dampening, but has ",
            sheet_.cite("optimizer.params.momentum"), " and ",
            sheet_.cite("optimizer.params.dampening"));
    return optimizer;
  }

  Worksheet& sheet_;
  const deepspeed::Caller& caller_;
  bool named_;
};

/// Reads `scheduler`, after the optimizer.
class SchedulerBlock {
 public:
  SchedulerBlock(Worksheet& sheet, const deepspeed::Caller& caller, Index global_batch)
      : sheet_(sheet),
        caller_(caller),
        lr_(*sheet.given<double>("optimizer.params.lr")),
        run_steps_(caller.total_steps) {
    if (!caller.steps_of_data) return;
    const Index steps = caller.steps_of_data(global_batch);
    run_steps_ = std::min(steps, run_steps_.value_or(steps));
  }

  LrSchedule resolve() {
    const auto type = sheet_.given<std::string>("scheduler.type");
    if (!sheet_.provide(need::scheduler, type.has_value())) return caller_.options.lr_schedule;
    if (type == "LinearWarmup") return linear_warmup();

    sheet_.provide(need::warmup_type);
    const deepspeed::Warmup warmup{
        warmup_steps(1000),
        sheet_.decide<std::string>("scheduler.params.warmup_type", "log") == "log"};
    if (sheet_.provide(need::cosine, type == "WarmupCosineLR")) {
      return deepspeed::WarmupCosineLR{
          lr_, total_steps(), sheet_.decide("scheduler.params.warmup_min_ratio", 0.0),
          sheet_.decide("scheduler.params.cos_min_ratio", 1e-4), warmup};
    }
    sheet_.provide(need::rate_bounds);
    const bool decays = type == "WarmupDecayLR";
    const double low = sheet_.decide("scheduler.params.warmup_min_lr", 0.0);
    const double high = sheet_.decide("scheduler.params.warmup_max_lr", decays ? 1e-3 : lr_, lr_);
    if (high != lr_ && sheet_.is_overridden("optimizer.params.lr")) {
      sheet_.pass_over("optimizer.params.lr",
                       concat("the rate rises to ", sheet_.cite("scheduler.params.warmup_max_lr")));
    }
    if (decays) return deepspeed::WarmupDecayLR{total_steps(), low, high, warmup};
    return deepspeed::WarmupLR{low, high, warmup};
  }

 private:
  LrSchedule linear_warmup() {
    sheet_.provide(need::linear_warmup);
    LinearWarmup schedule{lr_, warmup_steps(0)};
    const std::string decay = sheet_.decide<std::string>("scheduler.params.decay", "none");
    if (!sheet_.provide(need::end_lr, decay != "none")) return schedule;
    const Index steps = std::max<Index>(0, total_steps() - schedule.steps);
    const double end = sheet_.decide("scheduler.params.end_lr", 0.0);
    if (sheet_.provide(need::wsd, decay == "wsd")) {
      constexpr const char* path = "scheduler.params.decay_steps";
      // The first step of the decay still has the full rate.
      const Index falling =
          sheet_.decide(path, std::min(steps, std::max<Index>(2, ceil_div(steps, 10))));
      require(falling <= steps, sheet_.cite(path), " is more than the ", steps,
              " steps after the warm-up");
      return WarmupStableDecay{lr_, schedule.steps, falling, schedule.steps + steps, end};
    }
    schedule.then = decay == "linear" ? LrSchedule(PolynomialDecay{lr_, steps, end})
                                      : LrSchedule(CosineDecay{lr_, steps, end});
    return schedule;
  }

  Index warmup_steps(Index usual) {
    const double share = caller_.warmup_ratio * static_cast<double>(run_steps_.value_or(0));
    return sheet_.decide(
        "scheduler.params.warmup_num_steps", usual,
        caller_.warmup_steps > 0 ? caller_.warmup_steps : static_cast<Index>(std::ceil(share)));
  }

  Index total_steps() {
    constexpr const char* path = "scheduler.params.total_num_steps";
    sheet_.provide(need::decay);
    require(run_steps_ || sheet_.find(path) != nullptr, sheet_.cite("scheduler.type"), " needs ",
            path, ", as a number or from the program's total_steps");
    return sheet_.decide(path, run_steps_.value_or(0));
  }

  Worksheet& sheet_;
  const deepspeed::Caller& caller_;
  double lr_;
  std::optional<Index> run_steps_;
};

}  // namespace zeropar::detail::ds
