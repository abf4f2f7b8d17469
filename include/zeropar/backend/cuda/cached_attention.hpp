#pragma once

// One new token gives too little work for a block per head, so the positions are cut into pieces
// (Dao et al., 2023, "Flash-Decoding"). A block takes one piece for all query heads of a group,
// which reads each key and value once. A second kernel joins the pieces.

#include <algorithm>

#include "zeropar/backend/cuda/attention/geometry.hpp"
#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

/// What the pieces give. Each has a softmax of its own, which is not yet divided by its sum.
struct CachePieces {
  static constexpr int tile = 32;  // positions at a time, one for each lane of a warp
  static constexpr int threads = 128;
  static constexpr Index largest_head = 736;

  /// Either choice fills the shared memory of sm_86 at its largest head size.
  static int heads_per_block(Index head_size) { return head_size <= 496 ? 8 : 1; }

  int most_heads;  // of one block
  Index count, length;
  float* mixed;    // [samples * heads, count, head_size]
  float* largest;  // [samples * heads, count]
  float* sums;     // [samples * heads, count]
};

/// A block's shared memory. The rows of `tile` are one longer than a head, to spread the banks.
struct PieceMemory {
  int size, heads;
  float* start;

  ZEROPAR_DEVICE float* tile(int position) const { return start + (Index{position} * (size + 1)); }
  ZEROPAR_DEVICE float* queries() const { return tile(CachePieces::tile); }
  ZEROPAR_DEVICE float* mixed() const { return queries() + (Index{heads} * size); }
  ZEROPAR_DEVICE float* weights() const { return mixed() + (Index{heads} * size); }
  ZEROPAR_DEVICE float* largest() const { return weights() + (Index{heads} * CachePieces::tile); }
  ZEROPAR_DEVICE float* sums() const { return largest() + heads; }
  ZEROPAR_DEVICE float* rescales() const { return sums() + heads; }

  static Index floats(Index size, Index heads) {
    return (CachePieces::tile * (size + 1)) + (heads * ((2 * size) + CachePieces::tile + 3));
  }
};

/// Copies `count` rows of the cache into the tile, between two barriers.
template <int Width, class T>
ZEROPAR_DEVICE void stage_tile(const PieceMemory& shared, const T* rows, Index stride, int count) {
  const int packs = shared.size / Width;
  __syncthreads();
  for (int i = static_cast<int>(threadIdx.x); i < count * packs; i += CachePieces::threads) {
    const int position = i / packs, column = i % packs * Width;
    const Vec<Width> values = Lanes<Width>{(position * stride) + column}.load(rows);
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      shared.tile(position)[column + lane] = values.lane(lane);
  }
  __syncthreads();
}

/// A warp takes a head, and turns its scores against the tile's keys into weights.
template <class T>
ZEROPAR_DEVICE void weigh_tile(const kernels::AttendToCache<T>& k, const PieceMemory& shared,
                               int count) {
  constexpr int tile = CachePieces::tile;
  const int lane = static_cast<int>(threadIdx.x) % tile;
  for (int head = static_cast<int>(threadIdx.x) / tile; head < shared.heads;
       head += CachePieces::threads / tile) {
    float score = -INFINITY;
    if (lane < count) {
      const float* query = shared.queries() + (Index{head} * shared.size);
      float dot = 0.0F;
      for (int d = 0; d < shared.size; ++d) dot += query[d] * shared.tile(lane)[d];
      score = k.score(dot);
    }
    const float before = shared.largest()[head];
    const float largest = fmaxf(before, attention::max_over_lanes<tile>(score));
    const float weight = __expf(score - largest);
    const float sum = attention::sum_over_lanes<tile>(weight);
    shared.weights()[(head * tile) + lane] = weight;
    __syncwarp();
    if (lane != 0) continue;
    const float rescale = __expf(before - largest);
    shared.rescales()[head] = rescale;
    shared.sums()[head] = (shared.sums()[head] * rescale) + sum;
    shared.largest()[head] = largest;
  }
}

/// The grid is [samples * kv_heads, pieces, parts of a group].
template <class T, int Width>
__global__ void __launch_bounds__(CachePieces::threads)
    attend_to_piece_kernel(kernels::AttendToCache<T> k, CachePieces pieces) {
  extern __shared__ float piece_memory[];
  constexpr int tile = CachePieces::tile, threads = CachePieces::threads;
  const kernels::CacheShape& shape = k.shape;
  const int thread = static_cast<int>(threadIdx.x), size = static_cast<int>(shape.head_size);
  const Index group = shape.heads / shape.kv_heads, done = Index{blockIdx.z} * pieces.most_heads;
  const Index first_head = (blockIdx.x * group) + done;
  const PieceMemory shared{size, min(static_cast<int>(group - done), pieces.most_heads),
                           piece_memory};
  for (int i = thread; i < shared.heads * size; i += threads) {
    shared.queries()[i] = load_one(k.q + (first_head * size) + i);
    shared.mixed()[i] = 0.0F;
  }
  if (thread < shared.heads) {
    shared.largest()[thread] = -INFINITY;
    shared.sums()[thread] = 0.0F;
  }

  const Range seen = shape.seen(first_head / shape.heads);
  const Index begin = seen.begin + (blockIdx.y * pieces.length);
  const Index end = begin + pieces.length < seen.end ? begin + pieces.length : seen.end;
  for (Index position = begin; position < end; position += tile) {
    const int count = end - position < tile ? static_cast<int>(end - position) : tile;
    const Index at = shape.offset(first_head) + (position * shape.width());
    stage_tile<Width>(shared, k.keys + at, shape.width(), count);
    weigh_tile(k, shared, count);
    stage_tile<Width>(shared, k.values + at, shape.width(), count);
    for (int i = thread; i < shared.heads * size; i += threads) {
      const int head = i / size, column = i % size;
      float sum = shared.mixed()[i] * shared.rescales()[head];
      for (int p = 0; p < count; ++p)
        sum += shared.weights()[(head * tile) + p] * shared.tile(p)[column];
      shared.mixed()[i] = sum;
    }
  }

  const auto place_of = [&](int head) { return ((first_head + head) * pieces.count) + blockIdx.y; };
  for (int i = thread; i < shared.heads * size; i += threads)
    pieces.mixed[(place_of(i / size) * size) + (i % size)] = shared.mixed()[i];
  if (thread < shared.heads) {
    pieces.largest[place_of(thread)] = shared.largest()[thread];
    pieces.sums[place_of(thread)] = shared.sums()[thread];
  }
}

template <class T>
__global__ void __launch_bounds__(sweep_threads)
    join_pieces_kernel(T* out, CachePieces pieces, Index elements, Index size) {
  Turns::in_grid().until(elements, [&](Index i) {
    const Index first = i / size * pieces.count;
    float largest = -INFINITY, sum = 0.0F, mixed = 0.0F;
    for (Index p = first; p < first + pieces.count; ++p)
      largest = fmaxf(largest, pieces.largest[p]);
    for (Index p = first; p < first + pieces.count; ++p) {
      const float share = __expf(pieces.largest[p] - largest);
      sum += share * pieces.sums[p];
      mixed += share * pieces.mixed[(p * size) + (i % size)];
    }
    Lanes<1>{i}.store(out, mixed / sum);
  });
}

template <class T>
void compute(Queue& queue, const kernels::AttendToCache<T>& k) {
  const kernels::CacheShape& shape = k.shape;
  const Index heads = shape.samples * shape.heads, size = shape.head_size;
  if (heads == 0 || size == 0) return;
  require(size <= CachePieces::largest_head, "generation on a GPU takes a head size of at most ",
          CachePieces::largest_head, ", not ", size);
  const Index group = shape.heads / shape.kv_heads;
  const int most_heads = CachePieces::heads_per_block(size);
  const Index parts = ceil_div(group, most_heads);
  // There are enough blocks to fill the GPU, but no piece is so short that joining it would matter.
  const Index wanted = ceil_div(Index{16} * queue.multiprocessors(), heads / group * parts);
  const Index length =
      std::max<Index>(128, round_up(ceil_div(shape.longest, wanted), CachePieces::tile));
  const Index count = ceil_div(shape.longest, length);
  float* scratch = queue.scratch(heads * count * (size + 2));
  const CachePieces pieces{
      most_heads, count, length, scratch + (2 * heads * count), scratch, scratch + (heads * count)};
  const Index shared_floats = PieceMemory::floats(size, std::min<Index>(group, most_heads));
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    queue.launch(attend_to_piece_kernel<T, Width>,
                 {extents(heads / group, count, parts), extents(CachePieces::threads),
                  shared_floats * bytes_of<float>},
                 k, pieces);
  };
  with_row_width<pack_width<T>>(launch, size, k.keys, k.values);
  queue.launch(join_pieces_kernel<T>, sweep_shape(queue, heads * size), k.out, pieces, heads * size,
               size);
}

}  // namespace zeropar::detail::cuda
