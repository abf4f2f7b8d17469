#pragma once

#include <algorithm>
#include <numeric>

#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

/// Rows this far apart have the same position. With documents no two are known to.
template <class T>
ZEROPAR_HOST_DEVICE Index rotary_period(const kernels::Rotary<T>& k) {
  return k.documents ? k.rows : k.sequence;
}

/// A warp keeps the angles of one position in registers and turns that position of every head, in
/// every `gridDim.y`-th period. Its lanes are x across half a head and y over the heads.
template <class T, int Width>
__global__ void rotary_kernel(kernels::Rotary<T> k) {
  const Index first = (Index{blockIdx.x} * blockDim.z) + threadIdx.z;
  const Index period = rotary_period(k);
  if (first >= period) return;
  const Index pairs = k.turning / 2;
  const Index position = k.documents ? k.position_of(first) : k.positions.global(first);
  const float* angles = k.table + (position * k.turning);
  const Turns rows{first + (blockIdx.y * period), gridDim.y * period};
  const Turns heads{threadIdx.y, blockDim.y};

  Turns::in_block().until(pairs / Width, [&](Index pack) {
    const Lanes<Width> lanes{pack * Width};
    const Vec<Width> cosine = lanes.load(angles);
    const Vec<Width> sine = lanes.load(angles + pairs) * (k.inverse ? -1.0F : 1.0F);
    rows.until(k.rows, [&](Index row) {
      heads.until(k.heads, [&](Index head) {
        const T* x = k.x + (row * k.x_pitch) + (head * k.head_size);
        T* y = k.y + (row * k.y_pitch) + (head * k.head_size);
        const Vec<Width> low = lanes.load(x);
        const Vec<Width> high = lanes.load(x + pairs);
        lanes.store(y, (low * cosine) - (high * sine));
        lanes.store(y + pairs, (high * cosine) + (low * sine));
      });
    });
  });
  Turns::in_block().until((k.head_size - k.turning) / Width, [&](Index pack) {
    const Lanes<Width> lanes{k.turning + (pack * Width)};
    rows.until(k.rows, [&](Index row) {
      heads.until(k.heads, [&](Index head) {
        lanes.store(k.y + (row * k.y_pitch) + (head * k.head_size),
                    lanes.load(k.x + (row * k.x_pitch) + (head * k.head_size)));
      });
    });
  });
}

template <class T>
void compute(Queue& queue, const kernels::Rotary<T>& k) {
  if (k.rows == 0 || k.heads == 0 || k.head_size == 0) return;
  constexpr Index warps = sweep_threads / warp_threads;
  const Index period = rotary_period(k);
  const Index blocks = ceil_div(std::min(period, k.rows), warps);
  // Sequences go to different blocks, which read the table again, only to fill the GPU.
  const Index wanted = Index{queue.multiprocessors()} * resident_sweep_blocks;
  const Index slices = std::min(ceil_div(k.rows, period), ceil_div(wanted, blocks));
  const Index pairs = k.turning / 2;
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    const Index across = threads_across(pairs / Width, warp_threads);
    queue.launch(rotary_kernel<T, Width>,
                 {extents(blocks, slices), extents(across, warp_threads / across, warps)}, k);
  };
  with_row_width<pack_width<T>>(
      launch, std::gcd(std::gcd(pairs, k.head_size), std::gcd(k.y_pitch, k.x_pitch)), k.y, k.x,
      k.table);
}

}  // namespace zeropar::detail::cuda
