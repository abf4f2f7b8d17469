#pragma once

// Sums that span blocks take two launches: blocks store partial sums, and the same kernel then adds
// those up. Atomics would save the second launch, but add in no fixed order.

#include <algorithm>
#include <cmath>

#include "zeropar/backend/cuda/block_reduce.hpp"
#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

/// Packs that a thread of a reduction loads at once.
inline constexpr int reduction_batch = 4;

/// This thread's part of the sum of `term(lanes)`.
template <int Width, class Term>
ZEROPAR_DEVICE float sum_over(const Sweep<Width>& sweep, const Term& term) {
  float sum = 0.0F;
  sweep.template for_each<reduction_batch>([&](auto lanes) { sum += term(lanes).sum(); });
  return sum;
}

// The terms of a sum offer `parallelism()` and `own_sum()`, one thread's part. Null arrays are
// tested outside the loops, where a branch cannot come between the loads of a batch.

/// a * b, or a alone.
template <class T>
struct Products {
  const T* a;
  const T* b;
  SweepOf<T> sweep;

  Products(const T* first, const T* second, Index count)
      : a(first), b(second), sweep(count, first, second) {}

  Index parallelism() const { return sweep.parallelism(); }
  ZEROPAR_DEVICE float own_sum() const {
    if (b == nullptr) return sum_over(sweep, [&](auto lanes) { return lanes.load(a); });
    return sum_over(sweep, [&](auto lanes) { return lanes.load(a) * lanes.load(b); });
  }
};

/// (x - target)^2, or x^2.
template <class T>
struct Squares {
  const T* x;
  const float* target;
  SweepOf<float> sweep;

  Index parallelism() const { return sweep.parallelism(); }
  ZEROPAR_DEVICE float own_sum() const {
    const auto square = [](const auto& value) { return value * value; };
    if (target == nullptr)
      return sum_over(sweep, [&](auto lanes) { return square(lanes.load(x)); });
    return sum_over(sweep, [&](auto lanes) { return square(lanes.load(x) - lanes.load(target)); });
  }
};

/// |x / *scale|^order
template <class T>
struct Powers {
  kernels::NormPart<T> k;
  SweepOf<T> sweep;

  Index parallelism() const { return sweep.parallelism(); }
  ZEROPAR_DEVICE float own_sum() const {
    const float factor = 1.0F / *k.scale;
    const auto unscaled = [&](auto lanes) { return magnitude(lanes.load(k.x) * factor); };
    if (k.order == 1.0F) return sum_over(sweep, unscaled);
    float sum = 0.0F;  // in no batches, which would repeat the long code of a power
    sweep.for_each([&](auto lanes) { sum += math::power(unscaled(lanes), k.order).sum(); });
    return sum;
  }
};

/// sums[block] = the block's part, or += with `accumulate`.
template <class Terms>
__global__ void sum_kernel(Terms terms, float* sums, bool accumulate) {
  const float sum = sum_across(terms.own_sum());
  if (threadIdx.x == 0) sums[blockIdx.x] = accumulate ? sums[blockIdx.x] + sum : sum;
}

inline Index reduction_blocks(const Queue& queue, Index parallelism) {
  constexpr int blocks_per_multiprocessor = 4;  // one wave, with 64 KiB of loads in flight
  return std::min(ceil_div(parallelism, Index{sweep_threads} * reduction_batch),
                  Index{queue.multiprocessors()} * blocks_per_multiprocessor);
}

/// *total += the sum of the terms, or = without `accumulate`.
template <class Terms>
void sum_terms(Queue& queue, const Terms& terms, float* total, bool accumulate = true) {
  const Index blocks = reduction_blocks(queue, terms.parallelism());
  const LaunchShape one_block{extents(1), extents(sweep_threads)};
  if (blocks <= 1) {
    queue.launch(sum_kernel<Terms>, one_block, terms, total, accumulate);
    return;
  }
  float* partial = queue.scratch(blocks);
  queue.launch(sum_kernel<Terms>, {extents(blocks), one_block.block}, terms, partial, false);
  queue.launch(sum_kernel<Products<float>>, one_block, {partial, nullptr, blocks}, total,
               accumulate);
}

template <class T>
void compute(Queue& queue, const kernels::Total<T>& k) {
  sum_terms(queue, Products<T>(k.x, nullptr, k.count), k.total);
}

template <class T>
void compute(Queue& queue, const kernels::SquaredDistance<T>& k) {
  sum_terms(queue, Squares<T>{k.x, k.target, {k.count, k.x, k.target}}, k.total);
}

/// largest[block] = the block's largest |x|. Given a `scale`, the only block divides by it and
/// joins what `largest` holds.
template <class T>
__global__ void largest_kernel(const T* x, SweepOf<T> sweep, float* largest, const float* scale) {
  float own = 0.0F;
  sweep.template for_each<reduction_batch>([&](auto lanes) {
    for (const float value : magnitude(lanes.load(x)).values) own = kernels::larger(value, own);
  });
  own = reduce_across(own, [](float a, float b) { return kernels::larger(a, b); });
  if (threadIdx.x != 0) return;
  largest[blockIdx.x] = scale != nullptr ? kernels::larger(own / *scale, *largest) : own;
}

template <class T>
void compute(Queue& queue, const kernels::NormPart<T>& k) {
  const SweepOf<T> sweep(k.count, k.x);
  if (!std::isinf(k.order)) {
    sum_terms(queue, Powers<T>{k, sweep}, k.total);
    return;
  }
  const Index blocks = reduction_blocks(queue, sweep.parallelism());
  const LaunchShape one_block{extents(1), extents(sweep_threads)};
  if (blocks <= 1) {
    queue.launch(largest_kernel<T>, one_block, k.x, sweep, k.total, k.scale);
    return;
  }
  float* partial = queue.scratch(blocks);
  queue.launch(largest_kernel<T>, {extents(blocks), one_block.block}, k.x, sweep, partial, nullptr);
  queue.launch(largest_kernel<float>, one_block, partial, {blocks, partial}, k.total, k.scale);
}

/// Adds up the `blockDim.y` rows of a shared `tile`: sums[c] (+)= tile[:, c] for c below `columns`.
ZEROPAR_DEVICE void sum_tile_columns(float* sums, const float* tile, unsigned pitch,
                                     unsigned columns, bool accumulate) {
  __syncthreads();
  const unsigned threads = blockDim.x * blockDim.y;
#pragma unroll 1
  for (unsigned c = (threadIdx.y * blockDim.x) + threadIdx.x; c < columns; c += threads) {
    float sum = 0.0F;
#pragma unroll 4
    for (unsigned y = 0; y < blockDim.y; ++y) sum += tile[(y * pitch) + c];
    sums[c] = accumulate ? sums[c] + sum : sum;
  }
}

inline constexpr int column_sum_threads = 512;
inline constexpr int resident_column_sum_blocks = 2;

/// Band `blockIdx.y` of the rows goes to that row of `k.sums`.
template <class T, int Width>
__global__ void __launch_bounds__(column_sum_threads, resident_column_sum_blocks)
    column_sum_kernel(kernels::ColumnSum<T> k, const float* row_factors) {
  const Lanes<Width> lanes{own_column<Width>()};
  const Index rows = lanes.first < k.columns ? k.rows : 0;
  Vec<Width> sum;
  if (k.b == nullptr) {
    own_rows().until<reduction_batch>(
        rows, [&](Index row) { sum = sum + lanes.load(k.a + (row * k.columns)); });
  } else {
    own_rows().until<reduction_batch / 2>(rows, [&](Index row) {
      const Index start = row * k.columns;
      const float factor = row_factors != nullptr ? row_factors[row] : 1.0F;
      sum = sum + (lanes.load(k.a + start) * lanes.load(k.b + start) * factor);
    });
  }

  __shared__ Pack<float, Width> tile[column_sum_threads];
  tile[(threadIdx.y * blockDim.x) + threadIdx.x] = narrow<float>(sum);
  const unsigned pitch = blockDim.x * Width;
  const Index first = Index{blockIdx.x} * pitch;
  const Index left = k.columns - first;
  sum_tile_columns(k.sums + (blockIdx.y * k.columns) + first, reinterpret_cast<const float*>(tile),
                   pitch, left < pitch ? static_cast<unsigned>(left) : pitch, k.accumulate);
}

inline constexpr ColumnTiling column_sum_tiling{
    .threads = column_sum_threads,
    .most_across = warp_threads,
    .blocks_per_multiprocessor = resident_column_sum_blocks,
    .least_rows_per_thread = 8};

/// The second launch: one band takes all the rows of `partial`.
template <class Partial>
void sum_bands(Queue& queue, const kernels::ColumnSum<Partial>& partial) {
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    queue.launch(column_sum_kernel<Partial, Width>,
                 column_sum_tiling.shape(queue, 1, partial.columns / Width), partial, nullptr);
  };
  with_row_width<pack_width<Partial>>(launch, partial.columns, partial.a);
}

/// With `row_factors`, which needs `k.b`, each row's products are scaled by its factor.
template <class T>
void sum_columns(Queue& queue, const kernels::ColumnSum<T>& k, const float* row_factors) {
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    const LaunchShape shape = column_sum_tiling.shape(queue, k.rows, k.columns / Width);
    const Index bands = shape.grid.y;
    if (bands == 1) {
      queue.launch(column_sum_kernel<T, Width>, shape, k, row_factors);
      return;
    }
    float* partial = queue.scratch(bands * k.columns);
    queue.launch(column_sum_kernel<T, Width>, shape, {partial, k.a, k.b, k.rows, k.columns, false},
                 row_factors);
    sum_bands<float>(queue, {k.sums, partial, nullptr, bands, k.columns, k.accumulate});
  };
  with_row_width<pack_width<T>>(launch, k.columns, k.a, k.b);
}

template <class T>
void compute(Queue& queue, const kernels::ColumnSum<T>& k) {
  if (k.columns == 1) {
    sum_terms(queue, Products<T>(k.a, k.b, k.rows), k.sums, k.accumulate);
  } else {
    sum_columns(queue, k, nullptr);
  }
}

inline constexpr int reduction_bands = 16;

/// A block takes a warp's width of packs, and each of its warps takes a share of the extent.
template <class T, int Width>
__global__ void __launch_bounds__(warp_threads* reduction_bands)
    reduce_columns_kernel(kernels::ReduceColumns<T> k) {
  __shared__ Pack<float, Width> bands[reduction_bands][warp_threads];
  const Lanes<Width> lanes{own_column<Width>()};
  const bool inside = lanes.first < k.inner;
  Turns{blockIdx.y, gridDim.y}.until(k.outer, [&](Index outer) {
    Vec<Width> result(k.neutral());
    Turns{threadIdx.y, reduction_bands}.until<2>(inside ? k.extent : 0, [&](Index row) {
      result = k.join(result, lanes.load(k.x + (((outer * k.extent) + row) * k.inner)));
    });
    bands[threadIdx.y][threadIdx.x] = narrow<float>(result);
    __syncthreads();
    if (threadIdx.y == 0 && inside) {
#pragma unroll 1
      for (int band = 1; band < reduction_bands; ++band)
        result = k.join(result, widen(bands[band][threadIdx.x]));
      lanes.store(k.y + (outer * k.inner), result * k.scale);
    }
    __syncthreads();
  });
}

template <class T>
void compute(Queue& queue, const kernels::ReduceColumns<T>& k) {
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    const dim3 grid =
        extents(ceil_div(k.inner / Width, warp_threads), std::min<Index>(k.outer, 65535));
    queue.launch(reduce_columns_kernel<T, Width>, {grid, extents(warp_threads, reduction_bands)},
                 k);
  };
  with_row_width<pack_width<T>>(launch, k.inner, k.y, k.x);
}

}  // namespace zeropar::detail::cuda
