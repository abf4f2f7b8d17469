#pragma once

// Three operations from outside the library, which run on every back end.

#include <zeropar/training.hpp>

namespace outside {

namespace zp = zeropar;

struct Bend {
  ZEROPAR_MATH static auto value(const auto& x, const auto& gain) {
    return x + (gain * maximum(x, 0.0F) * x);
  }
  ZEROPAR_MATH static auto derivative(const auto& x, const auto& gain) {
    const auto positive = maximum(x, 0.0F);
    return zp::Slopes{1.0F + (2.0F * gain * positive), positive * x};
  }
};

struct UnitLength {
  ZEROPAR_MATH static float inverse(const auto& row) {
    return 1.0F /
           sqrtf(row.sum([](const auto& x, const auto&...) ZEROPAR_INLINE { return x * x; }));
  }
  ZEROPAR_MATH static void forward(const auto& row) {
    const float scale = inverse(row);
    row.write([&](const auto& x) ZEROPAR_INLINE { return x * scale; });
  }
  ZEROPAR_MATH static void backward(const auto& row) {
    const float scale = inverse(row);
    const float along =
        row.sum([](const auto& x, const auto& dy) ZEROPAR_INLINE { return x * dy; });
    row.write([&](const auto& x, const auto& dy)
                  ZEROPAR_INLINE { return (dy - (x * along * scale * scale)) * scale; });
  }
};

/// Each row minus its mean, with the features split over tp. The ranks exchange one sum per row.
template <class X>
auto centred(const X& x) {
  const auto mean = zp::redistribute<zp::Fanout>(zp::mean<zp::feature>(x));
  return x - zp::unsqueeze<zp::feature>(mean);
}

struct Mixer {
  zp::Parallel<zp::ColWise, zp::Linear> up;
  zp::Parameter gain;
  zp::Parallel<zp::RowWise, zp::Linear> down;

  explicit Mixer(const zp::Scope& s)
      : up(s / "up", 8, 30),
        gain(s.parameter("gain", {30}, zp::Init::constant(0.5F))),
        down(s / "down", 30, 8) {}
  auto operator()(const auto& x) const {
    return zp::map_rows(UnitLength{}, down(zp::map(Bend{}, centred(up(x)), gain)));
  }
};

}  // namespace outside
