#pragma once

// Each optimizer updates fp32 master weights p. In the formulas below, g is the unscaled, clipped
// gradient, and t counts the applied updates from 1. m and v are Adam's moments. Their
// bias-corrected values are m' = m / (1 - beta1^t) and v' = v / (1 - beta2^t).
//
// `decay_filter` chooses the parameters that get weight decay; if it is null, all do. A parameter
// takes its settings from the first of `groups` that matches it.

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "zeropar/optim/groups.hpp"

namespace zeropar {
namespace detail {

template <bool DecoupledDecay>
struct BasicAdam {
  float lr = 1e-3F;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float epsilon = 1e-8F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
  /// If false, m and v are used in place of m' and v', as in MindSpore's AdamWeightDecay.
  bool bias_correction = true;
};

}  // namespace detail

/// Adam with decoupled weight decay: p -= lr * (m' / (sqrt(v') + epsilon) + weight_decay * p).
using AdamW = detail::BasicAdam<true>;
/// Adam with L2 regularisation: g += weight_decay * p, then p -= lr * m' / (sqrt(v') + epsilon).
using Adam = detail::BasicAdam<false>;

/// LAMB computes u = m' / (sqrt(v') + epsilon) + weight_decay * p, and then p -= lr * ratio * u.
/// The trust ratio is `|p| / |u|` over the full tensor, however it is sharded, or 1 if either norm
/// is 0.
struct Lamb {
  enum class BiasCorrection : std::uint8_t {
    moments,  // as above, and as in the paper and MindSpore
    rate,     // DeepSpeed: u uses m and v, and lr is scaled by sqrt(1 - beta2^t) / (1 - beta1^t)
    none,
  };

  float lr = 1e-3F;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float epsilon = 1e-6F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
  BiasCorrection bias_correction = BiasCorrection::moments;
  float min_ratio = 0.0F;
  float max_ratio = std::numeric_limits<float>::infinity();
};

/// SGD as in PyTorch. It keeps no state if `momentum` is 0.
///
///     g += weight_decay * p
///     b = momentum * b + (1 - dampening) * g  (b = g in the first update)
///     p -= lr * b                             (with `nesterov`: p -= lr * (g + momentum * b))
struct Sgd {
  float lr = 1e-3F;
  float momentum = 0.0F;
  float dampening = 0.0F;
  bool nesterov = false;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
};

/// Updates the parameters that `matrices` selects as torch.optim.Muon does, and all others with
/// `AdamW` at the same learning rate.
///
/// The momentum buffer is b = momentum * b + (1 - momentum) * g. The direction is b, or
/// `momentum * b + (1 - momentum) * g` with `nesterov`. Newton-Schulz iterations turn the direction
/// into a nearly orthogonal matrix o, and then `p -= lr * (factor * o + weight_decay * p)`. Each
/// part of a fused weight is treated as a separate matrix.
struct Muon {
  /// Chooses `factor` for a matrix [rows, columns].
  enum class Scaling : std::uint8_t {
    match_rms_adamw,  // 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay suit it
    original,         // sqrt(max(1, rows / columns))
  };

  float lr = 1e-3F;
  float momentum = 0.95F;
  bool nesterov = true;
  int steps = 5;
  Scaling scaling = Scaling::match_rms_adamw;
  // The next three apply to the parameters that AdamW updates.
  double beta1 = 0.9;
  double beta2 = 0.999;
  float epsilon = 1e-8F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
  std::function<bool(const ParameterRecord&)> matrices = is_block_matrix;
  /// The dtype of the Newton-Schulz iterations: fp32 or bf16. The default is fp32 for fp32 weights,
  /// and bf16 otherwise.
  std::optional<DType> dtype{};
};

/// An optimizer with your own element-wise update rule. `Rule` is a plain struct that is copied to
/// the device, and has these members:
///
///     static constexpr int states = 1;  // floats per element, up to 4, which start at zero
///     ZEROPAR_HOST_DEVICE void operator()(const UpdateStep&, float gradient, float& weight,
///                                         float* state) const;
///
/// If `Rule` also has a `static constexpr const char* name`, the state that it saves in a
/// checkpoint cannot be loaded into a rule with another name.
template <class Rule>
struct CustomOptimizer {
  Rule rule{};
  float lr = 1e-3F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
};

/// Holds any built-in optimizer, for a program that chooses one at run time.
using AnyOptimizer = std::variant<AdamW, Adam, Lamb, Sgd, Muon>;

}  // namespace zeropar
