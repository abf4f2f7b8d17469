// The kernels that the program's CUDA units registered at start-up.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "ptx/program.hpp"
#include "runtime/machine.hpp"

namespace gpusim {

struct Unit;

struct Kernel {
  Unit* unit = nullptr;
  std::string symbol;
  std::string name;  // demangled
  std::optional<ptx::Program> decoded;
  std::array<std::optional<int>, max_devices> dynamic_shared_limit;  // set by cudaFuncSetAttribute
  KernelStatistics statistics;
  bool has_run = false;

  /// Parses and decodes on first use: a test that launches few kernels pays for few.
  const ptx::Program& program();
};

/// By the address of the host stub.
std::map<const void*, Kernel>& kernels();

}  // namespace gpusim
