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

/// Puts k and v, each [samples, kv_heads * head_size], at each sample's newest position.
template <Real T>
struct AppendToCache : PerItem {
  T *keys, *values;
  const T *k, *v;
  CacheShape shape;

  Index items() const { return shape.samples * shape.width(); }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index sample = i / shape.width();
    const Index row = (sample * shape.capacity) + shape.newest(sample);
    const Index at = (row * shape.width()) + (i % shape.width());
    keys[at] = k[i];
    values[at] = v[i];
  }

  KernelCost cost() const { return passes<T>(items(), 4); }
};

/// `out` and `q` are [samples, heads, head_size]. Positions that are not seen are not read.
template <Real T>
struct AttendToCache {
  T* out;
  const T *q, *keys, *values;
  CacheShape shape;
  float scale;
  float cap = 0.0F;  // of the scores, or 0

  ZEROPAR_HOST_DEVICE float score(float dot) const {
    return cap > 0.0F ? cap * tanhf(dot * scale / cap) : dot * scale;
  }

  KernelCost cost() const { return passes<T>(shape.samples * shape.longest * shape.width(), 2); }
};

}  // namespace zeropar::detail::kernels
