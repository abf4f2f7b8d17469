#pragma once

#include <algorithm>

#include "support/checks.hpp"
#include "zeropar/backend/cpu/precompiled.hpp"

TYPE_TO_STRING(zp::BFloat16);
TYPE_TO_STRING(zp::Float16);

namespace test {

namespace cpu = zp::detail::cpu;
namespace kernels = zp::detail::kernels;

/// Calls `body(workers)` for each instruction set of this processor, with one thread and three.
template <class Body>
void for_each_path(const Body& body) {
  for (const cpu::Isa isa : cpu::all_isas) {
    for (const int threads : {1, 3}) {
      if (isa > cpu::widest_isa()) continue;
      INFO(to_string(isa), " on ", threads, " threads");
      cpu::Workers workers(threads, isa);
      body(workers);
    }
  }
}

/// Random values stored as `T`, off the vector alignment and followed by a guard.
template <class T>
class Array {
 public:
  Array(Index size, unsigned seed, float deviation = 1.0F) : size_(size) {
    for (const float value : random_floats({size + 1}, seed, deviation)) {
      values_.push_back(zp::from_float<T>(value));
    }
    values_.push_back(zp::from_float<T>(guard));
  }

  T* data() { return values_.data() + 1; }
  double operator[](Index i) const { return zp::to_float(values_[zp::detail::to_size(i + 1)]); }

  /// Each element is `expected(i)`, but for `T`'s own rounding and fp32 errors of size `slack`.
  template <class Expected>
  void check(const Expected& expected, double slack = 2e-6) const {
    check_each(expected, [slack](Index) { return slack; });
  }

  /// The same with a `slack(i)` for each element.
  template <class Expected, class Slack>
  void check_each(const Expected& expected, const Slack& slack) const {
    const double rounding = std::is_same_v<T, float>          ? 2e-6
                            : std::is_same_v<T, zp::BFloat16> ? 0x1p-8
                                                              : 0x1p-11;
    const double subnormal_rounding = std::is_same_v<T, zp::Float16> ? 0x1p-25 : 0.0;
    Index wrong = 0;
    for (Index i = 0; i < size_; ++i) {
      const double wanted = expected(i);
      const double allowed = (rounding * std::abs(wanted)) + slack(i) + subnormal_rounding;
      if (std::isinf(wanted) ? (*this)[i] == wanted : std::abs((*this)[i] - wanted) <= allowed)
        continue;
      if (wrong++ == 0) MESSAGE("element ", i, " is ", (*this)[i], ", not ", wanted);
    }
    CHECK(wrong == 0);
    CHECK((*this)[size_] == guard);
  }

 private:
  static constexpr float guard = 4096.0F;
  Index size_;
  std::vector<T> values_;
};

/// Drops a quarter of the elements.
inline kernels::Noise quarter_noise(const kernels::StepState& state) {
  return {&state, 0xfedcba9876543210U, 3, 1 << 14, 4.0F / 3, 2};
}

inline constexpr kernels::StepState some_step = [] {
  kernels::StepState state{};
  state.attempted_steps = 7;
  state.first_sample = 5;
  return state;
}();

/// term(0) + ... + term(count - 1)
template <class Term>
double sum_over(Index count, const Term& term) {
  double sum = 0.0;
  for (Index i = 0; i < count; ++i) sum += term(i);
  return sum;
}

}  // namespace test
