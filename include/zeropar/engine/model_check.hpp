#pragma once

// `check_model` tests a model and its loss on the CPU in fp32. It compares gradients with finite
// differences, and parallel layouts with a run on one rank.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "zeropar/comm/launch.hpp"
#include "zeropar/engine/engine.hpp"

namespace zeropar {

/// A parallel layout that `check_model` compares with a run on one rank.
struct CheckedLayout {
  Mesh mesh{};
  int zero_stage = 0;
  int micro_batches = 1;
  /// `seed`, `lora` and `frozen` are ignored here; they come from `CheckOptions::engine`.
  EngineOptions options{};
};

/// The options of `check_model`.
struct CheckOptions {
  std::vector<CheckedLayout> layouts{};
  /// Glob patterns of parameters whose gradient is not meant to match finite differences, such as
  /// those behind `stop_gradient`. They are compared only between layouts.
  std::vector<std::string> not_differentiated{};
  /// The options of the reference run on one rank.
  EngineOptions engine{};
};

namespace detail {

inline double length_of(const HostTensor<float>& x) {
  double squares = 0.0;
  for (const float value : x) squares += double{value} * double{value};
  return std::sqrt(squares);
}

struct LossAndGradients {
  float loss = 0.0F;
  std::vector<std::pair<std::string, HostTensor<float>>> gradients{};  // in the model's order
};

/// An engine with a learning rate of 0, whose steps all draw the same dropout masks.
class CheckedEngine {
 public:
  CheckedEngine(ShardedModel<Cpu>& model, std::function<StepReport()> step)
      : model_(model),
        training_(StateAccess::of(model)),
        first_(training_.read_step_state()),
        step_(std::move(step)) {}

  LossAndGradients measure() {
    LossAndGradients result{loss()};
    for (const ParameterRecord& record : model_.parameters()) {
      if (record.trainable) result.gradients.emplace_back(record.name, training_.gradient(record));
    }
    return result;
  }

  /// Compares the gradient with finite differences in two directions: the gradient's own signs, and
  /// random signs. Returns a description of the mismatch, or an empty string.
  std::string slope_fault(const std::string& name, const HostTensor<float>& gradient, float at) {
    const HostTensor<float> weights = model_.weights(name);
    std::string fault;
    for (const bool is_random : {false, true}) {
      HostTensor<float> signs(gradient.shape());
      double predicted = 0.0;
      for (Index i = 0; i < signs.size(); ++i) {
        const bool heads = (philox(1, hash_name(name), static_cast<std::uint64_t>(i)).x & 1U) != 0;
        signs[i] = (is_random ? heads : gradient[i] >= 0.0F) ? 1.0F : -1.0F;
        predicted += double{signs[i] * gradient[i]};
      }
      const double scale = std::max(std::abs(predicted), length_of(gradient));
      if (fault.empty()) fault = compare_slope(name, weights, signs, predicted, scale, at);
    }
    model_.assign(name, weights);
    return fault;
  }

 private:
  float loss() {
    training_.together([&] { training_.resume(first_, training_.noise_seed()); });
    return step_().loss();
  }

  /// Large steps suffer from curvature and kinks, and small ones from rounding. So the step shrinks
  /// until the slopes agree within 1%, or until rounding could hide an error of that size. It
  /// shrinks further while the forward and backward differences disagree, as they do when a step
  /// sends a token to another expert.
  std::string compare_slope(const std::string& name, const HostTensor<float>& weights,
                            const HostTensor<float>& signs, double predicted, double scale,
                            float at) {
    const auto loss_after = [&](float step) {
      HostTensor<float> shifted = weights;
      for (Index i = 0; i < shifted.size(); ++i) shifted[i] += step * signs[i];
      model_.assign(name, shifted);
      return double{loss()};
    };
    double measured = 0.0;
    for (int halvings = 6; halvings <= 20; halvings += 2) {
      const float step = std::ldexp(1.0F, -halvings);
      const double rounding = 4.0 * FLT_EPSILON * std::abs(double{at}) / double{step};
      const double ahead = (loss_after(step) - double{at}) / double{step};
      const double behind = (double{at} - loss_after(-step)) / double{step};
      measured = (ahead + behind) / 2;
      const double error = std::abs(measured - predicted);
      if (error <= (0.01 * scale) + rounding) return {};
      const bool jumps = std::abs(ahead - behind) > (error / 2) + (2 * rounding);
      if (halvings >= 10 && rounding > 0.01 * scale && !jumps) break;
    }
    return concat("it predicts a slope of ", static_cast<float>(predicted), ", but the loss has ",
                  static_cast<float>(measured));
  }

  ShardedModel<Cpu>& model_;
  TrainingState<Cpu>& training_;
  kernels::StepState first_;
  std::function<StepReport()> step_;
};

/// A wrong derivative spoils every layer before it, so the last name says where to look.
inline void require_no_fault(const LossAndGradients& of, const std::string& against,
                             const std::function<std::string(std::size_t)>& fault_of) {
  std::string first, last;
  for (std::size_t i = 0; i < of.gradients.size(); ++i) {
    const std::string fault = fault_of(i);
    if (fault.empty()) continue;
    const std::string& name = of.gradients[i].first;
    (first.empty() ? first : last) =
        first.empty() ? concat("the gradient of ", name, " differs from ", against, ": ", fault)
                      : concat(". Others differ too, up to ", name,
                               "; check the operations that follow it in the forward pass");
  }
  require(first.empty(), "check_model: ", first, last);
}

/// The tolerances are those that the library promises in fp32.
inline void require_like_one_rank(const LossAndGradients& found, const LossAndGradients& reference,
                                  const CheckedLayout& layout) {
  const std::string against =
      concat("that of one rank, under ", layout.mesh, " with ZeRO-", layout.zero_stage, " and ",
             layout.micro_batches, " micro-batches");
  double all = 0.0;
  for (const auto& entry : reference.gradients) all = std::hypot(all, length_of(entry.second));
  require_no_fault(reference, against, [&](std::size_t i) -> std::string {
    HostTensor<float> gap = found.gradients[i].second;
    const HostTensor<float>& expected = reference.gradients[i].second;
    for (Index e = 0; e < gap.size(); ++e) gap[e] -= expected[e];
    if (length_of(gap) <= (1e-5 * length_of(expected)) + (1e-7 * all)) return {};
    return concat("they are ", static_cast<float>(length_of(gap)), " apart, at a norm of ",
                  static_cast<float>(length_of(expected)));
  });
  require(std::abs(found.loss - reference.loss) <= 1e-4F * std::abs(reference.loss),
          "check_model: the loss differs from ", against, ": it is ", found.loss, ", not ",
          reference.loss);
}

/// `with_engine(layout, use)` calls `use` on every rank of that layout.
using UseOfEngine = std::function<void(Rank<Cpu>&, CheckedEngine&)>;
inline void check_engines(
    const CheckOptions& options,
    const std::function<void(const CheckedLayout&, const UseOfEngine&)>& with_engine) {
  LossAndGradients reference;
  with_engine({.options = options.engine}, [&](Rank<Cpu>& /*rank*/, CheckedEngine& engine) {
    reference = engine.measure();
    require(std::isfinite(reference.loss), "check_model: the loss is ", reference.loss);
    require(std::any_of(reference.gradients.begin(), reference.gradients.end(),
                        [](const auto& entry) { return length_of(entry.second) != 0.0; }),
            "check_model: every gradient is zero, so the batch shows nothing");
    require_no_fault(reference, "finite differences", [&](std::size_t i) -> std::string {
      const auto& [name, gradient] = reference.gradients[i];
      if (matches_any(options.not_differentiated, name)) return {};
      return engine.slope_fault(name, gradient, reference.loss);
    });
  });
  for (CheckedLayout layout : options.layouts) {
    layout.options.seed = options.engine.seed;
    layout.options.lora = options.engine.lora;
    layout.options.frozen = options.engine.frozen;
    LossAndGradients found;
    with_engine(layout, [&](Rank<Cpu>& rank, CheckedEngine& engine) {
      LossAndGradients own = engine.measure();
      if (rank.index() == 0) found = std::move(own);
    });
    require_like_one_rank(found, reference, layout);
  }
}

}  // namespace detail

/// Checks `Model(scope, arguments...)` and `loss` on one global batch, at the initial weights. It
/// compares each parameter's gradient with finite differences, and each of `options.layouts` with a
/// run on one rank. Throws on a mismatch, and names the first parameter that differs.
///
/// It launches its own CPU ranks and runs about ten steps per parameter, so give it a small model.
template <class Model, class TheBatch, class LossFunction, class... Arguments>
void check_model(const TheBatch& batch, const LossFunction& loss, const CheckOptions& options,
                 const Arguments&... arguments) {
  detail::check_engines(options, [&](const CheckedLayout& layout, const detail::UseOfEngine& use) {
    EngineOptions settings = layout.options;
    settings.zero_stage = layout.zero_stage;
    settings.micro_batches = layout.micro_batches;
    launch<Cpu>(layout.mesh, {.threads = 1}, [&](Rank<Cpu>& rank) {
      auto engine = parallelize<Policy<Zero<dynamic>, Accumulate<dynamic>>, Model>(
          rank, AdamW{.lr = 0.0F}, settings, arguments...);
      const TheBatch mine = own_rows(rank, batch);
      detail::CheckedEngine checked(engine, [&] { return engine.step(mine, loss); });
      use(rank, checked);
    });
  });
}

}  // namespace zeropar
