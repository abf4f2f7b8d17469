#pragma once

// How threads share a flat run of elements.

#include <algorithm>
#include <cstdint>

#include "zeropar/backend/cuda/queue.hpp"
#include "zeropar/backend/cuda/vec.hpp"

namespace zeropar::detail::cuda {

inline constexpr int warp_threads = 32;
inline constexpr int sweep_threads = 256;

/// Blocks of `sweep_threads` that a multiprocessor of an A100 or H100 holds at once.
inline constexpr int resident_sweep_blocks = 8;

inline dim3 extents(Index x, Index y = 1, Index z = 1) {
  return {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
}

/// The items that one thread takes: first, first + stride, and so on.
struct Turns {
  Index first;
  Index stride;

  static ZEROPAR_DEVICE Turns in_block() { return {threadIdx.x, blockDim.x}; }
  static ZEROPAR_DEVICE Turns in_grid() {
    return {(Index{blockIdx.x} * blockDim.x) + threadIdx.x, Index{gridDim.x} * blockDim.x};
  }

  /// Calls `body(item)` for those below `end`. A body that stores nothing has the loads of `Batch`
  /// items in flight together. The compiler's own unrolling would divide by the stride.
  template <int Batch = 1, class Body>
  ZEROPAR_DEVICE void until(Index end, const Body& body) const {
    Index item = first;
    if constexpr (Batch > 1) {
#pragma unroll 1
      for (; item + ((Batch - 1) * stride) < end; item += Batch * stride) {
#pragma unroll
        for (int b = 0; b < Batch; ++b) body(item + (b * stride));
      }
    }
#pragma unroll 1
    for (; item < end; item += stride) body(item);
  }
};

/// `count` elements of several arrays, cut into single elements up to the first aligned one, whole
/// packs, and a tail. Arrays that do not reach alignment together are taken element by element.
template <int Width>
class Sweep {
 public:
  template <class Lead, class... Others>
  __host__ __device__ Sweep(Index count, const Lead* lead, const Others*... others)
      : count_(count),
        head_((line - phase(lead)) % line),
        packs_(count > head_ ? (count - head_) / Width : 0) {
    (include(others), ...);
  }

  /// A null array is never accessed, so it changes nothing.
  template <class T>
  __host__ __device__ void include(const T* array) {
    if (array != nullptr && (phase(array) + head_) % Width != 0) packs_ = 0;
  }

  /// For rows that lie this many elements apart.
  void include_pitch(Index pitch) {
    if (pitch % Width != 0) packs_ = 0;
  }

  /// The most threads that would all have work.
  Index parallelism() const { return std::max(packs_, count_ - (packs_ * Width)); }

  /// Calls `body(lanes)` for this thread's share, with `Lanes<Width>` or `Lanes<1>`.
  template <int Batch = 1, class Body>
  ZEROPAR_DEVICE void for_each(Turns turns, const Body& body) const {
    turns.until<Batch>(packs_, [&](Index pack) { body(Lanes<Width>{head_ + (pack * Width)}); });
    const Index packed = packs_ * Width;
    turns.until(count_ - packed, [&](Index i) { body(Lanes<1>{i < head_ ? i : i + packed}); });
  }

  /// Shared among the whole grid.
  template <int Batch = 1, class Body>
  ZEROPAR_DEVICE void for_each(const Body& body) const {
    for_each<Batch>(Turns::in_grid(), body);
  }

 private:
  /// Packs start on a 128-byte line, so that no two warps share a sector.
  static constexpr int line = 8 * Width;

  template <class T>
  static __host__ __device__ int phase(const T* array) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(array) / sizeof(T) % line);
  }

  Index count_;
  int head_;
  Index packs_;
};

template <class T>
using SweepOf = Sweep<pack_width<T>>;

/// Several waves of blocks, so that a last, partly filled wave costs little at any occupancy.
inline LaunchShape sweep_shape(const Queue& queue, Index threads) {
  const Index most = Index{queue.multiprocessors()} * resident_sweep_blocks * 4;
  return {extents(std::min(ceil_div(threads, sweep_threads), most)), extents(sweep_threads)};
}

/// Launches `kernel(k, sweep)` over `count` elements of `arrays`, the first of which is not null.
template <class Arguments, int Width, class... Arrays>
void launch_sweep(Queue& queue, void (*kernel)(Arguments, Sweep<Width>), const Arguments& k,
                  Index count, const Arrays*... arrays) {
  const Sweep<Width> sweep(count, arrays...);
  queue.launch(kernel, sweep_shape(queue, sweep.parallelism()), k, sweep);
}

}  // namespace zeropar::detail::cuda
