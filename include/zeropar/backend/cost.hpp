#pragma once

#include <cstdint>

#include "zeropar/core/dtype.hpp"

namespace zeropar {
namespace detail {

/// Kinds of arithmetic that a processor does at different rates.
enum class Arithmetic : std::uint8_t {
  products16,
  products32,
  attention16,
  attention32,
  exponentials,
  products8
};

}  // namespace detail

/// A lower bound on a kernel's work. The planner gets it from `kernel.cost()`.
struct KernelCost {
  double bytes = 0.0;       // bytes read and written
  double operations = 0.0;  // a count of exponentials, unless `arithmetic` says otherwise
  detail::Arithmetic arithmetic = detail::Arithmetic::exponentials;
};

namespace detail {

/// A product that cannot overflow.
template <class... Counts>
double times(Counts... counts) {
  return (static_cast<double>(counts) * ...);
}

/// One pass over each of `arrays`, with so many exponentials for each element.
template <class T>
KernelCost passes(Index elements, Index arrays, int exponentials = 0) {
  return {times(elements, arrays, sizeof(T)), times(elements, exponentials)};
}

}  // namespace detail
}  // namespace zeropar
