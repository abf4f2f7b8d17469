#pragma once

#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// standard = (x - mean) / sqrt(variance + epsilon), and y = standard * weight + bias.
template <Real T>
struct LayerNormForward : PerRow {
  using Element = T;
  T* y;
  T* standard;
  float* inverse_deviations;  // [rows]
  const T* x;
  const T* weight;
  const T* bias;
  Index rows, columns;
  float epsilon;

  std::uintptr_t addresses() const { return address_bits(y, standard, x, weight, bias); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index start = row * columns;
    const auto count = static_cast<float>(columns);
    const float mean =
        across.sum([&](auto lanes) ZEROPAR_INLINE { return lanes.load(x + start); }) / count;
    const float squares = across.sum([&](auto lanes) ZEROPAR_INLINE {
      const auto centred = lanes.load(x + start) - mean;
      return centred * centred;
    });
    const float inverse = 1.0F / sqrtf((squares / count) + epsilon);
    if (across.leads()) inverse_deviations[row] = inverse;
    across.each([&](auto lanes) ZEROPAR_INLINE {
      const auto value = (lanes.load(x + start) - mean) * inverse;
      lanes.store(standard + start, value);
      lanes.store(y + start, (value * lanes.load(weight)) + lanes.load(bias));
    });
  }

  KernelCost cost() const { return passes<T>(rows * columns, 3); }
};

/// With g = dy * weight: dx = (g - mean(g) - standard * mean(g * standard)) / deviation.
template <Real T>
struct LayerNormBackward : PerRow {
  using Element = T;
  T* dx;
  const T* dy;
  const T* standard;
  const float* inverse_deviations;
  const T* weight;
  Index rows, columns;
  bool accumulate;

  std::uintptr_t addresses() const { return address_bits(dx, dy, standard, weight); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index start = row * columns;
    const auto count = static_cast<float>(columns);
    const auto scaled = [&](auto lanes)
                            ZEROPAR_INLINE { return lanes.load(dy + start) * lanes.load(weight); };
    const float mean = across.sum(scaled) / count;
    const float overlap = across.sum(
        [&](auto lanes) ZEROPAR_INLINE { return scaled(lanes) * lanes.load(standard + start); });
    const float pull = overlap / count;
    const float inverse = inverse_deviations[row];
    across.each([&](auto lanes) ZEROPAR_INLINE {
      auto value = (scaled(lanes) - mean - (lanes.load(standard + start) * pull)) * inverse;
      if (accumulate) value = value + lanes.load(dx + start);
      lanes.store(dx + start, value);
    });
  }

  KernelCost cost() const { return passes<T>(rows * columns, accumulate ? 4 : 3); }
};

}  // namespace zeropar::detail::kernels
