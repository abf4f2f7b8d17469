#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "zeropar/core/dtype.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar {

/// A schedule maps the number of updates applied so far to the next learning rate. Skipped steps do
/// not count. The engine calls it ahead of time, so it must depend only on its argument.
using LrSchedule = std::function<double(Index updates)>;

namespace detail {

/// Returns done / total, capped at 1.
inline double progress(Index done, Index total) {
  return done >= total ? 1.0 : static_cast<double>(done) / static_cast<double>(total);
}

inline double half_cosine(double progress) {
  return (1.0 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace detail

/// The rate decays from `lr` to `end_lr` over `steps` updates, as (1 - updates / steps)^power, and
/// then stays at `end_lr`.
struct PolynomialDecay {
  double lr;
  Index steps;
  double end_lr = 0.0;
  double power = 1.0;

  double operator()(Index updates) const {
    return end_lr + ((lr - end_lr) * std::pow(1.0 - detail::progress(updates, steps), power));
  }
};

/// The rate decays from `lr` to `end_lr` over `steps` updates along half a cosine, and then stays.
struct CosineDecay {
  double lr;
  Index steps;
  double end_lr = 0.0;

  double operator()(Index updates) const {
    return end_lr + ((lr - end_lr) * detail::half_cosine(detail::progress(updates, steps)));
  }
};

/// The rate rises linearly from `start_lr` to `lr` over `steps` updates. After that the schedule
/// `then` takes over, counting from 0. Without `then`, the rate stays at `lr`.
struct LinearWarmup {
  double lr;
  Index steps;
  double start_lr = 0.0;
  LrSchedule then{};

  double operator()(Index updates) const {
    if (updates >= steps && then) return then(updates - steps);
    return start_lr + ((lr - start_lr) * detail::progress(updates, steps));
  }
};

/// The rate rises from 0 over `warmup_steps`, stays at `lr`, and falls linearly to `end_lr` over
/// the last `decay_steps` of `total_steps`. A run can be extended as long as the decay has not
/// begun.
struct WarmupStableDecay {
  double lr;
  Index warmup_steps, decay_steps, total_steps;
  double end_lr = 0.0;

  double operator()(Index updates) const {
    if (updates < warmup_steps) return LinearWarmup{lr, warmup_steps}(updates);
    const Index decaying = updates - (total_steps - decay_steps);
    return decaying < 0 ? lr : PolynomialDecay{lr, decay_steps, end_lr}(decaying);
  }
};

/// These schedules reproduce DeepSpeed's learning rates. DeepSpeed's counter starts at -1, so the
/// first two updates both use the starting rate.
namespace deepspeed {

/// The warm-up phase that the three schedules below share.
struct Warmup {
  Index steps = 1000;  // 0 is no warm-up, which DeepSpeed refuses; 1 counts as 2
  bool logarithmic = true;

  Index length() const { return steps == 0 ? 0 : std::max<Index>(2, steps); }

  /// Returns how far the warm-up has come, from 0 to 1. `counter` must be below `length()`.
  double fraction(Index counter) const {
    if (counter < 0) return steps == 0 ? 1.0 : 0.0;
    return logarithmic ? std::log(counter + 1) / std::log(length())
                       : detail::progress(counter, length());
  }
};

/// The rate warms up from `min_lr` to `max_lr`, and then stays there.
struct WarmupLR {
  double min_lr = 0.0;
  double max_lr = 1e-3;
  Warmup warmup{};

  double operator()(Index updates) const {
    const Index i = updates - 1;
    return min_lr + ((max_lr - min_lr) * (i < warmup.length() ? warmup.fraction(i) : 1.0));
  }
};

/// The rate warms up to `max_lr`, and then falls linearly to `min_lr` at `total_steps`.
struct WarmupDecayLR {
  Index total_steps;
  double min_lr = 0.0;
  double max_lr = 1e-3;
  Warmup warmup{};

  double operator()(Index updates) const {
    const Index i = updates - 1;
    const Index w = warmup.length();
    const double fraction = i < w ? warmup.fraction(i)
                                  : detail::progress(std::max<Index>(0, total_steps - i),
                                                     std::max<Index>(1, total_steps - w));
    return min_lr + ((max_lr - min_lr) * fraction);
  }
};

/// The rate warms up to `lr`, and then decays along half a cosine. The two ratios give the first
/// and the last rate as fractions of `lr`.
struct WarmupCosineLR {
  double lr;
  Index total_steps;
  double warmup_min_ratio = 0.0;
  double cos_min_ratio = 1e-4;
  Warmup warmup{};

  double operator()(Index updates) const {
    const Index i = updates - 1;
    const Index w = warmup.length();
    if (i < 0) return lr * warmup.fraction(i);
    if (i < w) return lr * (warmup_min_ratio + ((1.0 - warmup_min_ratio) * warmup.fraction(i)));
    const double x = detail::progress(i - w + 1, std::max<Index>(1, total_steps - w));
    return lr * (cos_min_ratio + ((1.0 - cos_min_ratio) * detail::half_cosine(x)));
  }
};

}  // namespace deepspeed
}  // namespace zeropar
