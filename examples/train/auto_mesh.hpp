#pragma once

#include <string>
#include <vector>

#include "resumption.hpp"

namespace train {

struct ChosenLayout {
  std::vector<std::string> flags;  // to follow the command's own; --mesh and its value come first
  Index global_batch;
};

/// What --mesh auto stands for. Collective over a launcher's processes.
ChosenLayout choose_layout(const Resumption& command);

}  // namespace train
