#pragma once

// The difference between two models' attention scores is one product: [q, -q'] [k, k']^T.

#include "zeropar/backend/documents.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// Where x[samples, positions, own_heads, head_size] lies in packed[samples, heads, positions,
/// width]. Each of its heads serves a group of `heads`.
struct HeadPacking {
  Index samples, positions, heads, own_heads, head_size, width, first_column;
  float factor;

  ZEROPAR_HOST_DEVICE Index packed(Index token, Index head, Index d) const {
    const Index matrix = (token / positions * heads) + head;
    return (((matrix * positions) + (token % positions)) * width) + first_column + d;
  }
  ZEROPAR_HOST_DEVICE Index group() const { return heads / own_heads; }
};

template <Real T>
struct PackHeads : PerItem {
  float* packed;
  const T* x;
  HeadPacking p;

  Index items() const { return p.samples * p.positions * p.own_heads * p.head_size; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / p.head_size;
    for (Index g = 0; g < p.group(); ++g) {
      packed[p.packed(row / p.own_heads, (row % p.own_heads * p.group()) + g, i % p.head_size)] =
          to_float(x[i]) * p.factor;
    }
  }

  KernelCost cost() const { return {times(items(), sizeof(T) + sizeof(float))}; }
};

/// Its transpose, times 2 * *seed.
template <Real T>
struct UnpackHeads : PerItem {
  T* dx;
  const float* packed;
  const float* seed;
  HeadPacking p;

  Index items() const { return p.samples * p.positions * p.own_heads * p.head_size; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / p.head_size;
    float sum = 0.0F;
    for (Index g = 0; g < p.group(); ++g) {
      sum +=
          packed[p.packed(row / p.own_heads, (row % p.own_heads * p.group()) + g, i % p.head_size)];
    }
    dx[i] = from_float<T>(sum * p.factor * 2 * *seed);
  }

  KernelCost cost() const { return {times(items(), sizeof(T) + sizeof(float))}; }
};

/// Zeroes what attention masks of scores[queries, keys], a tile of one sample from `first_query`.
struct ZeroMaskedScores : PerItem {
  float* scores;
  Index sample, first_query, queries, keys;
  bool causal;
  DocumentTable documents;

  Index items() const { return queries * keys; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index query = first_query + (i / keys);
    const auto key = static_cast<std::int32_t>(i % keys);
    if ((causal && key > query) || (documents && !documents.at(sample, query).contains(key)))
      scores[i] = 0.0F;
  }

  KernelCost cost() const { return passes<float>(items(), 1); }
};

}  // namespace zeropar::detail::kernels
