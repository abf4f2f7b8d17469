#pragma once

// The attention of one new token in each sample, over the keys and values of all before it.

#include "zeropar/backend/documents.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// Keys and values are [samples, capacity, kv_heads, head_size].
struct CacheShape {
  Index samples, heads, kv_heads, head_size, capacity;
  Index longest;  // no sample sees more positions, the new one included
  /// [samples]: from the start of its document to the capacity, counted from the new token.
  const Span* spans;

  ZEROPAR_HOST_DEVICE Index newest(Index sample) const { return capacity - spans[sample].end; }
  ZEROPAR_HOST_DEVICE Range seen(Index sample) const {
    const Index in_document = 1 - spans[sample].begin, end = newest(sample) + 1;
    return {end - (in_document < longest ? in_document : longest), end};
  }
  ZEROPAR_HOST_DEVICE Index width() const { return kv_heads * head_size; }
  /// Of what a query head reads at position 0. `head` counts across the samples.
  ZEROPAR_HOST_DEVICE Index offset(Index head) const {
    return (head / heads * capacity * width()) + (head % heads / (heads / kv_heads) * head_size);
  }
};

/// Puts x[samples, kv_heads * head_size] at each sample's newest position.
template <Real T>
struct AppendToCache : PerItem {
  T* cache;
  const T* x;
  CacheShape shape;

  Index items() const { return shape.samples * shape.width(); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index sample = i / shape.width();
    const Index row = (sample * shape.capacity) + shape.newest(sample);
    cache[(row * shape.width()) + (i % shape.width())] = x[i];
  }

  KernelCost cost() const { return passes<T>(items(), 2); }
};

/// scores[samples, heads, longest], from the first position that is seen, and then -inf.
template <Real T>
struct CachedScores : PerItem {
  static constexpr Index grain = 128;
  float* scores;
  const T* q;
  const T* keys;
  CacheShape shape;
  float scale;
  float cap = 0.0F;

  Index items() const { return shape.samples * shape.heads * shape.longest; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index head = i / shape.longest;
    const Range seen = shape.seen(head / shape.heads);
    const Index position = seen.begin + (i % shape.longest);
    if (position >= seen.end) {
      scores[i] = -INFINITY;
      return;
    }
    const T* key = keys + shape.offset(head) + (position * shape.width());
    float dot = 0.0F;
    for (Index d = 0; d < shape.head_size; ++d)
      dot += to_float(q[(head * shape.head_size) + d]) * to_float(key[d]);
    scores[i] = cap > 0.0F ? cap * tanhf(dot * scale / cap) : dot * scale;
  }

  KernelCost cost() const { return passes<T>(shape.samples * shape.longest * shape.width(), 1); }
};

/// out[samples, heads, head_size] = the values, weighted by weights[samples, heads, longest].
template <Real T>
struct MixCachedValues : PerItem {
  static constexpr Index grain = 64;
  T* out;
  const float* weights;
  const T* values;
  CacheShape shape;

  Index items() const { return shape.samples * shape.heads * shape.head_size; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index head = i / shape.head_size;
    const Range seen = shape.seen(head / shape.heads);
    const T* column = values + shape.offset(head) + (i % shape.head_size);
    float sum = 0.0F;
    for (Index at = seen.begin; at < seen.end; ++at)
      sum +=
          weights[(head * shape.longest) + at - seen.begin] * to_float(column[at * shape.width()]);
    out[i] = from_float<T>(sum);
  }

  KernelCost cost() const { return passes<T>(shape.samples * shape.longest * shape.width(), 1); }
};

}  // namespace zeropar::detail::kernels
