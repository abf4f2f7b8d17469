#pragma once

#include <algorithm>

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

/// A task for each query head. Those of one group are neighbours, and so share the cached keys.
template <class T>
void compute(Workers& workers, const kernels::AttendToCache<T>& k) {
  const kernels::CacheShape& shape = k.shape;
  const Range features{0, shape.head_size};
  const Index stride = shape.width();
  const auto attend = [&](Index head, float* scratch) {
    const Range seen = shape.seen(head / shape.heads);
    const Range places{0, seen.size()};
    const Index first = shape.offset(head) + (seen.begin * stride);
    const T* q = k.q + (head * shape.head_size);
    float* mixed = scratch;
    float* weights = scratch + shape.head_size;
    std::fill_n(mixed, shape.head_size, 0.0F);
    vectorized(workers.isa(), [&]<class Set>(Set set) ZEROPAR_INLINE {
      float largest = minus_infinity;
      for (Index at = 0; at < places.end; ++at) {
        const T* key = k.keys + first + (at * stride);
        Vec<Set> dot;
        for_lanes(set, features, [&](auto lanes) ZEROPAR_INLINE {
          dot = multiply_add(lanes.load(q), lanes.load(key), dot);
        });
        weights[at] = k.score(dot.sum());
        largest = std::max(largest, weights[at]);
      }
      Vec<Set> total;
      for_lanes(set, places, [&](auto lanes) ZEROPAR_INLINE {
        const Vec<Set> weight = exponential(lanes.load(weights, minus_infinity) - largest);
        lanes.store(weights, weight);
        total = total + weight;
      });
      for (Index at = 0; at < places.end; ++at) {
        const T* value = k.values + first + (at * stride);
        const Vec<Set> weight(weights[at]);
        for_lanes(set, features, [&](auto lanes) ZEROPAR_INLINE {
          lanes.store(mixed, multiply_add(weight, lanes.load(value), lanes.load(mixed)));
        });
      }
      const float sum = total.sum();
      for_lanes(set, features, [&](auto lanes) ZEROPAR_INLINE {
        lanes.store(k.out + (head * shape.head_size), lanes.load(mixed) / sum);
      });
    });
  };
  workers.parallel_for(shape.samples * shape.heads, shape.head_size + shape.longest, attend);
}

}  // namespace zeropar::detail::cpu
