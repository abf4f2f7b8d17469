#pragma once

#include "zeropar/backend/cost.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// y = x / sqrt(mean(x^2) + epsilon) * (offset + weight). With a `residual`, `sum = x + residual`
/// is stored, and that rounded sum takes the place of x.
template <Real T>
struct RmsNormForward {
  T* y;
  float* inverse_rms;  // [rows]
  const T* x;
  const T* weight;  // [columns]
  Index rows, columns;
  float epsilon;
  const T* residual = nullptr;
  T* sum = nullptr;
  float offset = 0.0F;

  KernelCost cost() const { return passes<T>(rows * columns, residual != nullptr ? 4 : 2); }
};

/// Either output may be null.
template <Real T>
struct RmsNormBackward {
  T* dx;
  float* dweight;
  const T* dy;
  const T* x;
  const float* inverse_rms;
  const T* weight;
  Index rows, columns;
  bool accumulate_dx;
  bool accumulate_dweight;
  float offset = 0.0F;

  KernelCost cost() const { return passes<T>(rows * columns, accumulate_dx ? 4 : 3); }
};

}  // namespace zeropar::detail::kernels
