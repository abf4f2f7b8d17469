#pragma once

#include <cmath>
#include <optional>
#include <type_traits>

#include "zeropar/nn/parallel.hpp"
#include "zeropar/ops/convolution.hpp"

namespace zeropar {

/// A height and a width. A single number sets both.
struct Extents2d {
  Index height, width;

  Extents2d(Index both) : height(both), width(both) {}
  Extents2d(Index down, Index across) : height(down), width(across) {}
};

/// The options of a convolution, replicated or parallel. `Extent` is `Index` for `Conv1d`, and
/// `Extents2d` for `Conv2d`.
template <class Extent>
struct ConvOptions {
  Extent kernel = 1;
  Extent stride = 1;
  Extent padding = 0;  // zeros at both ends
  bool bias = false;
  /// The default is PyTorch's: uniform in [-1 / sqrt(fan_in), 1 / sqrt(fan_in)]. A bias starts at
  /// zero.
  std::optional<Init> init{};
};

namespace detail {

/// The parameters of a convolution, however they are placed.
template <class Extent>
class ConvParameters {
 public:
  using Settings = ConvOptions<Extent>;

  Parameter weight() const { return weight_; }  // [out, in, (height,) width], as in PyTorch
  Parameter bias() const { return bias_; }      // [out], or empty

 protected:
  ConvParameters(const Scope& scope, Index in, Index out, const Settings& options,
                 Placement of_weight, Placement of_bias)
      : steps_{pair_of(options.stride, 1), pair_of(options.padding, 0)} {
    const std::array<Index, 2> kernel = pair_of(options.kernel, 1);
    constexpr Index limit = Index{1} << 24;
    for (std::size_t d = 0; d < 2; ++d) {
      require(in > 0 && out > 0 && kernel[d] > 0 && steps_.stride[d] > 0 &&
                  steps_.padding[d] >= 0 && steps_.stride[d] <= limit && steps_.padding[d] <= limit,
              scope.path(),
              ": a convolution needs positive sizes, and a stride and a padding of at ",
              "most 2^24, but got ", in, " inputs, ", out, " outputs, a kernel of ", kernel[d],
              ", a stride of ", steps_.stride[d], " and a padding of ", steps_.padding[d]);
    }
    const Shape shape = std::is_same_v<Extent, Index> ? Shape{out, in, kernel[1]}
                                                      : Shape{out, in, kernel[0], kernel[1]};
    const float bound = 1.0F / std::sqrt(static_cast<float>(shape.after(0)));
    weight_ =
        scope.parameter("weight", shape, options.init.value_or(Init::uniform(bound)), of_weight, 1);
    if (options.bias) bias_ = scope.parameter("bias", {out}, Init::constant(0.0F), of_bias, 1);
    scope.compare_across_ranks("stride", Shape{steps_.stride[0], steps_.stride[1]});
    scope.compare_across_ranks("padding", Shape{steps_.padding[0], steps_.padding[1]});
  }

  template <class Out, Backend B, Real T, class P>
  Tensor<B, T, Out> convolve(const Tensor<B, T, P>& x) const {
    return {convolved(x, weight_, steps_, Out::placement), "a convolution"};
  }

  template <class X>
  X with_bias(const X& x) const {
    return bias_ ? add_bias(x, bias_) : x;
  }

 private:
  static std::array<Index, 2> pair_of(Index across, Index down) { return {down, across}; }
  static std::array<Index, 2> pair_of(Extents2d both, Index /*down*/) {
    return {both.height, both.width};
  }

  WindowSteps steps_;
  Parameter weight_, bias_;
};

}  // namespace detail

/// A convolution as in PyTorch, but with the channels in the last dimension, where other layers
/// have their features. The weight is replicated on every tp rank. Throws under context
/// parallelism.
template <class Extent>
class Conv : public detail::ConvParameters<Extent> {
 public:
  static constexpr bool splits_output = false;
  static constexpr bool is_convolution = true;

  Conv(const Scope& scope, Index in, Index out, const ConvOptions<Extent>& options)
      : Conv::ConvParameters(scope, in, out, options, Replicate::placement, Replicate::placement) {}

  template <Backend B, Real T, class P>
  Tensor<B, T, P> operator()(const Tensor<B, T, P>& x) const {
    static_assert(detail::is_one_of<P, Replicate, Fanout, Shard<0>>,
                  "zeropar: a replicated convolution needs whole samples, but its input is Partial "
                  "or split; make the layer RowWise, or redistribute<Replicate> its input");
    return this->with_bias(this->template convolve<P>(x));
  }
};

/// Maps [batch, length, in] to [batch, length', out].
using Conv1d = Conv<Index>;
/// Maps [batch, height, width, in] to [batch, height', width', out].
using Conv2d = Conv<Extents2d>;

/// Each rank computes its share of the output channels from the whole input.
template <class Extent, class... Options>
class Parallel<ColWise, Conv<Extent>, Options...> : public detail::ConvParameters<Extent> {
  using Output = typename detail::ColWiseOutput<Options...>::Type;

 public:
  static constexpr bool splits_output = std::is_same_v<Output, Shard<feature>>;

  Parallel(const Scope& scope, Index in, Index out, const ConvOptions<Extent>& options)
      : Parallel::ConvParameters(scope, in, out, options, Shard<0>::placement,
                                 Shard<0>::placement) {}

  template <Backend B, Real T, class P>
  Tensor<B, T, Output> operator()(const Tensor<B, T, P>& x) const {
    static_assert(
        !detail::is_one_of<P, Shard<feature>, Partial>,
        "zeropar: a ColWise convolution needs whole channels, but its input is Partial or "
        "split on them; make this layer RowWise, or redistribute<Replicate> its input");
    return redistribute<Output>(
        this->with_bias(this->template convolve<Shard<feature>>(redistribute<Fanout>(x))));
  }
};

/// Each rank takes its share of the input channels, and the results are summed over the ranks.
template <class Extent, class... Options>
class Parallel<RowWise, Conv<Extent>, Options...> : public detail::ConvParameters<Extent> {
  static_assert((detail::is_one_of<Options, SplitInput, PartialOutput, ScatterSequence> && ...),
                "zeropar: the options of a RowWise convolution are SplitInput, PartialOutput and "
                "ScatterSequence");
  using Output = detail::RowWiseOutput<Options...>;

 public:
  static constexpr bool splits_output = false;

  Parallel(const Scope& scope, Index in, Index out, const ConvOptions<Extent>& options)
      : Parallel::ConvParameters(scope, in, out, options, Shard<1>::placement,
                                 Replicate::placement) {
    detail::require(!options.bias || !Output::placement.summed(), scope.path(),
                    ": a layer with PartialOutput cannot have a bias, which every rank would add; "
                    "use add_bias after the sum");
  }

  template <Backend B, Real T, class P>
  Tensor<B, T, Output> operator()(const Tensor<B, T, P>& x) const {
    static_assert(std::is_same_v<P, Shard<feature>> ||
                      (P::placement.whole() && detail::is_one_of<SplitInput, Options...>),
                  "zeropar: a RowWise convolution needs an input that is split on channels; put a "
                  "ColWise layer before it, or add SplitInput");
    const auto part = this->template convolve<Partial>(redistribute<Shard<feature>>(x));
    if constexpr (Output::placement.summed()) {
      return part;
    } else {
      return this->with_bias(redistribute<Output>(part));
    }
  }
};

}  // namespace zeropar
