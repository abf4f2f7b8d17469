#pragma once

// An operation with a kernel that is written for each back end, for when `map` is not enough.

#include <zeropar/training.hpp>

namespace outside {

namespace zp = zeropar;

/// y = relu(x)^2, or with `dy` its gradient.
template <zp::Real T>
struct SquaredRelu {
  T* y;
  const T* x;
  const T* dy;
  zp::Index count;

  zp::KernelCost cost() const { return {.bytes = 2.0 * sizeof(T) * static_cast<double>(count)}; }
  ZEROPAR_HOST_DEVICE void at(zp::Index i) const {
    const float positive = zp::to_float(x[i]) <= 0.0F ? 0.0F : zp::to_float(x[i]);
    y[i] = zp::from_float<T>(positive * (dy != nullptr ? 2 * zp::to_float(dy[i]) : positive));
  }
};

template <class T>
void compute(zp::Cpu::Workers& workers, const SquaredRelu<T>& kernel) {
  workers.for_ranges(kernel.count, zp::Cpu::Workers::grain, [&](auto /*set*/, zp::Range range) {
    for (zp::Index i = range.begin; i < range.end; ++i) kernel.at(i);
  });
}

#ifdef __CUDACC__
template <class T>
__global__ void squared_relu_kernel(SquaredRelu<T> kernel) {
  const zp::Index i = (zp::Index{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (i < kernel.count) kernel.at(i);
}

template <class T>
void compute(zp::Cuda::Queue& queue, const SquaredRelu<T>& kernel) {
  const auto blocks = static_cast<unsigned>((kernel.count + 255) / 256);
  queue.launch(squared_relu_kernel<T>, {dim3(blocks), dim3(256)}, kernel);
}
#endif

/// It keeps any placement in which each element is a true value.
template <zp::Backend B, zp::Real T, class P>
zp::Tensor<B, T, P> squared_relu(const zp::Tensor<B, T, P>& x) {
  static_assert(!P::placement.summed(), "squared_relu got a Partial input; redistribute it first");
  zp::Context<B>& context = x.context();
  const zp::Index count = x.size();
  const auto forward = [&](T* y, const T* from) {
    context.run(SquaredRelu<T>{y, from, nullptr, count});
  };
  const auto backward = [&context, count](const T* dy, const auto& dx, const T* from) {
    context.run(SquaredRelu<T>{dx[0], from, dy, count});
  };
  return zp::operation<P>(x.shape(), forward, backward, x);
}

}  // namespace outside
