#pragma once

#include <cmath>

#include "zeropar/core/dtype.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar {

/// The options of loss scaling, which multiplies the loss so that small gradients do not underflow
/// in fp16. The defaults, and the steps at which the scale changes, are DeepSpeed's.
struct LossScale {
  float initial = 65536.0F;
  bool dynamic = true;
  Index window = 1000;  // the scale grows after this many steps with no overflow
  /// The scale shrinks once this many overflows have occurred since it last grew, and at every
  /// overflow after that.
  int hysteresis = 2;
  bool consecutive_hysteresis = false;  // a step with no overflow restarts that count
  float factor = 2.0F;
  float minimum = 1.0F;
  bool grows_late = true;  // grows one step after the window, as DeepSpeed does since 0.17.1
};

/// Returns a loss scale that never changes. A step that overflows is still skipped.
inline LossScale fixed_loss_scale(float scale) { return {.initial = scale, .dynamic = false}; }

namespace detail {

inline void validate(const LossScale& scale) {
  require(std::isfinite(scale.initial) && scale.initial > 0.0F,
          "LossScale: the scale must be finite and positive, not ", scale.initial);
  if (!scale.dynamic) return;
  require(scale.window >= 1 && scale.hysteresis >= 1,
          "LossScale: window and hysteresis must be at least 1, not ", scale.window, " and ",
          scale.hysteresis);
  require(std::isfinite(scale.factor) && scale.factor > 1.0F,
          "LossScale: factor must be above 1, not ", scale.factor);
  require(scale.minimum > 0.0F && scale.minimum <= scale.initial,
          "LossScale: minimum must be positive and at most the first scale of ", scale.initial,
          ", not ", scale.minimum);
}

}  // namespace detail
}  // namespace zeropar
