#pragma once

// The one table of which placements each kind of operation takes, and what it gives.

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "zeropar/tensor/placement.hpp"

namespace zeropar::detail::placing {

enum class Misfit : std::uint8_t {
  none,
  sum,
  product,
  partial,
  differing,
  matmul,
  flattened_shard,
};

struct Ruling {
  Placement gives{};
  Misfit misfit = Misfit::none;
};

/// Numbers, parameters and batch fields have no placement of their own; for them `adapts` is true.
struct Operand {
  Placement placement{};
  bool adapts = false;

  /// Whether each tp rank may use the operand in a computation that differs between the ranks.
  constexpr bool fans_out() const { return adapts || placement == Fanout::placement; }
};

enum class Combination : std::uint8_t {
  sum,       // is linear in all operands together
  product,   // is linear in each operand
  quotient,  // is linear in the first operand
  function,  // is not linear
};

/// All operands must have the same placement, except that one which fans out may be combined with a
/// `Shard`, or may scale a `Partial`.
constexpr Ruling elementwise(Combination kind, std::initializer_list<Operand> operands) {
  const auto rank = [](const Operand& x) {
    return x.placement.summed() ? 3 : x.placement.sharded() ? 2 : x.adapts ? 0 : 1;
  };
  const Operand* lead =
      std::max_element(operands.begin(), operands.end(),
                       [&](const Operand& a, const Operand& b) { return rank(a) < rank(b); });
  const Placement gives = lead->placement;
  const Misfit differs = kind == Combination::sum        ? Misfit::sum
                         : kind == Combination::function ? Misfit::differing
                                                         : Misfit::product;
  if (gives.summed() && (kind == Combination::function ||
                         (kind == Combination::quotient && lead != operands.begin())))
    return {gives, Misfit::partial};
  for (const Operand& x : operands) {
    const bool is_alike = !x.adapts && x.placement == gives;
    const bool fits = !gives.summed() ? is_alike || x.adapts || (gives.sharded() && x.fans_out())
                      : kind == Combination::sum ? is_alike
                                                 : &x == lead || x.fans_out();
    if (!fits) return {gives, differs};
  }
  return {gives};
}

/// a[..., m, k] times b[..., k, n]
constexpr Ruling matmul(Operand a, Operand b) {
  const Placement left = a.placement, right = b.placement;
  const bool left_splits_k = left == Shard<-1>::placement;
  const bool right_splits_k = right == Shard<-2>::placement;
  if (left_splits_k || right_splits_k) {
    const bool agree = (left_splits_k || a.fans_out()) && (right_splits_k || b.fans_out());
    return {Partial::placement, agree ? Misfit::none : Misfit::matmul};
  }
  const Ruling ruling = elementwise(Combination::product, {a, b});
  return {ruling.gives, ruling.misfit == Misfit::none ? Misfit::none : Misfit::matmul};
}

/// Where a split lies once `removed` dimensions from `dim` on have become `inserted` ones. A split
/// among them goes to the first. Of two dimensions that count from opposite ends, the one that
/// counts from the start is taken to come first.
constexpr Placement after_splice(Placement x, int dim, int removed, int inserted) {
  if (!x.sharded() || (x.dim < 0) != (dim < 0)) return x;
  const int growth = inserted - removed;
  if (x.dim < 0) return {x.kind, x.dim <= dim ? x.dim - growth : x.dim};
  return {x.kind, x.dim >= dim + removed ? x.dim + growth : x.dim};
}

constexpr Ruling flatten(Placement x, int dim) {
  const bool splits_inner = x.sharded() && x.dim == dim + 1;
  return {after_splice(x, dim, 2, 1), splits_inner ? Misfit::flattened_shard : Misfit::none};
}

constexpr Ruling unsqueeze(Placement x, int dim) { return {after_splice(x, dim, 0, 1)}; }

constexpr Placement transpose(Placement x, int a, int b) {
  return x.sharded() && (x.dim == a || x.dim == b) ? Placement{x.kind, a + b - x.dim} : x;
}

/// The rule for a reduction over a dimension known at compile time. Over the split dimension, a
/// linear reduction gives `Partial`, and any other communicates and gives `Replicate`.
constexpr Ruling reduce(Placement x, int dim, bool is_linear) {
  if (x.summed() && !is_linear) return {x, Misfit::partial};
  if (x.sharded() && x.dim == dim) return {is_linear ? Partial::placement : Replicate::placement};
  return {after_splice(x, dim, 1, 0)};
}

/// The rule for a dimension known only at run time, which is assumed to be the split one.
constexpr Ruling reduce(Placement x, bool is_linear) { return reduce(x, x.dim, is_linear); }

template <Placement::Kind Kind, int Dim>
using TagOf = std::conditional_t<
    Kind == Placement::Kind::shard, Shard<Dim>,
    std::conditional_t<Kind == Placement::Kind::partial, Partial,
                       std::conditional_t<Kind == Placement::Kind::fanout, Fanout, Replicate>>>;

template <Misfit Found>
constexpr void refuse() {
  static_assert(Found != Misfit::sum,
                "zeropar: the two sides of a sum have different placements; redistribute one of "
                "them, or end a ColWise layer with GatherOutput or a RowWise layer. A whole tensor "
                "joins a Shard as redistribute<Fanout>. The same holds for concatenate");
  static_assert(Found != Misfit::product,
                "zeropar: the two sides of a product need one placement, which is not Partial; "
                "redistribute them first. A whole tensor scales a Shard or a Partial as "
                "redistribute<Fanout>");
  static_assert(Found != Misfit::partial,
                "zeropar: an operation that is not linear got a Partial input, and a function of a "
                "part of a sum is not a part of the result; redistribute<Replicate> it first");
  static_assert(
      Found != Misfit::differing,
      "zeropar: the operands of an element-wise function have different placements; give "
      "their layers the same style, or redistribute them. A whole tensor joins a Shard as "
      "redistribute<Fanout>");
  static_assert(
      Found != Misfit::matmul,
      "zeropar: matmul takes two whole operands of one placement, two that are split on "
      "the same batch dimension, a Shard<-1> with a Shard<-2>, or anything with a Fanout; "
      "redistribute them first. After a transpose, check that it counted its dimensions from the "
      "same end as the split, as transpose<-3, -2> does for heads");
  static_assert(
      Found != Misfit::flattened_shard,
      "zeropar: flatten would interleave the shards of its inner dimension; transpose the "
      "split dimension to the front of the two, or redistribute first");
}

}  // namespace zeropar::detail::placing

namespace zeropar::detail {

template <Placement P>
using TagOf = placing::TagOf<P.kind, P.dim>;

}  // namespace zeropar::detail
