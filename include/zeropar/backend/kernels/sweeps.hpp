#pragma once

#include <tuple>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/math.hpp"

namespace zeropar::detail::kernels {

/// A kernel over `count` elements of dense arrays, which may differ in dtype. `arrays()` is a tuple
/// of them, an output first, and `operator()(lanes)` does one vector's worth on any back end. It
/// loads everything before it stores anything, so that an output may be an input.
template <class Kernel>
concept Sweeps = requires(const Kernel& kernel) {
  kernel.arrays();
  kernel.count;
};

/// A kernel may find in device memory that it has nothing to do.
template <Sweeps Kernel>
ZEROPAR_MATH bool is_idle([[maybe_unused]] const Kernel& kernel) {
  if constexpr (requires { kernel.changes_nothing(); }) {
    return kernel.changes_nothing();
  } else {
    return false;
  }
}

}  // namespace zeropar::detail::kernels
