#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "zeropar/nn/adapter_slot.hpp"
#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/affine.hpp"
#include "zeropar/ops/linear.hpp"
#include "zeropar/ops/slices.hpp"

namespace zeropar {

/// The options of a `Linear`, replicated or parallel.
struct LinearOptions {
  bool bias = false;
  /// The default is PyTorch's: uniform in [-1 / sqrt(in), 1 / sqrt(in)]. A bias starts at zero.
  std::optional<Init> init{};
  /// If set, the layer shares this weight, such as an embedding table, and declares no new one.
  Parameter tied_to{};
};

namespace detail {

/// The parameters of a linear layer, however they are placed.
class LinearParameters {
 public:
  using Settings = LinearOptions;

  Parameter weight() const { return weight_; }         // [out, in]
  Parameter bias() const { return bias_; }             // [out], or empty
  const Adapter& adapter() const { return adapter_; }  // empty without LoRA

 protected:
  template <class WeightPlacement, class BiasPlacement>
  LinearParameters(const Scope& scope, Index in, Index out, const LinearOptions& options,
                   WeightPlacement /*of_weight*/, BiasPlacement /*of_bias*/, Index segments = 1)
      : weight_(options.tied_to) {
    require(in > 0 && out > 0, scope.path(), ": a Linear needs positive sizes, but got ", in,
            " inputs and ", out, " outputs");
    const Shape shape{out, in};
    const std::optional<LoraOptions>& lora = scope.model().lora();
    const bool unties = lora && lora->tying == Tying::none && !scope.is_frozen();
    if (weight_ && !unties) {
      require(weight_->shape == shape && weight_->placement(Axis::tp) == WeightPlacement::placement,
              scope.path(), " needs a weight of ", shape, " placed ", WeightPlacement::placement,
              ", but is tied to ", weight_->name, ", which is ", weight_->shape, " placed ",
              weight_->placement(Axis::tp),
              "; a RowWise Embedding ties to a ColWise Linear, and a ColWise one to a RowWise one");
      scope.tie(weight_);
    } else {
      const Init init =
          options.init.value_or(Init::uniform(1.0F / std::sqrt(static_cast<float>(in))));
      weight_ = scope.parameter("weight", shape, init, WeightPlacement::placement, segments);
      weight_.record().parts = segments;
      weight_.record().of_linear = true;
    }
    if (options.bias)
      bias_ =
          scope.parameter("bias", {out}, Init::constant(0.0F), BiasPlacement::placement, segments);
    adapter_ = fill_adapter_slot(scope, weight_, bias_);
  }

  template <class X>
  X with_bias(const X& x) const {
    return bias_ ? add_bias(x, bias_) : x;
  }

 private:
  Parameter weight_, bias_;
  Adapter adapter_;
};

/// Splits each rank's features into `Parts` equal tensors.
template <std::size_t Parts, class X>
std::array<X, Parts> segments_of(const X& x) {
  const Index own = x.columns() / Index{Parts}, whole = x.shape()[feature] / Index{Parts};
  const auto part = [&](Index i) {
    return X(local_slice(x, x.shape().dims() - 1, {i * own, (i + 1) * own}, whole), "FusedLinear");
  };
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::array<X, Parts>{part(Index{I})...};
  }(std::make_index_sequence<Parts>{});
}

}  // namespace detail

/// A linear layer: y[..., out] = x[..., in] weight^T + bias. The weight is replicated on every tp
/// rank. The output has the placement of x, which must not be `Partial` or split on features.
/// Throws if x has the wrong size, or if a tied weight has the wrong shape or split.
class Linear : public detail::LinearParameters {
 public:
  static constexpr bool splits_output = false;

  Linear(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, out, options, Replicate{}, Replicate{}) {}

  template <Backend B, Real T, class P>
  Tensor<B, T, P> operator()(const Tensor<B, T, P>& x) const {
    if constexpr (std::is_same_v<P, Partial>) {
      return linear(x, weight());  // refused there; the bias would only repeat the error
    } else {
      return with_bias(linear(x, weight(), adapter()));
    }
  }
};

/// Computes `Parts` linear layers of one input, such as q, k and v, in one matrix product. The
/// weight is `[Parts * out, in]`, and the result is an array of `Parts` tensors [..., out].
template <std::size_t Parts>
class FusedLinear : public detail::LinearParameters {
 public:
  static constexpr bool splits_output = false;

  FusedLinear(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, Index{Parts} * out, options, Replicate{}, Replicate{},
                         Index{Parts}) {}

  template <Backend B, Real T, class P>
  std::array<Tensor<B, T, P>, Parts> operator()(const Tensor<B, T, P>& x) const {
    return detail::segments_of<Parts>(with_bias(linear(x, weight(), adapter())));
  }
};

namespace detail {

template <class Layer>
inline constexpr bool is_fused_linear = false;
template <std::size_t Parts>
inline constexpr bool is_fused_linear<FusedLinear<Parts>> = true;

}  // namespace detail
}  // namespace zeropar
