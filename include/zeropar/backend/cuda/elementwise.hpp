#pragma once

// An output may be an input, so each kernel loads everything before it stores anything.

#include <numeric>

#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

template <class T>
__global__ void add_kernel(kernels::Add<T> k, SweepOf<T> sweep) {
  sweep.for_each([&](auto lanes) { lanes.store(k.y, lanes.load(k.a) + lanes.load(k.b)); });
}

template <class T>
void compute(Queue& queue, const kernels::Add<T>& k) {
  launch_sweep(queue, add_kernel<T>, k, k.count, k.y, k.a, k.b);
}

template <class T>
__global__ void accumulate_kernel(kernels::Accumulate<T> k, SweepOf<float> sweep) {
  sweep.for_each([&](auto lanes) { lanes.store(k.total, lanes.load(k.total) + lanes.load(k.x)); });
}

template <class T>
void compute(Queue& queue, const kernels::Accumulate<T>& k) {
  launch_sweep(queue, accumulate_kernel<T>, k, k.count, k.total, k.x);
}

template <class From, class To>
__global__ void weigh_kernel(kernels::Weigh<From, To> k, SweepOf<To> sweep) {
  if (k.changes_nothing()) return;
  const float factor = *k.factor;
  sweep.for_each([&](auto lanes) {
    auto part = lanes.load(k.x) * factor;
    if (k.accumulate) part = lanes.load(k.y) + part;
    lanes.store(k.y, part);
  });
}

template <class From, class To>
void compute(Queue& queue, const kernels::Weigh<From, To>& k) {
  launch_sweep(queue, weigh_kernel<From, To>, k, k.count, k.y, k.x);
}

template <class T>
__global__ void add_many_kernel(kernels::AddMany<T> k, SweepOf<T> sweep) {
  sweep.for_each([&](auto lanes) {
    auto sum = lanes.load(k.x[0]);
    Turns{1, 1}.until<4>(k.summands, [&](Index s) { sum = sum + lanes.load(k.x[s]); });
    lanes.store(k.y, sum);
  });
}

/// A summand on another GPU needs peer access to be on.
template <class T>
void compute(Queue& queue, const kernels::AddMany<T>& k) {
  SweepOf<T> sweep(k.count, k.y);
  for (int s = 0; s < k.summands; ++s) sweep.include(k.x[s]);
  queue.launch(add_many_kernel<T>, sweep_shape(queue, sweep.parallelism()), k, sweep);
}

template <class T, Activation Kind>
__global__ void activation_forward_kernel(kernels::ActivationForward<T, Kind> k, SweepOf<T> sweep) {
  sweep.for_each(
      [&](auto lanes) { lanes.store(k.y, math::activate<Kind>(lanes.load(k.x)).value); });
}

template <class T, Activation Kind>
void compute(Queue& queue, const kernels::ActivationForward<T, Kind>& k) {
  launch_sweep(queue, activation_forward_kernel<T, Kind>, k, k.count, k.y, k.x);
}

template <class T, Activation Kind>
__global__ void activation_backward_kernel(kernels::ActivationBackward<T, Kind> k,
                                           SweepOf<T> sweep) {
  sweep.for_each([&](auto lanes) {
    const auto dy = lanes.load(k.dy);
    lanes.store(k.dx, dy * math::activate<Kind>(lanes.load(k.x)).slope);
  });
}

template <class T, Activation Kind>
void compute(Queue& queue, const kernels::ActivationBackward<T, Kind>& k) {
  launch_sweep(queue, activation_backward_kernel<T, Kind>, k, k.count, k.dx, k.dy, k.x);
}

template <class T, int Width>
ZEROPAR_DEVICE void swiglu_of(Lanes<Width> lanes, const kernels::SwiGluForward<T>& k) {
  const auto up = lanes.load(k.up);
  lanes.store(k.y, math::activate<Activation::silu>(lanes.load(k.gate)).value * up);
}

template <class T, int Width>
ZEROPAR_DEVICE void swiglu_of(Lanes<Width> lanes, const kernels::SwiGluBackward<T>& k) {
  const auto dy = lanes.load(k.dy);
  const auto up = lanes.load(k.up);
  const auto silu = math::activate<Activation::silu>(lanes.load(k.gate));
  lanes.store(k.dgate, dy * up * silu.slope);
  lanes.store(k.dup, dy * silu.value);
}

template <class SwiGlu, int Width>
__global__ void swiglu_kernel(SwiGlu k, Sweep<Width> sweep) {
  sweep.for_each([&](auto lanes) { swiglu_of(lanes, k); });
}

template <class SwiGlu, int Width>
__global__ void swiglu_rows_kernel(SwiGlu k) {
  const Lanes<Width> lanes{own_column<Width>()};
  if (lanes.first >= k.count) return;
  own_rows().until(k.rows, [&](Index row) { swiglu_of(lanes, k.row(row)); });
}

template <class T, class SwiGlu, class... Arrays>
void launch_swiglu(Queue& queue, const SwiGlu& k, const Arrays*... arrays) {
  if (k.rows == 1)
    return launch_sweep(queue, swiglu_kernel<SwiGlu, pack_width<T>>, k, k.count, arrays...);
  if (k.rows == 0) return;
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    queue.launch(swiglu_rows_kernel<SwiGlu, Width>,
                 ColumnTiling{}.shape(queue, k.rows, k.count / Width), k);
  };
  with_row_width<pack_width<T>>(launch, std::gcd(k.count, k.pitch), arrays...);
}

template <class T>
void compute(Queue& queue, const kernels::SwiGluForward<T>& k) {
  launch_swiglu<T>(queue, k, k.y, k.gate, k.up);
}

template <class T>
void compute(Queue& queue, const kernels::SwiGluBackward<T>& k) {
  launch_swiglu<T>(queue, k, k.dgate, k.dup, k.dy, k.gate, k.up);
}

/// Adding it changes no value, not even the sign of a zero.
inline constexpr float no_bias = -0.0F;

/// One factor for all: packs run down the single column.
template <class T>
__global__ void scalar_affine_kernel(kernels::ColumnAffine<T> k, SweepOf<T> sweep) {
  const float factor = k.factor != nullptr ? load_one(k.factor) : 1.0F;
  const float bias = k.bias != nullptr ? load_one(k.bias) : no_bias;
  sweep.for_each([&](auto lanes) { lanes.store(k.y, (lanes.load(k.x) * factor) + bias); });
}

template <class T, int Width>
__global__ void column_affine_kernel(kernels::ColumnAffine<T> k) {
  const Lanes<Width> lanes{own_column<Width>()};
  if (lanes.first >= k.columns) return;
  const Vec<Width> factor = k.factor != nullptr ? lanes.load(k.factor) : Vec<Width>(1.0F);
  const Vec<Width> bias = k.bias != nullptr ? lanes.load(k.bias) : Vec<Width>(no_bias);
  own_rows().until(k.rows, [&](Index row) {
    const Index start = row * k.columns;
    lanes.store(k.y + start, (lanes.load(k.x + start) * factor) + bias);
  });
}

template <class T>
void compute(Queue& queue, const kernels::ColumnAffine<T>& k) {
  if (k.rows == 0) return;
  if (k.columns == 1) {
    launch_sweep(queue, scalar_affine_kernel<T>, k, k.rows, k.y, k.x);
    return;
  }
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    const ColumnTiling tiling{.least_rows_per_thread = 16};
    queue.launch(column_affine_kernel<T, Width>, tiling.shape(queue, k.rows, k.columns / Width), k);
  };
  with_row_width<pack_width<T>>(launch, k.columns, k.y, k.x, k.factor, k.bias);
}

}  // namespace zeropar::detail::cuda
