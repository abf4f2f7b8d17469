#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "zeropar/core/dtype.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar {

/// The learning rate of an update, from the number of updates applied before it. Skipped steps do
/// not count. It is called ahead of time, so it must depend on nothing else.
using LrSchedule = std::function<double(Index updates)>;

namespace detail {

/// How far `done` is through `total`, up to 1.
inline double progress(Index done, Index total) {
  return done >= total ? 1.0 : static_cast<double>(done) / static_cast<double>(total);
}

inline double half_cosine(double progress) {
  return (1.0 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace detail

/// From `lr` to `end_lr` in `steps` updates, as (1 - progress)^power. Then it stays there.
struct PolynomialDecay {
  double lr;
  Index steps;
  double end_lr = 0.0;
  double power = 1.0;

  double operator()(Index updates) const {
    return end_lr + ((lr - end_lr) * std::pow(1.0 - detail::progress(updates, steps), power));
  }
};

/// The same along half a cosine.
struct CosineDecay {
  double lr;
  Index steps;
  double end_lr = 0.0;

  double operator()(Index updates) const {
    return end_lr + ((lr - end_lr) * detail::half_cosine(detail::progress(updates, steps)));
  }
};

/// From `start_lr` towards `lr` in `steps` updates. Then `then` begins at its own 0, or else the
/// rate stays at `lr`.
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

/// Rises from 0 in `warmup_steps`, stays at `lr`, and falls in a straight line to `end_lr` over the
/// last `decay_steps` of `total_steps`. A run can be made longer until that decay has begun.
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

/// The rates that DeepSpeed's schedules apply. Their counter starts at -1, so the first two updates
/// both have the starting rate.
namespace deepspeed {

/// The start of all three.
struct Warmup {
  Index steps = 1000;  // 0 is no warm-up, which DeepSpeed refuses; 1 counts as 2
  bool logarithmic = true;

  Index length() const { return steps == 0 ? 0 : std::max<Index>(2, steps); }

  /// `counter` is below `length()`.
  double fraction(Index counter) const {
    if (counter < 0) return steps == 0 ? 1.0 : 0.0;
    return logarithmic ? std::log(counter + 1) / std::log(length())
                       : detail::progress(counter, length());
  }
};

/// From `min_lr` to `max_lr`, where it stays.
struct WarmupLR {
  double min_lr = 0.0;
  double max_lr = 1e-3;
  Warmup warmup{};

  double operator()(Index updates) const {
    const Index i = updates - 1;
    return min_lr + ((max_lr - min_lr) * (i < warmup.length() ? warmup.fraction(i) : 1.0));
  }
};

/// The warm-up, then a straight line down until `total_steps`.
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

/// The warm-up, then half a cosine. The two ratios are of `lr`.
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
