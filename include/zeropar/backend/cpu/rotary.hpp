#pragma once

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

template <class T>
void compute(Workers& workers, const kernels::Rotary<T>& k) {
  workers.for_rows(k.rows, k.heads * k.head_size, [k](auto set, Index row) ZEROPAR_INLINE {
    const Index pairs = k.turning / 2;
    const float* angles = k.table + (k.position_of(row) * k.turning);
    const float direction = k.inverse ? -1.0F : 1.0F;
    for (Index head = 0; head < k.heads; ++head) {
      const T* x = k.x + (row * k.x_pitch) + (head * k.head_size);
      T* y = k.y + (row * k.y_pitch) + (head * k.head_size);
      for_lanes(set, {0, pairs}, [&](auto lanes) ZEROPAR_INLINE {
        const auto cosine = lanes.load(angles);
        const auto sine = lanes.load(angles + pairs) * direction;
        const auto low = lanes.load(x);
        const auto high = lanes.load(x + pairs);
        lanes.store(y, (low * cosine) - (high * sine));
        lanes.store(y + pairs, (high * cosine) + (low * sine));
      });
      for (Index i = k.turning; i < k.head_size; ++i) y[i] = x[i];
    }
  });
}

}  // namespace zeropar::detail::cpu
