#pragma once

// Each optimizer works on fp32 master weights p and state. Below, g is the unscaled, clipped
// gradient, t counts applied updates from 1, m and v are Adam's moments, and m' = m / (1 - beta1^t)
// and v' = v / (1 - beta2^t). `decay_filter` says which parameters decay (null: all), and the first
// of `groups` that matches a parameter wins.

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
  /// Without it, m and v take the place of m' and v', as in MindSpore's AdamWeightDecay.
  bool bias_correction = true;
};

}  // namespace detail

/// p -= lr * (m' / (sqrt(v') + epsilon) + weight_decay * p)
using AdamW = detail::BasicAdam<true>;
/// g += weight_decay * p, and then p -= lr * m' / (sqrt(v') + epsilon)
using Adam = detail::BasicAdam<false>;

/// u = m' / (sqrt(v') + epsilon) + weight_decay * p, and p -= lr * ratio * u. The ratio is |p| /
/// |u| over the whole tensor, however it is sharded, or 1 if either norm is 0.
struct Lamb {
  enum class BiasCorrection : std::uint8_t {
    moments,  // as above, and as in the paper and MindSpore
    rate,     // DeepSpeed: u has m and v, and lr is times sqrt(1 - beta2^t) / (1 - beta1^t)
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

/// As in PyTorch: g += weight_decay * p; b = momentum * b + (1 - dampening) * g, or g at first; and
/// p -= lr * b, or lr * (g + momentum * b) with `nesterov`. With no momentum it keeps no state.
struct Sgd {
  float lr = 1e-3F;
  float momentum = 0.0F;
  float dampening = 0.0F;
  bool nesterov = false;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
};

/// As torch.optim.Muon for `matrices`, and `AdamW` at the same rate for all else.
///
/// b = momentum * b + (1 - momentum) * g. The direction is b, or with `nesterov` the same mix of b
/// and g once more. Newton-Schulz steps turn it into a nearly orthogonal o, and p -= lr * (factor *
/// o + weight_decay * p). Each part of a fused weight is a matrix of its own.
struct Muon {
  /// The factor for a matrix [rows, columns].
  enum class Scaling : std::uint8_t {
    match_rms_adamw,  // 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay suit it
    original,         // sqrt(max(1, rows / columns))
  };

  float lr = 1e-3F;
  float momentum = 0.95F;
  bool nesterov = true;
  int steps = 5;
  Scaling scaling = Scaling::match_rms_adamw;
  // These three are AdamW's.
  double beta1 = 0.9;
  double beta2 = 0.999;
  float epsilon = 1e-8F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
  std::function<bool(const ParameterRecord&)> matrices = is_block_matrix;
  /// Of the Newton-Schulz steps: fp32 or bf16. By default it is fp32 only for weights in fp32.
  std::optional<DType> dtype{};
};

/// An element-wise rule of your own. It is a plain struct, copied to the device, with
///
///     static constexpr int states = 1;  // floats per element, up to 4, which start at zero
///     ZEROPAR_HOST_DEVICE void operator()(const UpdateStep&, float gradient, float& weight,
///                                         float* state) const;
///
/// With a `static constexpr const char* name`, a checkpoint's states load into no other rule.
template <class Rule>
struct CustomOptimizer {
  Rule rule{};
  float lr = 1e-3F;
  float weight_decay = 0.0F;
  DecayFilter decay_filter = is_matrix;
  std::vector<ParameterGroup> groups{};
};

/// For a choice at run time.
using AnyOptimizer = std::variant<AdamW, Adam, Lamb, Sgd, Muon>;

}  // namespace zeropar
