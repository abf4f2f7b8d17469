#pragma once

// The iteration of Muon (Jordan et al., 2024), which moves all singular values of a matrix near 1.

#include <algorithm>
#include <array>

#include "zeropar/backend/convert.hpp"
#include "zeropar/comm/rank.hpp"

namespace zeropar::detail {

/// Replaces matrix[rows, columns] with `factor` times its orthogonal form, computed in `T`. Each
/// step is x = a x + (b g + c g g) x, where g is the smaller of x x' and x' x.
template <Real T, Backend B>
void orthogonalize(Rank<B>& rank, float* matrix, Index rows, Index columns, int steps,
                   float factor) {
  constexpr float a = 3.4445F, b = -4.7750F, c = 2.0315F;
  typename B::Stream& stream = rank.stream();
  const Index count = rows * columns, side = std::min(rows, columns);
  const bool is_tall = rows > columns;
  const std::array held{rank.memory().template allocate<T>(count, Use::buffers),
                        rank.memory().template allocate<T>(side * side, Use::buffers),
                        rank.memory().template allocate<float>(1, Use::buffers)};
  T* x = held[0].template data<T>();
  T* gram = held[1].template data<T>();
  float* squares = held[2].template data<float>();
  float* product = matrix;  // Its own values are in x by then.

  convert(stream, x, dtype_of<T>, matrix, DType::fp32, count);
  stream.run(kernels::Fill{squares, 1, 0.0F});
  stream.run(kernels::SquaredDistance<T>{squares, x, nullptr, count});
  stream.run(kernels::Normalize<T>{x, squares, count});
  for (int step = 0; step < steps; ++step) {
    stream.run(kernels::Gemm<T, T>{gram, x, x, side, side, count / side, is_tall, !is_tall});
    stream.run(kernels::Gemm<T, float>{product, gram, gram, side, side, side});
    stream.run(kernels::Blend<T>{gram, product, side * side, b, c});
    stream.run(kernels::Gemm<T, float>{product, is_tall ? x : gram, is_tall ? gram : x, rows,
                                       columns, side});
    stream.run(kernels::Blend<T>{x, product, count, a, 1.0F});
  }
  convert(stream, matrix, DType::fp32, x, dtype_of<T>, count);
  stream.run(kernels::Scale<float>{matrix, matrix, count, factor});
}

}  // namespace zeropar::detail
