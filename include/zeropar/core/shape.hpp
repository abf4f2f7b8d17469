#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <string>

#include "zeropar/core/dtype.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar {

namespace detail {

/// Which dimensions of an activation count its samples and its positions. Ranks and micro-batches
/// hold different samples, and context parallelism splits the positions.
struct Roles {
  static constexpr int none = -1;

  int samples = 0, positions = 1;

  bool operator==(const Roles&) const = default;
};

inline constexpr Roles no_roles{Roles::none, Roles::none};

}  // namespace detail

/// The extents of a row-major tensor. A shape with no dimensions is a scalar's. A shape also
/// records which dimensions hold an activation's samples and positions; in a new shape they are 0
/// and 1.
class Shape {
 public:
  static constexpr int max_dims = 6;
  static constexpr Index max_elements = Index{1} << 48;

  Shape() = default;
  Shape(std::initializer_list<Index> extents) {
    for (const Index extent : extents) push_back(extent);
  }

  void push_back(Index extent) {
    detail::require(dims_ < max_dims, "a shape has at most ", max_dims, " dimensions");
    detail::require(extent >= 0, "a shape cannot have the negative extent ", extent);
    Index bound = extent > 0 ? extent : 1;  // zeros must not hide an overflow in a partial product
    for (int dim = 0; dim < dims_ && bound <= max_elements; ++dim) {
      if (__builtin_mul_overflow(bound, (*this)[dim] > 0 ? (*this)[dim] : 1, &bound)) {
        bound = max_elements + 1;
      }
    }
    detail::require(bound <= max_elements, "the shape ", *this, " times ", extent,
                    " exceeds the limit of 2^48 elements");
    extents_[static_cast<std::size_t>(dims_++)] = extent;
  }

  int dims() const { return dims_; }

  /// Returns `dim` counted from the start. A negative `dim` counts from the end.
  int resolve(int dim) const {
    detail::require(dim >= -dims_ && dim < dims_, "the shape ", *this, " has no dimension ", dim);
    return dim < 0 ? dim + dims_ : dim;
  }

  Index operator[](int dim) const { return extents_[static_cast<std::size_t>(resolve(dim))]; }

  Index elements() const { return product(0, dims_); }
  Index before(int dim) const { return product(0, resolve(dim)); }
  Index after(int dim) const { return product(resolve(dim) + 1, dims_); }

  /// Returns this shape with one extent replaced.
  Shape with(int dim, Index extent) const {
    const int replaced = resolve(dim);
    Shape result;
    for (int d = 0; d < dims_; ++d) result.push_back(d == replaced ? extent : (*this)[d]);
    return result.with(roles_);
  }

  /// Returns the dimensions of the samples and the positions. One that the shape lacks is `none`.
  detail::Roles roles() const {
    const auto present = [&](int dim) { return dim < dims_ ? dim : detail::Roles::none; };
    return {present(roles_.samples), present(roles_.positions)};
  }
  Shape with(detail::Roles roles) const {
    Shape result = *this;
    result.roles_ = roles;
    return result;
  }
  /// Returns whether this is the shape of a `Scalar` that sums over samples, so that a rank holds
  /// only its share of the total.
  bool is_share() const { return dims_ == 0 && roles_.samples == 0; }

  /// Compares only the extents, not the roles.
  bool operator==(const Shape& other) const {
    return dims_ == other.dims_ && extents_ == other.extents_;
  }

 private:
  Index product(int first, int last) const {
    Index result = 1;
    for (int d = first; d < last; ++d) result *= extents_[static_cast<std::size_t>(d)];
    return result;
  }

  std::array<Index, max_dims> extents_{};
  int dims_ = 0;
  detail::Roles roles_;
};

/// Formats the shape, as in "[2, 3]".
inline std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (int d = 0; d < shape.dims(); ++d) text += detail::concat(d > 0 ? ", " : "", shape[d]);
  return text + "]";
}

/// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

/// Splits `total` items into `parts` consecutive ranges, and returns range number `index`. The
/// first `total % parts` ranges have one more item.
constexpr Range share_of(Index total, Index parts, Index index) {
  const Index base = total / parts;
  const Index extra = total % parts;
  const Index begin = index * base + (index < extra ? index : extra);
  return {begin, begin + base + (index < extra ? 1 : 0)};
}

namespace detail {

ZEROPAR_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
ZEROPAR_HOST_DEVICE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr std::size_t to_size(Index n) { return static_cast<std::size_t>(n); }

/// Where the positions that a rank holds lie in the whole sequence: one run from `first`, and from
/// local position `split` on another, `jump` positions further.
struct PositionMap {
  Index first = 0;
  Index split = 0;
  Index jump = 0;

  ZEROPAR_HOST_DEVICE constexpr Index global(Index local) const {
    return first + local + (local >= split ? jump : 0);
  }

  /// -1 if it is none of the `held` positions.
  ZEROPAR_HOST_DEVICE constexpr Index local_of(Index position, Index held) const {
    const Index early = position - first;
    if (early >= 0 && early < split) return early;
    return early - jump >= split && early - jump < held ? early - jump : -1;
  }
};

/// Where a shard's elements lie in the whole tensor: runs of `run` elements, `stride` apart.
struct ShardMap {
  Index run = 1;
  Index stride = 1;
  Index offset = 0;

  ZEROPAR_HOST_DEVICE Index global(Index local) const {
    return (local / run * stride) + offset + (local % run);
  }

  /// -1 if another shard has it.
  ZEROPAR_HOST_DEVICE Index local_of(Index element) const {
    const Index within = (element % stride) - offset;
    return within >= 0 && within < run ? (element / stride * run) + within : -1;
  }

  /// Calls `visit(local, global, count)` for each stretch of `range` that is contiguous in both.
  template <class Visit>
  void for_each_run(Range range, Visit&& visit) const {
    for (Index local = range.begin; local < range.end;) {
      const Index run_end = run == stride ? range.end : (local / run + 1) * run;
      const Index count = (run_end < range.end ? run_end : range.end) - local;
      visit(local, global(local), count);
      local += count;
    }
  }
};

}  // namespace detail
}  // namespace zeropar
