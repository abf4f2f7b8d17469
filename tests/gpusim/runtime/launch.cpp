// Kernel launches, their limits, and the attributes that move those limits.
#include <cstring>

#include "ptx/grid.hpp"
#include "runtime/devices.hpp"
#include "runtime/kernels.hpp"

namespace gpusim {
namespace {

constexpr std::uint32_t max_parameter_bytes = 32764;
constexpr int compiled_capability = 80;

struct Configuration {
  dim3 grid, block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

// A stack, because evaluating the arguments of one launch may launch another.
thread_local std::vector<Configuration> pending_configurations;

/// Runs `body` on the kernel, and puts the kernel's name before whatever it rejects.
cudaError_t kernel_call(const char* name, const void* stub,
                        const std::function<void(Machine&, Kernel&)>& body) {
  return cuda_call(name, [&](Machine& machine) {
    Kernel& kernel = find_handle(kernels(), stub, "kernel", cudaErrorInvalidDeviceFunction);
    if (machine.settings.compute_capability < compiled_capability)
      throw Refusal{cudaErrorNoKernelImageForDevice};
    try {
      body(machine, kernel);
    } catch (const Violation& violation) {
      reject_as(violation.status, "kernel ", kernel.name, ": ", violation.what());
    }
  });
}

int dynamic_shared_limit(Kernel& kernel) {
  const int static_bytes = static_cast<int>(kernel.program().static_shared_bytes);
  return kernel.dynamic_shared_limit[this_thread().device].value_or(default_shared_limit -
                                                                    static_bytes);
}

void check_limits(Kernel& kernel, dim3 grid, dim3 block, std::size_t shared_bytes) {
  const auto require = [](const char* what, std::uint64_t value, std::uint64_t least,
                          std::uint64_t most) {
    if (value >= least && value <= most) return;
    reject_as(cudaErrorInvalidConfiguration, "launch limit: ", what, " is ", value, ", allowed ",
              least, " to ", most);
  };
  const ptx::Program& program = kernel.program();
  require("grid x", grid.x, 1, 0x7FFFFFFF);
  require("grid y", grid.y, 1, 65535);
  require("grid z", grid.z, 1, 65535);
  require("block x", block.x, 1, 1024);
  require("block y", block.y, 1, 1024);
  require("block z", block.z, 1, 64);
  require("threads per block", std::uint64_t{block.x} * block.y * block.z, 1, program.max_threads);
  require("parameter bytes", program.parameter_bytes, 0, max_parameter_bytes);
  require("static shared memory", program.static_shared_bytes, 0, default_shared_limit);
  require("dynamic shared memory (see cudaFuncSetAttribute)", shared_bytes, 0,
          dynamic_shared_limit(kernel));
}

Work kernel_work(Machine& machine, Kernel& kernel, std::shared_ptr<const ptx::Launch> launch) {
  Step step = [&machine, &kernel, launch = std::move(launch)](Execution& execution) {
    const std::string& broken = machine.settings.broken_kernel;
    if (!broken.empty() && kernel.name.find(broken) != std::string::npos) return true;
    kernel.has_run = true;
    kernel.statistics +=
        ptx::run_grid(kernel.program(), *launch, execution.memory, machine.random());
    return true;
  };
  return {"kernel " + kernel.name, [&machine, step] {
            ++machine.counters.kernel_launches;
            return step;
          }};
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

// What clang turns <<<...>>> into.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                                cudaStream_t stream) {
  pending_configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

extern "C" cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block,
                                                  std::size_t* shared_bytes, cudaStream_t* stream) {
  const Configuration configuration = pending_configurations.back();
  pending_configurations.pop_back();
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t handle) {
  return kernel_call(__func__, stub, [&](Machine& machine, Kernel& kernel) {
    const StreamPtr stream = machine.stream(handle);
    if (stream->device != this_thread().device) {
      reject_as(cudaErrorInvalidResourceHandle, "the stream belongs to device ", stream->device,
                ", but the current device is ", this_thread().device);
    }
    machine.require_healthy(stream->device);
    check_limits(kernel, grid, block, shared_bytes);
    const ptx::Program& program = kernel.program();
    auto launch =
        std::make_shared<ptx::Launch>(ptx::Launch{{grid.x, grid.y, grid.z},
                                                  {block.x, block.y, block.z},
                                                  static_cast<std::uint32_t>(shared_bytes),
                                                  std::vector<std::byte>(program.parameter_bytes)});
    for (const auto [offset, bytes] : program.parameters) {
      std::memcpy(launch->parameters.data() + offset, *arguments++, bytes);
    }
    machine.submit(stream, kernel_work(machine, kernel, std::move(launch)));
  });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return kernel_call(__func__, stub, [&](Machine& machine, Kernel& kernel) {
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) {
      if (value < -1 || value > 100) reject("the carve-out ", value, " is not a percentage");
      return;
    }
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
      reject("the simulator does not know attribute ", static_cast<int>(attribute));
    }
    const std::int64_t total = std::int64_t{value} + kernel.program().static_shared_bytes;
    const int ceiling = shared_ceiling(machine.settings.compute_capability);
    if (value < 0 || total > ceiling) {
      reject("launch limit: ", total, " bytes of shared memory, but sm_",
             machine.settings.compute_capability, " has at most ", ceiling);
    }
    kernel.dynamic_shared_limit[this_thread().device] = value;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return kernel_call(__func__, stub, [&](Machine&, Kernel& kernel) {
    required(attributes) = {};
    attributes->sharedSizeBytes = kernel.program().static_shared_bytes;
    attributes->localSizeBytes = kernel.program().local_bytes;
    attributes->maxThreadsPerBlock = static_cast<int>(kernel.program().max_threads);
    attributes->maxDynamicSharedSizeBytes = dynamic_shared_limit(kernel);
    attributes->ptxVersion = attributes->binaryVersion = compiled_capability;
  });
}

// From threads and shared memory alone: only ptxas knows the registers.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub,
                                                                   int threads,
                                                                   std::size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return kernel_call(__func__, stub, [&](Machine& machine, Kernel& kernel) {
    if (threads <= 0) reject("the block size is ", threads);
    const std::size_t per_block = shared_bytes + kernel.program().static_shared_bytes + 1024;
    const auto by_shared = (shared_ceiling(machine.settings.compute_capability) + 1024) / per_block;
    required(blocks) = std::min({32, 2048 / threads, static_cast<int>(by_shared)});
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub,
                                                          int threads, std::size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, threads, shared_bytes,
                                                                0);
}
