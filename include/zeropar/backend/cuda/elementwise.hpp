#pragma once

#include <algorithm>
#include <tuple>

#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/cuda/gauge.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

template <class Kernel, int Width>
__global__ void sweep_kernel(Kernel k, Sweep<Width> sweep) {
  if (!kernels::is_idle(k)) sweep.for_each([&](auto lanes) { k(lanes); });
}

template <kernels::Sweeps Kernel>
void compute(Queue& queue, const Kernel& k) {
  const auto launch = [&]<class... Ts>(Ts*... arrays) {
    constexpr int width = std::min({pack_width<Ts>...});
    launch_sweep(queue, sweep_kernel<Kernel, width>, k, k.count, arrays...);
  };
  std::apply(launch, k.arrays());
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

/// A thread keeps to its columns and walks down the rows. It loads an input again only if that has
/// moved, so a bias costs one load for all of a thread's rows.
template <class Kernel, int Width, class Gauge>
__global__ void map_kernel(const __grid_constant__ Kernel k, Sweep<Width> sweep, Gauge gauge) {
  sweep.for_each([&]<int Count>(Lanes<Count> lanes) {
    Vec<Count> x[Kernel::inputs];
    Index loaded[Kernel::inputs];
#pragma unroll
    for (int i = 0; i < Kernel::inputs; ++i) {
      x[i] = k.constants[i];
      loaded[i] = -1;
    }
    own_rows().until(k.layout.rows, [&](Index row) {
      Index starts[Kernel::inputs + 1];
      k.layout.locate(row, starts);
#pragma unroll
      for (int i = 0; i < Kernel::inputs; ++i) {
        if (k.in[i] == nullptr || loaded[i] == starts[i + 1]) continue;
        loaded[i] = starts[i + 1];
        const auto* from = k.in[i] + loaded[i];
        x[i] = k.layout.repeats[i + 1] ? Vec<Count>(load_one(from)) : lanes.load(from);
      }
      Vec<Count> y[Kernel::outputs];
      Kernel::apply(k.function, y, x);
#pragma unroll
      for (int i = 0; i < Kernel::outputs; ++i) {
        if (k.out[i] == nullptr) continue;
        lanes.store(k.out[i] + starts[0], y[i]);
        gauge.see(y[i]);
      }
    });
  });
  gauge.finish();
}

template <class Kernel, class Gauge>
void launch_map(Queue& queue, const Kernel& k, const Gauge& gauge) {
  using T = typename Kernel::Element;
  const kernels::MapLayout& layout = k.layout;
  if (layout.rows == 0 || layout.columns == 0) return;
  SweepOf<T> sweep(layout.columns, k.out[0]);
  ColumnTiling tiling;
  const auto include = [&](const T* array, int slot) {
    if (array == nullptr || layout.repeats[slot]) return;
    sweep.include(array);
    for (int d = 0; d < layout.outer_dims; ++d) sweep.include_pitch(layout.strides[slot][d]);
    // An input that repeats only within an outer dimension is loaded again for each of those.
    if (layout.outer_dims > 0 && layout.strides[slot][0] == 0)
      tiling.least_rows_per_thread = layout.outer_dims > 1 ? 32 : 16;
  };
  for (const T* array : k.out) include(array, 0);
  for (int i = 0; i < Kernel::inputs; ++i) include(k.in[i], i + 1);
  queue.launch(map_kernel<Kernel, pack_width<T>, Gauge>,
               layout.rows == 1 ? sweep_shape(queue, sweep.parallelism())
                                : tiling.shape(queue, layout.rows, sweep.parallelism()),
               k, sweep, gauge);
}

template <kernels::Maps Kernel>
void compute(Queue& queue, const Kernel& k) {
  launch_map(queue, k, NoGauge{});
}

}  // namespace zeropar::detail::cuda
