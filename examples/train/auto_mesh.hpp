#pragma once

#include <string>
#include <vector>

#include "resumption.hpp"

namespace train {

struct ChosenLayout {
  std::vector<std::string> flags;  // to follow the command's own
  Index global_batch;
};

/// What --mesh auto stands for. Collective over a launcher's processes. A resumed run keeps its
/// global batch, and on as many ranks its layout too.
ChosenLayout choose_layout(const Resumption& command);

}  // namespace train
