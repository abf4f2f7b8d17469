#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include "zeropar/core/error.hpp"

namespace zeropar {

/// How a tensor lies across one mesh axis, as a value.
struct Placement {
  enum class Kind : std::uint8_t { replicate, shard, partial, fanout, stage };

  Kind kind = Kind::replicate;
  int dim = 0;  // of a shard, where negative counts from the end; or the pipeline stage

  /// The one table that every backward collective follows from.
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

/// The name of its type, for messages.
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

/// The named dimensions of an activation [batch, seq, ..., feature].
inline constexpr int seq = 1;
inline constexpr int feature = -1;

/// The same value on every rank, used in the same way.
struct Replicate {
  static constexpr Placement placement{Placement::Kind::replicate};
};

/// Split on `Dim`. When the ranks do not divide the extent, the first ones hold one more.
template <int Dim>
struct Shard {
  static constexpr Placement placement{Placement::Kind::shard, Dim};
};

/// The value is the sum of what the ranks hold.
struct Partial {
  static constexpr Placement placement{Placement::Kind::partial};
};

/// The same value on every rank, feeding different work on each, so its gradient is `Partial`.
struct Fanout {
  static constexpr Placement placement{Placement::Kind::fanout};
};

/// `Replicate`, a `Shard`, `Partial` or `Fanout`.
template <class P>
concept PlacementTag = std::same_as<decltype(P::placement), const Placement>;

namespace detail {

template <class T, class... Candidates>
inline constexpr bool is_one_of = (std::is_same_v<T, Candidates> || ...);

}  // namespace detail
}  // namespace zeropar
