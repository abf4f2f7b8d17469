#pragma once

// RMSNorm. A row of aligned packs that fits in a block's registers (8192 2-byte elements, or 4096
// floats) is read once. Any other row is read twice, the second time from the cache.

#include <algorithm>

#include "zeropar/backend/cuda/gauge.hpp"
#include "zeropar/backend/cuda/reduce.hpp"

namespace zeropar::detail::cuda {

inline constexpr int norm_threads = 512;
inline constexpr int norm_packs = 2;  // of each row, in one thread

/// One thread's part of a row that is spread over `blockDim.x` threads.
template <class T>
struct RowPart {
  static constexpr int width = pack_width<T>;
  Pack<T, width> packs[norm_packs];

  static ZEROPAR_DEVICE unsigned column(int pack) {
    return ((static_cast<unsigned>(pack) * blockDim.x) + threadIdx.x) * width;
  }

  /// Zeros from `columns` onwards, so a row that is absent has 0 columns.
  static ZEROPAR_DEVICE RowPart load(const T* array, Index start, unsigned columns) {
    RowPart part{};
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      if (column(p) < columns) part.packs[p] = load_pack<width>(array + start + column(p));
    }
    return part;
  }

  ZEROPAR_DEVICE void store(T* array, Index start, unsigned columns) const {
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      if (column(p) < columns) store_pack(array + start + column(p), packs[p]);
    }
  }

  template <class Gauge>
  ZEROPAR_DEVICE void show(Gauge& gauge, unsigned columns) const {
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      if (column(p) < columns) gauge.see(widen(packs[p]));
    }
  }

  ZEROPAR_DEVICE Vec<width> operator[](int pack) const { return widen(packs[pack]); }
  ZEROPAR_DEVICE void set(int pack, const Vec<width>& values) { packs[pack] = narrow<T>(values); }
};

template <class T, class... Others>
bool rows_fit_registers(Index columns, const T* array, const Others*... others) {
  return columns > 0 && columns <= Index{norm_threads} * norm_packs * pack_width<T> &&
         rows_are_packs<pack_width<T>>(columns, array, others...);
}

/// Blocks of `blockDim.y` rows, few enough to be resident all at once.
template <class T>
LaunchShape register_rows_shape(const Queue& queue, Index rows, Index columns,
                                int blocks_per_multiprocessor) {
  const Index across = round_up(ceil_div(columns / pack_width<T>, norm_packs), warp_threads);
  const Index down = norm_threads / across;
  const Index resident = Index{queue.multiprocessors()} * blocks_per_multiprocessor;
  return {extents(std::min(ceil_div(rows, down), resident)), extents(across, down)};
}

/// Calls `process(row, columns, fetch(row, columns))` for this thread's rows, fetching one row
/// ahead so that memory stays busy across the barriers. All threads make equally many calls; past
/// the last row, `columns` is 0.
template <class Fetch, class Process>
ZEROPAR_DEVICE void for_prefetched_rows(Index rows, Index columns, const Fetch& fetch,
                                        const Process& process) {
  const auto columns_of = [&](Index row) {
    return row < rows ? static_cast<unsigned>(columns) : 0;
  };
  const unsigned stride = gridDim.x * blockDim.y;
  Index first = Index{blockIdx.x} * blockDim.y;  // of the block's rows
  auto next = fetch(first + threadIdx.y, columns_of(first + threadIdx.y));
#pragma unroll 1
  for (; first < rows; first += stride) {
    const Index row = first + threadIdx.y;
    const auto current = next;
    next = fetch(row + stride, columns_of(row + stride));
    process(row, columns_of(row), current);
  }
}

ZEROPAR_DEVICE float inverse_rms_across(float own_squares, Index columns, float epsilon) {
  return rsqrtf(__fdividef(sum_across(own_squares), static_cast<float>(columns)) + epsilon);
}

// ---- Forward

inline constexpr int resident_norm_forward_blocks = 2;

template <class T, class Gauge>
__global__ void __launch_bounds__(norm_threads, resident_norm_forward_blocks)
    rms_norm_forward_kernel(kernels::RmsNormForward<T> k, Gauge gauge) {
  using Part = RowPart<T>;
  struct Inputs {
    Part x, residual;
  };
  const bool adds = k.residual != nullptr;
  const Part weight = Part::load(k.weight, 0, static_cast<unsigned>(k.columns));

  const auto fetch = [&](Index row, unsigned columns) {
    return Inputs{Part::load(k.x, row * k.columns, columns),
                  Part::load(k.residual, row * k.columns, adds ? columns : 0)};
  };
  const auto process = [&](Index row, unsigned columns, const Inputs& in) {
    Part x = in.x;
    float squares = 0.0F;
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      if (adds) x.set(p, x[p] + in.residual[p]);
      squares += (x[p] * x[p]).sum();
    }
    x.store(k.sum, row * k.columns, adds ? columns : 0);
    const float inverse = inverse_rms_across(squares, k.columns, k.epsilon);
    if (threadIdx.x == 0 && columns != 0) k.inverse_rms[row] = inverse;
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) x.set(p, x[p] * inverse * (weight[p] + k.offset));
    x.store(k.y, row * k.columns, columns);
    x.show(gauge, columns);
  };
  for_prefetched_rows(k.rows, k.columns, fetch, process);
  gauge.finish();
}

template <class T>
__global__ void __launch_bounds__(most_row_threads)
    rms_norm_forward_two_pass_kernel(kernels::RmsNormForward<T> k) {
  rows_of_block().until(k.rows, [&](Index row) {
    const Index start = row * k.columns;
    const T* residual = k.residual != nullptr ? k.residual + start : nullptr;
    const T* x = (residual != nullptr ? k.sum : k.x) + start;
    const SweepOf<T> sweep(k.columns, k.y + start, k.x + start, x, residual, k.weight);
    float squares = 0.0F;
    sweep.for_each(Turns::in_block(), [&](auto lanes) {
      auto value = lanes.load(k.x + start);
      if (residual != nullptr) {
        value = widen(narrow<T>(value + lanes.load(residual)));
        lanes.store(k.sum + start, value);
      }
      squares += (value * value).sum();
    });
    const float inverse = inverse_rms_across(squares, k.columns, k.epsilon);
    if (threadIdx.x == 0) k.inverse_rms[row] = inverse;
    sweep.for_each(Turns::in_block(), [&](auto lanes) {
      lanes.store(k.y + start, lanes.load(x) * inverse * (lanes.load(k.weight) + k.offset));
    });
  });
}

/// False if the rows do not fit.
template <class T, class Gauge>
bool launch_in_registers(Queue& queue, const kernels::RmsNormForward<T>& k, const Gauge& gauge) {
  const T* sum = k.residual != nullptr ? k.sum : nullptr;
  if (!rows_fit_registers(k.columns, k.x, k.y, k.weight, k.residual, sum)) return false;
  queue.launch(rms_norm_forward_kernel<T, Gauge>,
               register_rows_shape<T>(queue, k.rows, k.columns, resident_norm_forward_blocks), k,
               gauge);
  return true;
}

template <class T>
void compute(Queue& queue, const kernels::RmsNormForward<T>& k) {
  if (launch_in_registers(queue, k, NoGauge{})) return;
  queue.launch(rms_norm_forward_two_pass_kernel<T>,
               block_per_row(k.rows, k.columns / pack_width<T>), k);
}

// ---- Backward. With n = x * inverse_rms and g = dy * weight:
//      dx = (g - n * mean(g * n)) * inverse_rms, and dweight = the sum over rows of dy * n.

/// Each block leaves the weight gradient of its rows in its own row of `partial`, unless null.
template <class T, class Gauge>
__global__ void __launch_bounds__(norm_threads, 1)
    rms_norm_backward_kernel(kernels::RmsNormBackward<T> k, float* partial, Gauge gauge) {
  using Part = RowPart<T>;
  struct Inputs {
    Part dy, x, dx;
    float inverse;
  };
  const bool adds = k.dx != nullptr && k.accumulate_dx;
  const auto all_columns = static_cast<unsigned>(k.columns);
  const Part weight = Part::load(k.weight, 0, all_columns);
  Vec<Part::width> dweight[norm_packs];

  const auto fetch = [&](Index row, unsigned columns) {
    const Index start = row * k.columns;
    return Inputs{Part::load(k.dy, start, columns), Part::load(k.x, start, columns),
                  Part::load(k.dx, start, adds ? columns : 0),
                  columns != 0 ? k.inverse_rms[row] : 0.0F};
  };
  const auto process = [&](Index row, unsigned columns, const Inputs& in) {
    float overlap = 0.0F;
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      const auto product = in.dy[p] * in.x[p] * in.inverse;
      overlap += (product * (weight[p] + k.offset)).sum();
      dweight[p] = dweight[p] + product;
    }
    if (k.dx == nullptr) return;
    const float pull = __fdividef(sum_across(overlap), static_cast<float>(k.columns)) * in.inverse;
    Part dx;
#pragma unroll
    for (int p = 0; p < norm_packs; ++p) {
      dx.set(p, (((in.dy[p] * (weight[p] + k.offset)) - (in.x[p] * pull)) * in.inverse) + in.dx[p]);
    }
    dx.store(k.dx, row * k.columns, columns);
    dx.show(gauge, columns);
  };
  for_prefetched_rows(k.rows, k.columns, fetch, process);
  gauge.finish();
  if (partial == nullptr) return;

  __shared__ Pack<float, Part::width> tile[norm_threads * norm_packs];
  auto* own_tile_row = &tile[threadIdx.y * norm_packs * blockDim.x];
#pragma unroll
  for (int p = 0; p < norm_packs; ++p) {
    own_tile_row[Part::column(p) / Part::width] = narrow<float>(dweight[p]);
  }
  sum_tile_columns(partial + (blockIdx.x * k.columns), reinterpret_cast<const float*>(tile),
                   blockDim.x * norm_packs * Part::width, all_columns, false);
}

/// Only dx.
template <class T>
__global__ void __launch_bounds__(most_row_threads)
    rms_norm_backward_two_pass_kernel(kernels::RmsNormBackward<T> k) {
  rows_of_block().until(k.rows, [&](Index row) {
    T* dx = k.dx + (row * k.columns);
    const T* dy = k.dy + (row * k.columns);
    const T* x = k.x + (row * k.columns);
    const float inverse = k.inverse_rms[row];
    const SweepOf<T> sweep(k.columns, dx, dy, x, k.weight);
    float overlap = 0.0F;
    sweep.for_each(Turns::in_block(), [&](auto lanes) {
      overlap +=
          (lanes.load(dy) * lanes.load(x) * inverse * (lanes.load(k.weight) + k.offset)).sum();
    });
    const float pull = __fdividef(sum_across(overlap), static_cast<float>(k.columns)) * inverse;
    sweep.for_each(Turns::in_block(), [&](auto lanes) {
      auto value =
          ((lanes.load(dy) * (lanes.load(k.weight) + k.offset)) - (lanes.load(x) * pull)) * inverse;
      if (k.accumulate_dx) value = value + lanes.load(dx);
      lanes.store(dx, value);
    });
  });
}

template <class T, class Gauge>
bool launch_in_registers(Queue& queue, const kernels::RmsNormBackward<T>& k, const Gauge& gauge) {
  if (!rows_fit_registers(k.columns, k.x, k.dx, k.dy, k.weight)) return false;
  const LaunchShape shape = register_rows_shape<T>(queue, k.rows, k.columns, 1);
  const Index bands = shape.grid.x;
  float* partial = k.dweight != nullptr ? queue.scratch(bands * k.columns) : nullptr;
  queue.launch(rms_norm_backward_kernel<T, Gauge>, shape, k, partial, gauge);
  if (partial != nullptr) {
    sum_bands<float>(queue, {k.dweight, partial, nullptr, bands, k.columns, k.accumulate_dweight});
  }
  return true;
}

template <class T>
void compute(Queue& queue, const kernels::RmsNormBackward<T>& k) {
  if (launch_in_registers(queue, k, NoGauge{})) return;
  if (k.dweight != nullptr) {
    sum_columns<T>(queue, {k.dweight, k.dy, k.x, k.rows, k.columns, k.accumulate_dweight},
                   k.inverse_rms);
  }
  if (k.dx != nullptr) {
    queue.launch(rms_norm_backward_two_pass_kernel<T>,
                 block_per_row(k.rows, k.columns / pack_width<T>), k);
  }
}

}  // namespace zeropar::detail::cuda
