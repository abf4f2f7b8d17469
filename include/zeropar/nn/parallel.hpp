#pragma once

#include <type_traits>

#include "zeropar/nn/embedding.hpp"
#include "zeropar/nn/linear.hpp"
#include "zeropar/tensor/redistribute.hpp"

namespace zeropar {

/// Splits the output features: a Linear's rows of weight[out, in], an Embedding's hidden size.
struct ColWise {};
/// Splits what is summed over: a Linear's input features, an Embedding's vocabulary.
struct RowWise {};

/// ColWise: return the whole output on every rank.
struct GatherOutput {};
/// RowWise Linear: take a whole input, and use this rank's slice of it.
struct SplitInput {};
/// RowWise: return the `Partial` sum, so that several can be added before one all-reduce.
struct PartialOutput {};

namespace detail {

template <class... Options>
struct ColWiseOutput {
  static_assert((std::is_same_v<Options, GatherOutput> && ...),
                "zeropar: the only option of a ColWise layer is GatherOutput; SplitInput and "
                "PartialOutput belong to RowWise");
  using Type = std::conditional_t<is_one_of<GatherOutput, Options...>, Replicate, Shard<feature>>;
};

template <class... Options>
using RowWiseOutput = std::conditional_t<is_one_of<PartialOutput, Options...>, Partial, Replicate>;

}  // namespace detail

/// `Layer` with its weights split over the tensor axis. It is constructed and called like `Layer`,
/// and gives the same numbers. Sizes need not divide evenly.
template <class Style, class Layer, class... Options>
class Parallel {
  static_assert(!std::is_same_v<Layer, Layer>,
                "zeropar: Parallel takes ColWise or RowWise, then Linear or Embedding, then "
                "options; leave other layers as they are");

 public:
  template <class... Arguments>
  explicit Parallel(const Arguments&... /*arguments*/) {}
};

template <class... Options>
class Parallel<ColWise, Linear, Options...> : public detail::LinearParameters {
  using Output = typename detail::ColWiseOutput<Options...>::Type;

 public:
  static constexpr bool splits_output = Output::placement.sharded();

  Parallel(const Scope& scope, Index in, Index out, const LinearOptions& options = {})
      : LinearParameters(scope, in, out, options, Shard<0>{}, Shard<0>{}) {}

  template <Backend B, Real T, class P>
  Tensor<B, T, Output> operator()(const Tensor<B, T, P>& x) const {
    static_assert(!std::is_same_v<P, Shard<feature>>,
                  "zeropar: a ColWise Linear needs whole features, but its input is split on them; "
                  "make this layer RowWise, or add GatherOutput to the layer before it");
    static_assert(!std::is_same_v<P, Partial>,
                  "zeropar: a Linear got a Partial input, which is only a part of a sum; "
                  "redistribute<Replicate> it first");
    const auto part = detail::multiply_by_weight<Shard<feature>>(redistribute<Fanout>(x), weight());
    return redistribute<Output>(with_bias(part));
  }
};

template <class... Options>
class Parallel<RowWise, Linear, Options...> : public detail::LinearParameters {
  static_assert((detail::is_one_of<Options, SplitInput, PartialOutput> && ...),
                "zeropar: the options of a RowWise Linear are SplitInput and PartialOutput; its "
                "output is already whole, so it needs no GatherOutput");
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
    constexpr bool splits = detail::is_one_of<SplitInput, Options...>;
    static_assert(!P::placement.whole() || splits,
                  "zeropar: a RowWise Linear needs an input that is split on features, but got a "
                  "whole one; put a ColWise layer before it, or add SplitInput");
    static_assert(P::placement.whole() || std::is_same_v<P, Shard<feature>>,
                  "zeropar: a RowWise Linear needs an input that is split on features, but got one "
                  "that is Partial or split elsewhere; redistribute<Shard<feature>> it first");
    auto part = detail::multiply_by_weight<Partial>(redistribute<Shard<feature>>(x), weight());
    if constexpr (Output::placement.summed()) {
      return part;
    } else {
      return with_bias(redistribute<Replicate>(part));
    }
  }
};

template <class... Options>
class Parallel<ColWise, Embedding, Options...> : public detail::EmbeddingParameters {
  using Output = typename detail::ColWiseOutput<Options...>::Type;

 public:
  static constexpr bool splits_output = Output::placement.sharded();

  Parallel(const Scope& scope, Index vocabulary, Index hidden, const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Shard<1>{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Output> operator()(const Ids<B, T>& ids) const {
    return redistribute<Output>(detail::look_up<Shard<feature>>(ids, weight(), padding_id()));
  }
};

template <class... Options>
class Parallel<RowWise, Embedding, Options...> : public detail::EmbeddingParameters {
  static_assert((std::is_same_v<Options, PartialOutput> && ...),
                "zeropar: the only option of a RowWise Embedding is PartialOutput; it takes whole "
                "ids and already gives a whole output");
  using Output = detail::RowWiseOutput<Options...>;

 public:
  static constexpr bool splits_output = false;

  Parallel(const Scope& scope, Index vocabulary, Index hidden, const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Shard<0>{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Output> operator()(const Ids<B, T>& ids) const {
    return redistribute<Output>(detail::look_up<Partial>(ids, weight(), padding_id()));
  }
};

}  // namespace zeropar
