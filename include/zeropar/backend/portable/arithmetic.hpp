#pragma once

// Products of elements, sums along a dimension, and the binary cross-entropy.

#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// y = a * b
template <Real T>
struct Multiply : PerItem {
  T* y;
  const T* a;
  const T* b;
  Index count;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    y[i] = from_float<T>(to_float(a[i]) * to_float(b[i]));
  }
};

/// to[outer, inner] = the sum of from[outer, extent, inner] over its middle. Its transpose repeats.
template <Real T>
struct SumAlong : PerItem {
  T* to;
  const T* from;
  Index outer, extent, inner;
  bool transposed;

  Index items() const { return outer * inner * (transposed ? extent : 1); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    if (transposed) {
      to[i] = from[(i / (extent * inner) * inner) + (i % inner)];
      return;
    }
    const T* first = from + (i / inner * extent * inner) + (i % inner);
    float sum = 0.0F;
    for (Index k = 0; k < extent; ++k) sum += to_float(first[k * inner]);
    to[i] = from_float<T>(sum);
  }
};

/// losses = -target log p - (1 - target) log(1 - p), for p = sigmoid(logit), with no overflow.
template <Real T>
struct BinaryCrossEntropy : PerItem {
  float* losses;
  const T* logits;
  const float* targets;
  Index count;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const float z = to_float(logits[i]);
    losses[i] = fmaxf(z, 0.0F) - (z * targets[i]) + log1pf(expf(-fabsf(z)));
  }
};

/// dlogits = (p - target) * *seed
template <Real T>
struct BinaryCrossEntropyBackward : PerItem {
  T* dlogits;
  const T* logits;
  const float* targets;
  const float* seed;
  Index count;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    dlogits[i] = from_float<T>((math::sigmoid(to_float(logits[i])) - targets[i]) * *seed);
  }
};

}  // namespace zeropar::detail::kernels
