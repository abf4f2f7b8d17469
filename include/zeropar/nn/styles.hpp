#pragma once

// The tags that `Parallel` and `Rule` take.

#include <type_traits>

#include "zeropar/tensor/placement.hpp"

namespace zeropar {

// ---- Styles that split weights

/// Splits the output features: a Linear's rows of weight[out, in], an Embedding's hidden size.
struct ColWise {};
/// Splits what is summed over: a Linear's input features, an Embedding's vocabulary.
struct RowWise {};

// ---- Their options

/// ColWise or SequenceWise: return the whole output on every rank.
struct GatherOutput {};
/// RowWise Linear: take a whole input, and use this rank's slice of it.
struct SplitInput {};
/// RowWise: return the `Partial` sum, so that several can be added before one all-reduce.
struct PartialOutput {};

// ---- Sequence parallelism: styles of any layer. The last three are also options of the above.

/// Split the inputs on the sequence.
struct SequenceWise {};
/// Split the inputs on the sequence, and gather the output.
struct SequenceEnable {};
/// Split the output on the sequence. After RowWise, that is one reduce-scatter.
struct ScatterSequence {};
/// Gather the inputs.
struct GatherSequence {};
/// Gather the inputs, and split the output on the sequence.
struct SequenceDisable {};

namespace detail {

/// What a rule for one tensor adds: the layer's other tensor stays whole.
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
