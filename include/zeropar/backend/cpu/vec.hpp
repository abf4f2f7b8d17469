#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "zeropar/backend/cpu/isa.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::cpu {

inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// One register of floats. Passed by reference only: the calling convention of a vector depends
/// on the instruction set.
template <class Set>
struct Vec {
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;

  static constexpr int lanes = Set::lanes;

  Floats v;

  ZEROPAR_INLINE Vec() : v{} {}
  ZEROPAR_INLINE Vec(float x) { Set::broadcast(v, x); }
  ZEROPAR_INLINE explicit Vec(const Floats& floats) : v(floats) {}

  ZEROPAR_INLINE float lane(int i) const { return v[i]; }
  ZEROPAR_INLINE void set_lane(int i, float x) { v[i] = x; }

  ZEROPAR_INLINE friend Vec operator+(const Vec& a, const Vec& b) { return Vec(a.v + b.v); }
  ZEROPAR_INLINE friend Vec operator-(const Vec& a, const Vec& b) { return Vec(a.v - b.v); }
  ZEROPAR_INLINE friend Vec operator*(const Vec& a, const Vec& b) { return Vec(a.v * b.v); }
  ZEROPAR_INLINE friend Vec operator/(const Vec& a, const Vec& b) { return Vec(a.v / b.v); }
  ZEROPAR_INLINE friend Vec operator-(const Vec& a) { return Vec(-a.v); }

  ZEROPAR_INLINE friend Vec multiply_add(const Vec& a, const Vec& b, const Vec& c) {
    return Vec((a.v * b.v) + c.v);
  }
  ZEROPAR_INLINE friend Vec maximum(const Vec& a, const Vec& b) {
    return Vec(a.v > b.v ? a.v : b.v);
  }
  ZEROPAR_INLINE friend Vec magnitude(const Vec& x) {
    return Vec(reinterpret_cast<Floats>(reinterpret_cast<Words>(x.v) & 0x7fffffffU));
  }
  /// Of two magnitudes. Their bits sort as they do, with a NaN above all.
  ZEROPAR_INLINE friend Vec larger_magnitude(const Vec& a, const Vec& b) {
    return Vec(reinterpret_cast<Words>(a.v) > reinterpret_cast<Words>(b.v) ? a.v : b.v);
  }
  // A comparison gives 1 or 0 in each lane.
  ZEROPAR_INLINE friend Vec operator<(const Vec& a, const Vec& b) {
    return Vec(a.v < b.v ? Vec(1.0F).v : Floats{});
  }
  ZEROPAR_INLINE friend Vec operator<=(const Vec& a, const Vec& b) {
    return Vec(a.v <= b.v ? Vec(1.0F).v : Floats{});
  }
  ZEROPAR_INLINE friend Vec operator>(const Vec& a, const Vec& b) { return b < a; }
  ZEROPAR_INLINE friend Vec operator>=(const Vec& a, const Vec& b) { return b <= a; }
  ZEROPAR_INLINE friend Vec equal(const Vec& a, const Vec& b) {
    return Vec(a.v == b.v ? Vec(1.0F).v : Floats{});
  }
  ZEROPAR_INLINE friend Vec where(const Vec& condition, const Vec& a, const Vec& b) {
    return Vec(condition.v == Floats{} ? b.v : a.v);
  }
  ZEROPAR_INLINE friend Vec square_root(const Vec& x) {
    Vec root = x;
    Set::square_root(root.v);
    return root;
  }

  /// Within 2 ulp. Flushes to zero below -87 and saturates above 88; a NaN passes.
  ZEROPAR_INLINE friend Vec exponential(const Vec& input) {
    const Vec highest(88.0F);
    const Vec x(highest.v < input.v ? highest.v : input.v);
    const Vec rounder(0x1.8p23F + 127.0F);  // leaves round(x / ln 2) + 127 in the lowest bits
    const Vec biased = multiply_add(x, 1.44269504F, rounder);
    const Vec n = biased - rounder;
    const Vec r = multiply_add(n, -1.42860682e-6F, multiply_add(n, -0.693145752F, x));
    Vec series = multiply_add(r, 1.0F / 5040, 1.0F / 720);
    series = multiply_add(series, r, 1.0F / 120);
    series = multiply_add(series, r, 1.0F / 24);
    series = multiply_add(series, r, 1.0F / 6);
    series = multiply_add(series, r, 0.5F);
    series = multiply_add(series, r, 1.0F);
    series = multiply_add(series, r, 1.0F);
    const Vec power(reinterpret_cast<Floats>(reinterpret_cast<Words>(biased.v) << 23));
    return Vec(x.v < Vec(-87.0F).v ? Floats{} : series.v * power.v);
  }

  /// Within 3 ulp, and quicker than `exponential`. Gives zero below -126.5 and saturates above 127;
  /// a NaN passes.
  ZEROPAR_INLINE friend Vec power_of_two(const Vec& input) {
    const Vec highest(127.0F);
    const Vec x = maximum(-127.0F, Vec(highest.v < input.v ? highest.v : input.v));
    const Vec rounder(0x1.8p23F + 127.0F);  // leaves round(x) + 127 in the lowest bits
    const Vec biased = x + rounder;
    const Vec r = x - (biased - rounder);
    // The polynomial of this degree with the least relative error from -1/2 to 1/2.
    Vec series = multiply_add(r, 0.00132647273F, 0.00967151299F);
    series = multiply_add(series, r, 0.0555073358F);
    series = multiply_add(series, r, 0.240222424F);
    series = multiply_add(series, r, 0.693147004F);
    series = multiply_add(series, r, 1.0F);
    return series * Vec(reinterpret_cast<Floats>(reinterpret_cast<Words>(biased.v) << 23));
  }

  /// With x = m 2^n and m near 1, log m is the series of 2 atanh((m - 1) / (m + 1)).
  ZEROPAR_INLINE friend Vec logarithm(const Vec& x) {
    const Vec subnormal = x < 0x1p-126F;
    const Vec normal = where(subnormal, x * 0x1p23F, x);
    constexpr std::uint32_t half_root_two = 0x3f3504f3U;
    const Words shifted = reinterpret_cast<Words>(normal.v) + (0x3f800000U - half_root_two);
    const Vec m(reinterpret_cast<Floats>((shifted & 0x7fffffU) + half_root_two));
    const Vec biased(reinterpret_cast<Floats>((shifted >> 23) | 0x4b000000U));
    const Vec n = biased - (0x1p23F + 127.0F) - (subnormal * 23.0F);
    const Vec s = (m - 1.0F) / (m + 1.0F);
    const Vec square = s * s;
    Vec series = multiply_add(square, 2.0F / 9, 2.0F / 7);
    series = multiply_add(series, square, 2.0F / 5);
    series = multiply_add(series, square, 2.0F / 3);
    series = multiply_add(series, square, 2.0F);
    const Vec finite = multiply_add(n, 0.693147181F, series * s);
    return where(x > 0.0F, where(x < -minus_infinity, finite, x),
                 where(equal(x, 0.0F), minus_infinity, std::numeric_limits<float>::quiet_NaN()));
  }

  ZEROPAR_INLINE float sum() const {
    float total = 0.0F;
    for (int i = 0; i < lanes; ++i) total += v[i];
    return total;
  }
  ZEROPAR_INLINE float max() const {
    float largest = v[0];
    for (int i = 1; i < lanes; ++i) largest = v[i] > largest ? v[i] : largest;
    return largest;
  }
};

/// Loads and stores a whole register at offset `at` of any array.
template <class Set>
struct AllLanes {
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;
  using Halves = typename Set::Halves;

  Index at = 0;

  ZEROPAR_INLINE Vec<Set> load(const float* array, float /*padding*/ = 0.0F) const {
    Vec<Set> x;
    std::memcpy(&x.v, array + at, sizeof x.v);
    return x;
  }
  ZEROPAR_INLINE Vec<Set> load(const BFloat16* array, float /*padding*/ = 0.0F) const {
    Halves halves;
    std::memcpy(&halves, array + at, sizeof halves);
    Words words;
    Set::widen(words, halves);
    return Vec<Set>(reinterpret_cast<Floats>(words << 16));
  }
  ZEROPAR_INLINE Vec<Set> load(const Float16* array, float /*padding*/ = 0.0F) const {
    Halves halves;
    std::memcpy(&halves, array + at, sizeof halves);
    Vec<Set> x;
    Set::widen_fp16(x.v, halves);
    return x;
  }
  ZEROPAR_INLINE void store(float* array, const Vec<Set>& x) const {
    std::memcpy(array + at, &x.v, sizeof x.v);
  }
  ZEROPAR_INLINE void store(BFloat16* array, const Vec<Set>& x) const {
    const auto bits = reinterpret_cast<Words>(x.v);
    const Words nearest = bits + 0x7fffU + ((bits >> 16) & 1U);
    // NOLINTNEXTLINE(misc-redundant-expression): false for a NaN, whose quiet bit is then set
    const Words rounded = x.v == x.v ? nearest : bits | 0x400000U;
    const auto halves = __builtin_convertvector(rounded >> 16, Halves);
    std::memcpy(array + at, &halves, sizeof halves);
  }
  ZEROPAR_INLINE void store(Float16* array, const Vec<Set>& x) const {
    Halves halves;
    Set::narrow_fp16(halves, x.v);
    std::memcpy(array + at, &halves, sizeof halves);
  }
};

// Out of line: tails are rare, and inlining them would double the time to compile a kernel.
template <class T>
__attribute__((noinline)) void load_tail(float* lanes, const T* array, int count, int width,
                                         float padding) {
  for (int lane = 0; lane < width; ++lane) {
    lanes[lane] = lane < count ? to_float(array[lane]) : padding;
  }
}

template <class T>
__attribute__((noinline)) void store_tail(T* array, const float* lanes, int count) {
  for (int lane = 0; lane < count; ++lane) array[lane] = from_float<T>(lanes[lane]);
}

/// The same for the last `count` elements, so that they get exactly the arithmetic of the others.
template <class Set>
struct SomeLanes {
  Index at;
  int count;

  template <class T>
  ZEROPAR_INLINE Vec<Set> load(const T* array, float padding = 0.0F) const {
    float lanes[Set::lanes];
    load_tail(lanes, array + at, count, Set::lanes, padding);
    return AllLanes<Set>{}.load(lanes);
  }
  template <class T>
  ZEROPAR_INLINE void store(T* array, const Vec<Set>& x) const {
    float lanes[Set::lanes];
    AllLanes<Set>{}.store(lanes, x);
    store_tail(array + at, lanes, count);
  }
};

/// Calls `body(i)` for each compile-time index below `Count`: a loop that is always unrolled.
template <Index Count, class Body>
ZEROPAR_INLINE inline void repeat(const Body& body) {
  if constexpr (Count > 0) {
    repeat<Count - 1>(body);
    body(std::integral_constant<Index, Count - 1>{});
  }
}

/// Calls `body(lanes)` for each register's worth of `range`.
template <class Set, class Body>
ZEROPAR_INLINE inline void for_lanes(Set /*set*/, Range range, const Body& body) {
  Index at = range.begin;
  for (; at + Set::lanes <= range.end; at += Set::lanes) body(AllLanes<Set>{at});
  if (at < range.end) body(SomeLanes<Set>{at, static_cast<int>(range.end - at)});
}

}  // namespace zeropar::detail::cpu
