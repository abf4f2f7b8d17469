#pragma once

// Kernels along contiguous rows, of which a tp rank may hold only a part.

#include <cfloat>

#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// y[row] = scale * the sum of the row, or its largest element, which keeps a NaN.
template <Real T>
struct ReduceRows : PerRow {
  using Element = T;
  T* y;
  const T* x;
  Index rows, columns;
  bool largest;
  float scale = 1.0F;

  KernelCost cost() const { return passes<T>(rows * (columns + 1), 1); }
  std::uintptr_t addresses() const { return address_bits(x); }
  int kept_rows() const { return largest ? 1 : 0; }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const T* own = largest ? across.keep(0, x + (row * columns)) : x + (row * columns);
    const auto element = [&](auto lanes) ZEROPAR_INLINE { return lanes.load(own); };
    const auto nans = [&](auto lanes) ZEROPAR_INLINE {
      const auto value = element(lanes);
      return where(equal(value, value), 0.0F, value);
    };
    float result = largest ? across.max(element) : across.sum(element) * scale;
    if (largest) result += across.sum(nans);
    if (across.leads()) y[row] = from_float<T>(result);
  }
};

/// Of a row or a part of one. The maximum is finite, so that an empty part adds nothing.
struct Exponentials {
  float max;
  float sum;  // of exp(x - max)
};

/// Each output may be null. With `parts`, which is [part_count, rows], the row's totals come from
/// there and not from `x`. It may run in place.
template <Real T>
struct SoftmaxRows : PerRow {
  using Element = T;
  const T* x;
  Index rows, columns;
  T* y = nullptr;
  bool logarithm = false;      // whether y is that of the softmax
  const T* factors = nullptr;  // [rows], of the softmax
  T* log_sum_exp = nullptr;    // [rows]
  Exponentials* totals = nullptr;
  const Exponentials* parts = nullptr;
  Index part_count = 0;

  KernelCost cost() const {
    const int reads = parts == nullptr ? 1 : 0, writes = y != nullptr ? 1 : 0;
    return passes<T>(rows * columns, (reads | writes) + writes, reads + writes);
  }
  std::uintptr_t addresses() const { return address_bits(x, y); }
  int kept_rows() const { return parts == nullptr ? 1 : 0; }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const T* own = parts == nullptr ? across.keep(0, x + (row * columns)) : x + (row * columns);
    const Exponentials all = parts == nullptr ? measure(own, across) : joined(row);
    const float log_sum = logf(all.sum);
    if (across.leads() && totals != nullptr) totals[row] = all;
    if (across.leads() && log_sum_exp != nullptr)
      log_sum_exp[row] = from_float<T>(all.max + log_sum);
    if (y == nullptr) return;
    const float factor = (factors != nullptr ? to_float(factors[row]) : 1.0F) / all.sum;
    across.each([&](auto lanes) ZEROPAR_INLINE {
      const auto shifted = lanes.load(own) - all.max;
      lanes.store(y + (row * columns),
                  logarithm ? shifted - log_sum : exponential(shifted) * factor);
    });
  }

 private:
  template <class Across>
  ZEROPAR_MATH static Exponentials measure(const T* own, const Across& across) {
    const auto element = [&](auto lanes) ZEROPAR_INLINE { return lanes.load(own); };
    const float max = fmaxf(across.max(element), -FLT_MAX);
    return {max, across.sum([&](auto lanes)
                                ZEROPAR_INLINE { return exponential(element(lanes) - max); })};
  }

  ZEROPAR_MATH Exponentials joined(Index row) const {
    Exponentials all{-FLT_MAX, 0.0F};
    for (Index p = 0; p < part_count; ++p) all.max = fmaxf(all.max, parts[(p * rows) + row].max);
    for (Index p = 0; p < part_count; ++p) {
      const Exponentials part = parts[(p * rows) + row];
      all.sum += part.sum * expf(part.max - all.max);
    }
    return all;
  }
};

/// dx = y (dy - total), with the total of y dy. For the logarithm, dx = dy - exp(y) total, with the
/// total of dy. With a null `dx` it only writes `totals`; otherwise it reads them, if there are
/// any.
template <Real T>
struct SoftmaxGradients : PerRow {
  using Element = T;
  T* dx;
  float* totals;
  const T* dy;
  const T* y;
  Index rows, columns;
  bool logarithm;

  KernelCost cost() const {
    return passes<T>(rows * columns, dx != nullptr ? 3 : 2, logarithm ? 1 : 0);
  }
  std::uintptr_t addresses() const { return address_bits(dx, dy, y); }
  int kept_rows() const { return totals == nullptr ? 2 : 0; }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index start = row * columns;
    const T* pull = totals == nullptr ? across.keep(0, dy + start) : dy + start;
    const T* result = totals == nullptr ? across.keep(1, y + start) : y + start;
    const auto term = [&](auto lanes) ZEROPAR_INLINE {
      return logarithm ? lanes.load(pull) : lanes.load(pull) * lanes.load(result);
    };
    const float total = dx != nullptr && totals != nullptr ? totals[row] : across.sum(term);
    if (dx == nullptr) {
      if (across.leads()) totals[row] = total;
      return;
    }
    across.each([&](auto lanes) ZEROPAR_INLINE {
      const auto given = lanes.load(pull);
      const auto value = lanes.load(result);
      lanes.store(dx + start,
                  logarithm ? given - (exponential(value) * total) : value * (given - total));
    });
  }
};

}  // namespace zeropar::detail::kernels
