#pragma once

// Every flag of `train`, in the order of --help.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "flag_set.hpp"

namespace train {

/// The values that reach `Flags` only once the whole command has been read.
struct RawFlags {
  std::string model, teacher, mesh;
  std::vector<std::string> axis_order, offload, tensors;
  std::optional<std::pair<zeropar::DType, bool>> precision;  // and whether products are in FP8
  PlanFlags automatic;                                       // for --mesh auto
};

void declare_flags(const FlagSet& set, RawFlags& raw, Program program);

}  // namespace train
