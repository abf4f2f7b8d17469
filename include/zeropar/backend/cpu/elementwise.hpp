#pragma once

#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

template <class T>
void compute(Workers& workers, const kernels::Add<T>& k) {
  workers.for_elements(k.count, [k](auto lanes) ZEROPAR_INLINE {
    lanes.store(k.y, lanes.load(k.a) + lanes.load(k.b));
  });
}

template <class T>
void compute(Workers& workers, const kernels::Accumulate<T>& k) {
  workers.for_elements(k.count, [k](auto lanes) ZEROPAR_INLINE {
    lanes.store(k.total, lanes.load(k.total) + lanes.load(k.x));
  });
}

template <class From, class To>
void compute(Workers& workers, const kernels::Weigh<From, To>& k) {
  if (k.changes_nothing()) return;
  workers.for_elements(k.count, [k, factor = *k.factor](auto lanes) ZEROPAR_INLINE {
    const auto part = lanes.load(k.x) * factor;
    lanes.store(k.y, k.accumulate ? lanes.load(k.y) + part : part);
  });
}

template <class T>
void compute(Workers& workers, const kernels::AddMany<T>& k) {
  workers.for_elements(k.count, [y = k.y, x = &k.x[0], n = k.summands](auto lanes) ZEROPAR_INLINE {
    auto sum = lanes.load(x[0]);
    for (int s = 1; s < n; ++s) sum = sum + lanes.load(x[s]);
    lanes.store(y, sum);
  });
}

template <class T, Activation Kind>
void compute(Workers& workers, const kernels::ActivationForward<T, Kind>& k) {
  workers.for_elements(k.count, [k](auto lanes) ZEROPAR_INLINE {
    lanes.store(k.y, math::activate<Kind>(lanes.load(k.x)).value);
  });
}

template <class T, Activation Kind>
void compute(Workers& workers, const kernels::ActivationBackward<T, Kind>& k) {
  workers.for_elements(k.count, [k](auto lanes) ZEROPAR_INLINE {
    lanes.store(k.dx, lanes.load(k.dy) * math::activate<Kind>(lanes.load(k.x)).slope);
  });
}

template <class T>
void compute(Workers& workers, const kernels::SwiGluForward<T>& all) {
  for (Index row = 0; row < all.rows; ++row) {
    workers.for_elements(all.count, [k = all.row(row)](auto lanes) ZEROPAR_INLINE {
      lanes.store(k.y,
                  math::activate<Activation::silu>(lanes.load(k.gate)).value * lanes.load(k.up));
    });
  }
}

template <class T>
void compute(Workers& workers, const kernels::SwiGluBackward<T>& all) {
  for (Index row = 0; row < all.rows; ++row) {
    workers.for_elements(all.count, [k = all.row(row)](auto lanes) ZEROPAR_INLINE {
      const auto silu = math::activate<Activation::silu>(lanes.load(k.gate));
      const auto dy = lanes.load(k.dy);
      const auto up = lanes.load(k.up);
      lanes.store(k.dgate, dy * up * silu.slope);
      lanes.store(k.dup, dy * silu.value);
    });
  }
}

template <class T>
void compute(Workers& workers, const kernels::ColumnAffine<T>& k) {
  if (k.columns == 1) {  // one factor for all: run along the rows
    const float factor = k.factor != nullptr ? to_float(*k.factor) : 1.0F;
    const float bias = k.bias != nullptr ? to_float(*k.bias) : 0.0F;
    workers.for_elements(k.rows, [=](auto lanes) ZEROPAR_INLINE {
      lanes.store(k.y, (lanes.load(k.x) * factor) + bias);
    });
    return;
  }
  workers.for_rows(k.rows, k.columns, [k](auto set, Index row) ZEROPAR_INLINE {
    for_lanes(set, {0, k.columns}, [&](auto lanes) ZEROPAR_INLINE {
      auto x = lanes.load(k.x + (row * k.columns));
      if (k.factor != nullptr) x = x * lanes.load(k.factor);
      if (k.bias != nullptr) x = x + lanes.load(k.bias);
      lanes.store(k.y + (row * k.columns), x);
    });
  });
}

}  // namespace zeropar::detail::cpu
