// Attention by its definition, with none of the back end's code.
#pragma once

#include "gpusim/cudnn.hpp"
#include "memory/access.hpp"
#include "zeropar/backend/cuda/cudnn/interface.hpp"

namespace gpusim::cudnn {

namespace api = zeropar::detail::cudnn;

/// Sums in f32, and rounds the weights and their gradients to 16 bits as tensor cores need. It
/// rejects slots that overlap or exceed the problem's bounds.
void attend(const api::Problem& problem, const api::Arguments& arguments, CudnnDefect defect,
            Access& memory);

}  // namespace gpusim::cudnn
