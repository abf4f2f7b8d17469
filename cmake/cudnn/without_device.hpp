#pragma once

#include <memory>
#include <string>

#include "zeropar/backend/cuda/cudnn/interface.hpp"

namespace zeropar::detail::cudnn {

/// A handle whose plans are built for a described GPU, and cannot run. `properties` is the JSON of
/// cuDNN's device properties.
std::unique_ptr<Handle> open_without_device(int capability, const std::string& properties);

}  // namespace zeropar::detail::cudnn
