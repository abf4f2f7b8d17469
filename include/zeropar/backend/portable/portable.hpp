#pragma once

// Portable kernels contain their own code, so that one source runs on every back end. Such a kernel
// is a struct of arguments, as in kernels.hpp, that derives from `PerItem` or `PerRow`.

#include <cstdint>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/math.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar {

/// The base class of a kernel that runs on every back end. The kernel is a plain struct with
/// `items()` and a `ZEROPAR_HOST_DEVICE operator()(item)`. That operator runs once for each item
/// below `items()`, in any order; a GPU uses one thread per item.
struct PerItem {
  /// The number of items in one task on a CPU.
  static constexpr Index grain = 1024;
};

namespace detail::kernels {

/// `operator()(row, across)` runs for each of `rows`: on a GPU in a block each, and on a CPU in
/// vectors. It and its lambdas must be ZEROPAR_INLINE, and a GPU's threads must all make the same
/// calls of `across`:
///
///   each(body)            body(lanes) for all `columns`
///   sum(term), max(term)  of term(lanes) over them
///   leads()               true in the one thread that is to write the row's scalars
///   keep(slot, array)     a row to read again, without going to a GPU's memory if it is short;
///                         `kept_rows()` then gives the number of slots
///
/// `lanes.load(row)` and `lanes.store(row, values)` move fp32 vectors. `Element` is the narrowest
/// type that they meet, and `addresses()` is `address_bits` of their arrays.
struct PerRow {};

/// `scan(item, team)` runs for each item: on a GPU in a block, and elsewhere in a team of one. All
/// members must make the same calls of `team.count(flag)`.
struct Scans : PerItem {
  /// Of the flags that are set.
  struct Count {
    std::int32_t before, all;  // among the earlier members, and in the whole team
  };

  struct Alone {
    static constexpr Index size = 1;

    ZEROPAR_HOST_DEVICE static Index member() { return 0; }
    ZEROPAR_HOST_DEVICE static Count count(bool flag) { return {0, flag ? 1 : 0}; }
  };
};

template <class... Ts>
std::uintptr_t address_bits(const Ts*... arrays) {
  return (reinterpret_cast<std::uintptr_t>(arrays) | ...);
}

}  // namespace detail::kernels
}  // namespace zeropar
