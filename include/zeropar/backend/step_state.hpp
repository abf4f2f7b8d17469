#pragma once

// The scalars of a step. They live in device memory, so the host never waits to decide anything.

#include <cmath>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/loss_scale.hpp"
#include "zeropar/core/dtype.hpp"

namespace zeropar::detail::kernels {

inline constexpr int max_loss_terms = 8;
inline constexpr int max_statistic_terms = 16;
inline constexpr int max_clip_sets = 8;  // of gradients that are clipped by one norm
inline constexpr int rate_window = 256;

/// The two sides of a weighted mean.
struct Tally {
  float sum, weight;
};

/// A digest of the statistics' names, in numbers so small that their sums over ranks are exact.
struct NameDigest {
  float low, high;
};

/// Sums over the micro-batches of a step, and then over ranks. All floats, cleared for each step.
struct StepTotals {
  float weights[max_loss_terms];
  // One all-reduce carries all that follows.
  Tally statistics[max_statistic_terms];
  NameDigest names;
  float sums[max_loss_terms];
  // The gradients' |g|^order, or their maximum. Only a sum joins that all-reduce.
  float norm_parts[max_clip_sets];
};

struct StepState {
  Index applied_updates;
  Index attempted_steps;  // skipped ones too
  Index first_sample;     // where this rank's rows start in the step's global batch
  float loss;
  Tally terms[max_loss_terms];  // their sums include the coefficients
  Tally statistics[max_statistic_terms];
  int names_differ;  // between the ranks' statistics

  // Of the last step.
  float learning_rate;
  float gradient_norm;
  float clip_factors[max_clip_sets];
  float loss_scale;
  float inverse_bias1;  // 1 / (1 - beta1^t)
  float inverse_bias2;  // 1 / sqrt(1 - beta2^t)
  int skipped;
  int scale_exhausted;  // it overflowed at the least scale that is allowed
  Index steps_stuck;    // skipped in a row, not counting those that a lower scale may cure

  // For the next one.
  float next_loss_scale;
  int overflows_tolerated;
  Index clean_steps;
};

/// The learning rates of the updates from `first` on. With `count` 1, of all updates.
struct RateTable {
  Index first, count;
  float rates[rate_window];
};

ZEROPAR_HOST_DEVICE inline void advance_scale(const LossScale& rule, StepState& state) {
  float& scale = state.next_loss_scale;
  state.scale_exhausted = 0;
  if (!rule.dynamic) return;
  if (state.skipped != 0) {
    state.clean_steps = 0;
    if (state.overflows_tolerated + 1 < rule.hysteresis) {
      ++state.overflows_tolerated;
      return;
    }
    state.scale_exhausted = scale <= rule.minimum ? 1 : 0;
    scale = fmaxf(scale / rule.factor, rule.minimum);
    return;
  }
  const Index counted = ++state.clean_steps - (rule.grows_late ? 1 : 0);
  const bool grows = counted > 0 && counted % rule.window == 0;
  if (grows && scale * rule.factor <= 3.4e38F) scale *= rule.factor;
  if (grows || rule.consecutive_hysteresis) state.overflows_tolerated = 0;
}

/// A kernel that is one thread's work and brings its own code: `operator()`.
struct Serial {
  static KernelCost cost() { return {}; }
};

/// seed = scale * coefficient / total_weight: the gradient of the scaled loss for a term's sum.
struct SeedLoss : Serial {
  float* seed;
  const float* total_weight;
  float coefficient;
  const StepState* state;

  ZEROPAR_HOST_DEVICE void operator()() const {
    *seed = *total_weight != 0.0F ? coefficient / *total_weight * state->next_loss_scale : 0.0F;
  }
};

/// For a step whose micro-batches come one by one, so that its weight is known only at the end.
/// Gradients are divided by a nominal weight meanwhile. Cleared for each step.
struct RunningWeights {
  float pass[max_loss_terms];      // of this micro-batch, over all ranks
  float divisors[max_loss_terms];  // of its terms' sums
  float nominal;
  float own_factor;  // of the gradient of this rank's mean
  float correction;  // of all gradients so far
};

/// Takes in `pass`. The first micro-batch that has any weight is taken as typical. One correction
/// serves one term, so only a step of one micro-batch may have more.
struct WeighPass : Serial {
  RunningWeights* running;
  StepTotals* totals;
  float expected_passes;
  float own_weight;

  ZEROPAR_HOST_DEVICE void operator()() const {
    RunningWeights& r = *running;
    if (r.nominal == 0.0F) r.nominal = r.pass[0] * expected_passes;
    for (int t = 0; t < max_loss_terms; ++t) {
      totals->weights[t] += r.pass[t];
      r.divisors[t] = t == 0 ? r.nominal : r.pass[t];
    }
    r.own_factor = r.nominal != 0.0F ? own_weight / r.nominal : 0.0F;
    r.correction = r.nominal != 0.0F ? r.nominal / totals->weights[0] : 1.0F;
  }
};

/// A statistic's factor, or its value.
struct HostNumber {
  float value;
  int present;
};

/// tally += (factor * sum, weight). With no `sum`, `factor` is the mean itself.
struct AddToTally : Serial {
  Tally* tally;
  const float* sum;
  const float* weight;
  HostNumber factor;
  const HostNumber* refreshed = nullptr;  // in its place, in a step that is replayed

  ZEROPAR_HOST_DEVICE void operator()() const {
    const HostNumber number = refreshed != nullptr ? *refreshed : factor;
    if (number.present == 0) return;
    if (sum == nullptr && *weight == 0.0F) return;  // the mean of nothing may be NaN
    tally->sum += number.value * (sum != nullptr ? *sum : *weight);
    tally->weight += *weight;
  }
};

/// loss = sum over terms of coefficient * sum / weight. A term of weight zero adds nothing.
struct FinishLoss : Serial {
  StepState* state;
  const StepTotals* totals;
  int terms;
  float coefficients[max_loss_terms];
  NameDigest names{};  // what `totals` has if all ranks named what this one did

  ZEROPAR_HOST_DEVICE void operator()() const {
    float loss = 0.0F;
    for (int t = 0; t < max_loss_terms; ++t) {
      const Tally term =
          t < terms ? Tally{coefficients[t] * totals->sums[t], totals->weights[t]} : Tally{};
      if (term.weight != 0.0F) loss += term.sum / term.weight;
      state->terms[t] = term;
    }
    state->loss = loss;
    for (int s = 0; s < max_statistic_terms; ++s) state->statistics[s] = totals->statistics[s];
    state->names_differ =
        totals->names.low != names.low || totals->names.high != names.high ? 1 : 0;
  }
};

/// Finds `first_sample` from the numbers of samples of the data-parallel ranks before this one.
struct LocateSamples : Serial {
  StepState* state;
  const float* counts;
  int ranks_before;

  ZEROPAR_HOST_DEVICE void operator()() const {
    state->first_sample = 0;
    for (int r = 0; r < ranks_before; ++r) state->first_sample += static_cast<Index>(counts[r]);
  }
};

/// Unlike `fmaxf`, it keeps a NaN.
ZEROPAR_HOST_DEVICE inline float larger(float a, float b) { return a > b || a != a ? a : b; }

/// largest[max_clip_sets] = the maximum over the rows of parts[ranks, max_clip_sets].
struct LargestParts : Serial {
  float* largest;
  const float* parts;
  int ranks;

  ZEROPAR_HOST_DEVICE void operator()() const {
    for (int i = 0; i < ranks * max_clip_sets; ++i) {
      largest[i % max_clip_sets] = larger(parts[i], largest[i % max_clip_sets]);
    }
  }
};

/// Turns each clip set's largest unscaled gradient into what its scaled gradients are divided by.
struct ChooseNormUnits : Serial {
  float* units;
  const StepState* state;

  ZEROPAR_HOST_DEVICE void operator()() const {
    for (int set = 0; set < max_clip_sets; ++set) {
      units[set] = larger(units[set] * state->next_loss_scale, 1e-30F);
    }
  }
};

/// Decides the update: skipped if a norm is not finite, else clipped and counted. Then it moves the
/// loss scale on.
struct PlanUpdate : Serial {
  StepState* state;
  const StepTotals* totals;
  const RateTable* rates;
  float limits[max_clip_sets];  // 0 is off
  float order;                  // of the norm; at 2 the parts still hold the loss scale
  double beta1, beta2;
  LossScale scale;
  const float* units = nullptr;  // by clip set: what the parts divided by, if not the loss scale

  ZEROPAR_HOST_DEVICE void operator()() const {
    state->loss_scale = state->next_loss_scale;
    float largest_unit = 0.0F;
    for (int set = 0; set < max_clip_sets; ++set) largest_unit = larger(unit_of(set), largest_unit);
    float all = 0.0F;
    for (int set = 0; set < max_clip_sets; ++set) {
      const float part = totals->norm_parts[set];
      const float weight = units != nullptr ? powf(unit_of(set) / largest_unit, order) : 1.0F;
      all = order > 3.4e38F ? larger(part, all) : all + (part * weight);
      const float norm = norm_of(part) * unit_of(set);
      state->clip_factors[set] =
          limits[set] > 0.0F ? fminf(1.0F, limits[set] / (norm + 1e-6F)) : 1.0F;
    }
    state->gradient_norm = norm_of(all) * largest_unit;
    state->learning_rate =
        rates->rates[rates->count > 1 ? state->applied_updates - rates->first : 0];
    state->skipped = state->gradient_norm <= 3.4e38F ? 0 : 1;
    ++state->attempted_steps;
    const bool curable = scale.dynamic && state->loss_scale > scale.minimum;
    state->steps_stuck = state->skipped != 0 && !curable ? state->steps_stuck + 1 : 0;
    advance_scale(scale, *state);
    if (state->skipped != 0) return;
    const auto t = static_cast<double>(++state->applied_updates);
    state->inverse_bias1 = static_cast<float>(1.0 / (1.0 - pow(beta1, t)));
    state->inverse_bias2 = static_cast<float>(1.0 / sqrt(1.0 - pow(beta2, t)));
  }

  ZEROPAR_HOST_DEVICE float unit_of(int set) const {
    return units != nullptr ? units[set] / state->loss_scale : 1.0F;
  }

  ZEROPAR_HOST_DEVICE float norm_of(float part) const {
    if (order == 2.0F) return sqrtf(part) / state->loss_scale;
    return order > 3.4e38F ? part : powf(part, 1.0F / order);
  }
};

}  // namespace zeropar::detail::kernels
