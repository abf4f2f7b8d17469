#pragma once

// `map_rows` turns any function of full rows into a differentiable operation.

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/ops/operation.hpp"

namespace zeropar {
namespace detail::kernels {

/// What a row-wise function sees. Its lambdas take a vector of x, and in backward one of dy too.
template <Real T, class Across, bool Backward>
struct RowView {
  const Across& across;
  T* out;
  const T* x;
  const T* dy;
  Index columns;

  ZEROPAR_MATH float size() const { return static_cast<float>(columns); }
  ZEROPAR_MATH float sum(const auto& term) const {
    return across.sum([&](auto lanes) ZEROPAR_INLINE { return call(term, lanes); });
  }
  ZEROPAR_MATH float max(const auto& term) const {
    return across.max([&](auto lanes) ZEROPAR_INLINE { return call(term, lanes); });
  }
  ZEROPAR_MATH void write(const auto& value) const {
    across.each([&](auto lanes) ZEROPAR_INLINE { lanes.store(out, call(value, lanes)); });
  }

  ZEROPAR_MATH auto call(const auto& function, const auto& lanes) const {
    if constexpr (Backward) {
      return function(lanes.load(x), lanes.load(dy));
    } else {
      return function(lanes.load(x));
    }
  }
};

template <Real T, class Function, bool Backward>
struct MapRows : PerRow {
  using Element = T;
  T* out;
  const T* x;
  const T* dy;
  Index rows, columns;
  Function function;

  KernelCost cost() const { return passes<T>(rows * columns, 1 + kept_rows()); }
  std::uintptr_t addresses() const { return address_bits(out, x, dy); }
  static int kept_rows() { return Backward ? 2 : 1; }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index start = row * columns;
    const RowView<T, Across, Backward> view{across, out + start, across.keep(0, x + start),
                                            Backward ? across.keep(1, dy + start) : nullptr,
                                            columns};
    if constexpr (Backward) {
      function.backward(view);
    } else {
      function.forward(view);
    }
  }
};

}  // namespace detail::kernels

/// Calls `function.forward(row)` for each row of x[..., features], and `function.backward(row)` for
/// its gradient. Both may call `row.sum`, `row.max` and `row.size`, and must end with `row.write`.
/// The result has the placement of x, which must not be `Partial` or split on features.
template <class Function, Backend B, Real T, class P>
Tensor<B, T, P> map_rows(const Function& function, const Tensor<B, T, P>& x) {
  static_assert(
      !detail::is_one_of<P, Partial, Shard<feature>>,
      "zeropar: map_rows needs whole rows, but its input is Partial or split on features; "
      "redistribute<Replicate> it first");
  detail::require_whole_features(x, "map_rows");
  detail::require_unshared(x.context(), x.shape(), x.shape().resolve(feature), "map_rows");
  using Forward = detail::kernels::MapRows<T, Function, false>;
  using Backward = detail::kernels::MapRows<T, Function, true>;
  Context<B>& context = x.context();
  const Index rows = x.rows(), columns = x.columns();
  return operation<P>(
      x.shape(),
      [&](T* y, const T* from) {
        context.run(Forward{{}, y, from, nullptr, rows, columns, function});
      },
      [=, &context](const T* dy, const std::array<T*, 1>& dx, const T* from) {
        context.run(Backward{{}, dx[0], from, dy, rows, columns, function});
      },
      x);
}

}  // namespace zeropar
