#pragma once

// These tags are the styles and options of `Parallel` and `Rule`.

#include <type_traits>

#include "zeropar/tensor/placement.hpp"

namespace zeropar {

// ---- Styles that split weights

/// Column parallelism splits the output features: the rows of a Linear's weight[out, in], or an
/// Embedding's hidden size.
struct ColWise {};
/// Row parallelism splits the dimension that is summed over: a Linear's input features, or an
/// Embedding's vocabulary.
struct RowWise {};

// ---- Their options

/// With this option, a `ColWise` or `SequenceWise` layer returns the full output on every rank.
struct GatherOutput {};
/// With this option, a `RowWise` layer takes a replicated input and uses this rank's slice of it.
struct SplitInput {};
/// With this option, a `RowWise` layer returns its `Partial` sum, so that you can add several of
/// them before one all-reduce.
struct PartialOutput {};

// ---- Sequence parallelism: styles of any layer. The last three are also options of the above.

/// Splits the layer's inputs along the sequence.
struct SequenceWise {};
/// Splits the layer's inputs along the sequence, and gathers its output.
struct SequenceEnable {};
/// Splits the layer's output along the sequence. After `RowWise`, that takes one reduce-scatter.
struct ScatterSequence {};
/// Gathers the layer's inputs, so that every rank has the full sequence.
struct GatherSequence {};
/// Gathers the layer's inputs, and splits its output along the sequence.
struct SequenceDisable {};

namespace detail {

/// A rule whose pattern ends in ".weight" or ".bias" adds one of these options. The layer's other
/// parameter then stays replicated.
struct OnlyWeight {};
struct OnlyBias {};

template <class Tag>
inline constexpr bool is_sequence_option =
    is_one_of<Tag, ScatterSequence, GatherSequence, SequenceDisable>;

template <class Tag>
inline constexpr bool is_sequence_style =
    is_sequence_option<Tag> || is_one_of<Tag, SequenceWise, SequenceEnable>;

/// The placements that some tags ask for, with `Otherwise` where they do not say.
template <class Otherwise, class... Tags>
struct AskedPlacements {
  template <class... Wanted>
  static constexpr bool any = (is_one_of<Wanted, Tags...> || ...);

  static constexpr bool splits_input = any<SequenceWise, SequenceEnable>;
  static constexpr bool gathers_input = any<GatherSequence, SequenceDisable>;
  static constexpr bool splits_output = any<ScatterSequence, SequenceDisable>;
  static constexpr bool gathers_output = any<GatherOutput, SequenceEnable>;
  static_assert(splits_input + gathers_input <= 1 &&
                    splits_output + gathers_output + any<PartialOutput> <= 1,
                "zeropar: these styles and options ask for two placements of one input or output; "
                "keep one");

  using Input = std::conditional_t<splits_input, Shard<seq>,
                                   std::conditional_t<gathers_input, Replicate, Otherwise>>;
  using Output = std::conditional_t<
      splits_output, Shard<seq>,
      std::conditional_t<gathers_output, Replicate,
                         std::conditional_t<any<PartialOutput>, Partial, Otherwise>>>;
};

}  // namespace detail
}  // namespace zeropar
