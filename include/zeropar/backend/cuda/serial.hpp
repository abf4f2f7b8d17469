#pragma once

#include <concepts>

#include "zeropar/backend/cuda/queue.hpp"
#include "zeropar/backend/step_state.hpp"

namespace zeropar::detail::cuda {

template <class Kernel>
__global__ void serial_kernel(Kernel kernel) {
  kernel();
}

template <std::derived_from<kernels::Serial> Kernel>
void compute(Queue& queue, const Kernel& kernel) {
  queue.launch(serial_kernel<Kernel>, {dim3(1), dim3(1)}, kernel);
}

}  // namespace zeropar::detail::cuda
