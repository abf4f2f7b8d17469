#pragma once

// What `train --check` has found, and how it is judged and printed.

#include <string>
#include <vector>

#include "zeropar/core/dtype.hpp"

namespace train::check {

/// One array that a kernel has written.
struct Output {
  const char* name;
  zeropar::DType dtype;
  std::vector<float> values;
};

/// What a family of kernels made of fixed inputs in one dtype.
struct Trial {
  const char* family;
  zeropar::DType dtype;
  std::vector<Output> outputs{};
  std::string error{};  // if a kernel threw
};

struct Verdict {
  double share = 0.0;   // of the difference that rounding can explain
  std::string fault{};  // empty if the trial agrees with the reference
};

Verdict judge(const Trial& trial, const Trial& reference);

/// The first rank prints each row as soon as it is known, so that a failure shows where it was.
class Table {
 public:
  explicit Table(bool prints) : prints_(prints) {}

  void state(const std::string& name, const std::string& value) const;
  /// The row says `value` unless there is a `fault`.
  void test(const std::string& name, const std::string& fault, const std::string& value);
  /// Throws with the names of the rows that failed.
  void finish() const;

 private:
  bool prints_;
  std::vector<std::string> failed_;
};

/// With three significant digits.
std::string rounded(double value);

}  // namespace train::check
