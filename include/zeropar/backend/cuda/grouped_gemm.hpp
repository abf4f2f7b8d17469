#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "zeropar/backend/cuda/gemm.hpp"
#include "zeropar/backend/cuda/sweep.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::cuda {

#if CUBLAS_VERSION >= 120500

/// Few enough that their addresses fit a kernel's arguments.
inline constexpr int most_grouped = 128;

template <class T>
struct GroupAddresses {
  const T* of[3 * most_grouped];  // all of cuBLAS's A, then its B, then its C
};

/// cuBLAS reads the addresses from device memory. As arguments they need no pinned copy.
template <class T>
__global__ void store_addresses_kernel(const T** to,
                                       const __grid_constant__ GroupAddresses<T> addresses) {
  to[threadIdx.x] = addresses.of[threadIdx.x];
}

/// The arguments of one grouped call, in which each product is a group of its own.
template <class T>
class GemmGroup {
 public:
  /// Grouped products must be aligned, and have 32-bit sizes.
  static bool takes(const kernels::Gemm<T, T>& k) {
    return std::min({k.m, k.n, k.k}) > 0 &&
           std::max({k.m, k.n, k.k}) <= std::numeric_limits<int>::max() &&
           kernels::address_bits(k.a, k.b, k.c) % 16 == 0;
  }

  bool full() const { return count_ == most_grouped; }

  /// As in a single product, the operands swap places.
  void add(const kernels::Gemm<T, T>& k) {
    const std::size_t i = count_++;
    addresses_.of[i] = k.b;
    addresses_.of[most_grouped + i] = k.a;
    addresses_.of[most_grouped + most_grouped + i] = k.c;
    left_[i] = k.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    right_[i] = k.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
    rows_[i] = static_cast<int>(k.n);
    columns_[i] = static_cast<int>(k.m);
    depth_[i] = static_cast<int>(k.k);
    left_leading_[i] = k.transpose_b ? depth_[i] : rows_[i];
    right_leading_[i] = k.transpose_a ? columns_[i] : depth_[i];
    alpha_[i] = 1.0F;
    beta_[i] = k.accumulate ? 1.0F : 0.0F;
    sizes_[i] = 1;
  }

  void flush(Queue& queue) {
    if (count_ == 0) return;
    constexpr Index all = Index{3} * most_grouped;
    void** stored = queue.scratch<void*>(all);
    queue.launch(store_addresses_kernel<T>, {1, all}, queue.scratch<const T*>(all), addresses_);
    queue.with_cublas([&](cublasHandle_t handle) {
      check(cublasGemmGroupedBatchedEx(handle, left_.data(), right_.data(), rows_.data(),
                                       columns_.data(), depth_.data(), alpha_.data(), stored,
                                       cublas_type<T>, left_leading_.data(), stored + most_grouped,
                                       cublas_type<T>, right_leading_.data(), beta_.data(),
                                       stored + all - most_grouped, cublas_type<T>, rows_.data(),
                                       static_cast<int>(count_), sizes_.data(), CUBLAS_COMPUTE_32F),
            "cublasGemmGroupedBatchedEx");
    });
    count_ = 0;
  }

 private:
  std::size_t count_ = 0;
  GroupAddresses<T> addresses_{};
  std::array<cublasOperation_t, most_grouped> left_{}, right_{};
  std::array<int, most_grouped> rows_{}, columns_{}, depth_{}, left_leading_{}, right_leading_{};
  std::array<int, most_grouped> sizes_{};
  std::array<float, most_grouped> alpha_{}, beta_{};
};

template <class T>
void compute(Queue& queue, const kernels::GroupedGemm<T>& k) {
  GemmGroup<T> group;
  for (const kernels::Gemm<T, T>& product : k.products) {
    if (GemmGroup<T>::takes(product)) {
      group.add(product);
    } else {
      compute(queue, product);
    }
    if (group.full()) group.flush(queue);
  }
  group.flush(queue);
}

#else  // Grouped products of 16 bits came with CUDA 12.5.

template <class T>
void compute(Queue& queue, const kernels::GroupedGemm<T>& k) {
  for (const kernels::Gemm<T, T>& product : k.products) compute(queue, product);
}

#endif

}  // namespace zeropar::detail::cuda
