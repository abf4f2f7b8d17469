#pragma once

#include <optional>

#include "zeropar/engine/report.hpp"

namespace zeropar::detail {

/// A finished step, for the logs.
struct StepRecord {
  Index step;   // from 1
  Index epoch;  // of its first sample, from 1
  StepReport report;
  Index samples;
  std::optional<Index> tokens;  // if the batch's first field has them
  double seconds = 0.0;
  std::optional<Averages> validation{};  // after this step
};

}  // namespace zeropar::detail
