#pragma once

#include <type_traits>

#include "zeropar/nn/embedding.hpp"
#include "zeropar/nn/linear.hpp"
#include "zeropar/nn/rms_norm.hpp"
#include "zeropar/nn/sequence_parallel.hpp"

namespace zeropar {
namespace detail {

template <class... Options>
struct ColWiseOutput {
  static_assert(
      ((is_one_of<Options, GatherOutput, OnlyWeight, OnlyBias> || is_sequence_option<Options>) &&
       ...),
      "zeropar: the options of a ColWise layer are GatherOutput, ScatterSequence, "
      "GatherSequence and SequenceDisable; SplitInput and PartialOutput belong to RowWise");
  using Type = typename AskedPlacements<Shard<feature>, Options...>::Output;
};

template <class P>
constexpr void check_colwise_input() {
  static_assert(!std::is_same_v<P, Shard<feature>>,
                "zeropar: a ColWise Linear needs whole features, but its input is split on them; "
                "make this layer RowWise, or add GatherOutput to the layer before it");
  static_assert(!std::is_same_v<P, Partial>,
                "zeropar: a Linear got a Partial input, which is only a part of a sum; "
                "redistribute<Replicate> it first");
}

template <class... Options>
using RowWiseOutput = typename AskedPlacements<Replicate, Options...>::Output;

}  // namespace detail

/// The tensor-parallel form of `Layer`. It is constructed and called like `Layer`, and computes the
/// same function. Sizes need not divide evenly.
///
/// `ColWise` takes an input with unsplit features, or ids, and returns `Shard<feature>`. `RowWise`
/// takes `Shard<feature>` or ids, and returns `Replicate`. styles.hpp lists the options.
template <class Style, class Layer, class... Options>
class Parallel {
  static_assert(!std::is_same_v<Layer, Layer>,
                "zeropar: Parallel takes ColWise or RowWise, then Linear or Embedding, then "
                "options. It also takes Conv1d and Conv2d; or a sequence style, then any layer");

 public:
  template <class... Arguments>
  explicit Parallel(const Arguments&... /*arguments*/) {}
};

template <class Style, class Layer, class... Options>
  requires detail::is_sequence_style<Style>
class Parallel<Style, Layer, Options...>
    : public detail::SequenceParallel<Layer, Style, Options...> {
 public:
  using detail::SequenceParallel<Layer, Style, Options...>::SequenceParallel;
};

template <class... Options>
class Parallel<ColWise, Linear, Options...> : public detail::LinearParameters {
  static constexpr bool splits_weight = !detail::is_one_of<detail::OnlyBias, Options...>;
  static constexpr bool splits_bias = !detail::is_one_of<detail::OnlyWeight, Options...>;
  using Output = typename detail::ColWiseOutput<Options...>::Type;

 public:
  static constexpr bool splits_output = std::is_same_v<Output, Shard<feature>>;

  Parallel(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, out, options,
                         std::conditional_t<splits_weight, Shard<0>, Replicate>{},
                         std::conditional_t<splits_bias, Shard<0>, Replicate>{}) {}

  template <Backend B, Real T, class P>
  Tensor<B, T, Output> operator()(const Tensor<B, T, P>& x) const {
    detail::check_colwise_input<P>();
    if constexpr (splits_weight) {
      const auto part =
          detail::multiply_by_weight<Shard<feature>>(redistribute<Fanout>(x), weight(), adapter());
      return redistribute<Output>(with_bias(part));
    } else {
      return redistribute<Output>(with_bias(linear(x, weight(), adapter())));
    }
  }
};

/// Each part is split separately, so that every rank holds a share of q, of k and of v.
template <std::size_t Parts, class... Options>
class Parallel<ColWise, FusedLinear<Parts>, Options...> : public detail::LinearParameters {
  static_assert(sizeof...(Options) == 0, "zeropar: a ColWise FusedLinear takes no options");

 public:
  static constexpr bool splits_output = true;

  Parallel(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, Index{Parts} * out, options, Shard<0>{}, Shard<0>{},
                         Index{Parts}) {
    const Mesh& mesh = scope.mesh();
    detail::require(out % mesh.tp == 0, scope.path(), ": parts of ", out,
                    " outputs cannot be split evenly over tp=", mesh.tp, "; use the mesh ",
                    mesh.narrowed(Axis::tp, [&](int tp) { return out % tp == 0; }));
    detail::require(!options.tied_to, scope.path(), ": a ColWise FusedLinear cannot be tied");
  }

  template <Backend B, Real T, class P>
  std::array<Tensor<B, T, Shard<feature>>, Parts> operator()(const Tensor<B, T, P>& x) const {
    detail::check_colwise_input<P>();
    return detail::segments_of<Parts>(with_bias(
        detail::multiply_by_weight<Shard<feature>>(redistribute<Fanout>(x), weight(), adapter())));
  }
};

template <class... Options>
class Parallel<RowWise, Linear, Options...> : public detail::LinearParameters {
  static_assert(((detail::is_one_of<Options, SplitInput, PartialOutput, detail::OnlyWeight> ||
                  detail::is_sequence_option<Options>) &&
                 ...),
                "zeropar: the options of a RowWise Linear are SplitInput, PartialOutput and the "
                "sequence options; its output is already whole, and its bias is never split");
  using Output = detail::RowWiseOutput<Options...>;

 public:
  static constexpr bool splits_output = false;

  Parallel(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, out, options, Shard<1>{}, Replicate{}) {
    detail::require(!options.bias || !Output::placement.summed(), scope.path(),
                    ": a layer with PartialOutput cannot have a bias, which every rank would add; "
                    "use add_bias after the sum");
  }

  template <Backend B, Real T, class P>
  Tensor<B, T, Output> operator()(const Tensor<B, T, P>& x) const {
    constexpr bool gathers = detail::AskedPlacements<void, Options...>::gathers_input;
    constexpr bool splits = detail::is_one_of<SplitInput, Options...>;
    static_assert(!P::placement.whole() || splits,
                  "zeropar: a RowWise Linear needs an input that is split on features, but got a "
                  "whole one; put a ColWise layer before it, or add SplitInput");
    static_assert(P::placement.whole() || std::is_same_v<P, Shard<feature>> ||
                      (gathers && std::is_same_v<P, Shard<seq>>),
                  "zeropar: a RowWise Linear needs an input that is split on features, but got one "
                  "that is Partial or split elsewhere; redistribute<Shard<feature>> it first. "
                  "To keep a split with no collective, give dimensions as template arguments that "
                  "count from the end, as in mean<-2>(x) and transpose<-3, -2>(x)");
    auto part =
        detail::multiply_by_weight<Partial>(redistribute<Shard<feature>>(x), weight(), adapter());
    if constexpr (Output::placement.summed()) {
      return part;
    } else {
      return with_bias(redistribute<Output>(part));
    }
  }
};

template <class... Options>
class Parallel<ColWise, Embedding, Options...> : public detail::EmbeddingParameters {
  using Output = typename detail::ColWiseOutput<Options...>::Type;

 public:
  static constexpr bool splits_output = std::is_same_v<Output, Shard<feature>>;

  Parallel(const Scope& scope, Index vocabulary, Index hidden, const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Shard<1>{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Output> operator()(const Ids<B, T>& ids) const {
    return at_table(ids.context(), [&] {
      return redistribute<Output>(
          detail::look_up<Shard<feature>>(ids, weight(), padding_id(), adapter()));
    });
  }
};

template <class... Options>
class Parallel<RowWise, Embedding, Options...> : public detail::EmbeddingParameters {
  static_assert(
      (detail::is_one_of<Options, PartialOutput, ScatterSequence, detail::OnlyWeight> && ...),
      "zeropar: the options of a RowWise Embedding are PartialOutput and ScatterSequence; "
      "it takes whole ids and already gives a whole output");
  using Output = detail::RowWiseOutput<Options...>;

 public:
  static constexpr bool splits_output = false;

  Parallel(const Scope& scope, Index vocabulary, Index hidden, const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Shard<0>{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Output> operator()(const Ids<B, T>& ids) const {
    return at_table(ids.context(), [&] {
      return redistribute<Output>(detail::look_up<Partial>(ids, weight(), padding_id(), adapter()));
    });
  }
};

/// A `ColWise` norm stores its weight split over tp, and gathers it for each use.
template <class... Options>
class Parallel<ColWise, RmsNorm, Options...> : public RmsNorm {
  static_assert((std::is_same_v<Options, detail::OnlyWeight> && ...),
                "zeropar: a ColWise norm takes no options");

 public:
  Parallel(const Scope& scope, Index size, float epsilon = default_epsilon,
           NormGain gain = NormGain::weight)
      : RmsNorm(scope, size, epsilon, gain, Shard<0>{}) {}
};

}  // namespace zeropar
