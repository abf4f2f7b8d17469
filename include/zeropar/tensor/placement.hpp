#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include "zeropar/core/error.hpp"

namespace zeropar {

/// Describes at run time how a tensor is distributed over one mesh axis. `Replicate`, `Shard`,
/// `Partial` and `Fanout` describe the same as types.
struct Placement {
  enum class Kind : std::uint8_t { replicate, shard, partial, fanout, stage };

  Kind kind = Kind::replicate;
  int dim = 0;  // of a shard, where negative counts from the end; or the pipeline stage

  /// Returns the placement of the tensor's gradient. Every backward collective follows from this.
  constexpr Placement gradient() const {
    switch (kind) {
      case Kind::partial: return {Kind::replicate};
      case Kind::fanout: return {Kind::partial};
      default: return *this;
    }
  }

  /// Whether every rank holds the complete value.
  constexpr bool whole() const { return kind == Kind::replicate || kind == Kind::fanout; }
  constexpr bool sharded() const { return kind == Kind::shard; }
  constexpr bool summed() const { return kind == Kind::partial; }

  bool operator==(const Placement&) const = default;
};

/// Returns the placement's name, such as "Shard<1>".
inline std::string to_string(Placement placement) {
  switch (placement.kind) {
    case Placement::Kind::replicate: return "Replicate";
    case Placement::Kind::partial: return "Partial";
    case Placement::Kind::fanout: return "Fanout";
    case Placement::Kind::stage: return detail::concat("Stage<", placement.dim, ">");
    case Placement::Kind::shard: break;
  }
  return detail::concat("Shard<", placement.dim, ">");
}

/// `seq` and `feature` name two dimensions of an activation [batch, seq, ..., feature].
inline constexpr int seq = 1;
inline constexpr int feature = -1;

/// Every rank holds the full value and uses it in the same way, so the gradient is replicated too.
struct Replicate {
  static constexpr Placement placement{Placement::Kind::replicate};
};

/// Each rank holds one slice of dimension `Dim`. If the slices cannot be equal, the first ranks
/// hold one more entry.
template <int Dim>
struct Shard {
  static constexpr Placement placement{Placement::Kind::shard, Dim};
};

/// The value is the sum of what the ranks hold.
struct Partial {
  static constexpr Placement placement{Placement::Kind::partial};
};

/// Every rank holds the full value but uses it for different work, so the gradient is `Partial`.
/// The input of a column-parallel layer is an example.
struct Fanout {
  static constexpr Placement placement{Placement::Kind::fanout};
};

/// Matches the placement types: `Replicate`, `Shard<Dim>`, `Partial` and `Fanout`.
template <class P>
concept PlacementTag = std::same_as<decltype(P::placement), const Placement>;

namespace detail {

template <class T, class... Candidates>
inline constexpr bool is_one_of = (std::is_same_v<T, Candidates> || ...);

}  // namespace detail
}  // namespace zeropar
