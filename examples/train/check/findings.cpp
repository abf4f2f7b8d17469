#include "findings.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "../console.hpp"

namespace train::check {
namespace {

/// As a share of the array's largest element. In 16 bits it is some three units in that element's
/// last place. In fp32 it leaves room for another order of summation, but none for TF32.
double allowed_difference(zeropar::DType dtype) {
  if (dtype == zeropar::DType::bf16) return 3 * 0x1p-7;
  return dtype == zeropar::DType::fp16 ? 3 * 0x1p-10 : 5e-5;
}

}  // namespace

Verdict judge(const Trial& trial, const Trial& reference) {
  using zeropar::detail::concat;
  for (const Trial* side : {&trial, &reference}) {
    if (!side->error.empty()) return {.fault = concat("in ", trial.dtype, ", ", side->error)};
  }
  Verdict verdict;
  for (std::size_t o = 0; o < reference.outputs.size(); ++o) {
    const Output& expected = reference.outputs[o];
    double largest = 0.0;
    for (const float value : expected.values) largest = std::max<double>(largest, std::abs(value));
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      const float actual = trial.outputs[o].values[i];
      const double share =
          std::abs(actual - expected.values[i]) / (largest * allowed_difference(expected.dtype));
      if (!(share <= 1.0)) {
        return {share, concat("in ", trial.dtype, ", element ", i, " of ", expected.name, " is ",
                              actual, ", but the reference has ", expected.values[i])};
      }
      verdict.share = std::max(verdict.share, share);
    }
  }
  return verdict;
}

void Table::state(const std::string& name, const std::string& value) const {
  constexpr std::size_t width = 36;
  if (prints_)
    print(name + std::string(width - std::min(name.size(), width - 2), ' ') + value + '\n');
}

void Table::test(const std::string& name, const std::string& fault, const std::string& value) {
  state(name, fault.empty() ? "ok, " + value : "FAILED " + fault);
  if (!fault.empty()) failed_.push_back(name);
}

void Table::finish() const {
  std::string names;
  for (const std::string& name : failed_) names += (names.empty() ? "" : "; ") + name;
  if (!failed_.empty()) throw std::runtime_error("these checks failed: " + names);
  if (prints_) print("All checks passed.\n");
}

std::string rounded(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), value < 100 ? "%.3g" : "%.0f", value);
  return text.data();
}

}  // namespace train::check
