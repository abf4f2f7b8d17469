#include "runtime/kernels.hpp"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>

namespace gpusim {

struct Unit {
  const char* text = nullptr;
  std::optional<ptx::Module> module;
  std::map<const ptx::Variable*, std::uint64_t> addresses;
};

namespace {

std::string demangle(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

/// Module variables are read-only here, so one copy serves every device.
std::uint64_t place(Unit& unit, const ptx::Variable& variable) {
  std::uint64_t& address = unit.addresses[&variable];
  if (address != 0) return address;
  const std::size_t bytes = std::max(
      {variable.bytes, variable.initializer.size() * variable.element_bytes, std::size_t{1}});
  const auto allocation =
      Machine::instance().memory.allocate(Allocation::Kind::ModuleConstant, 0, bytes);
  std::byte* next = allocation->contents.data();
  for (const ptx::Operand& element : variable.initializer) {
    const std::uint64_t bits = ptx::literal_bits(element);
    std::memcpy(next, &bits, variable.element_bytes);
    next += variable.element_bytes;
  }
  return address = allocation->base;
}

}  // namespace

const ptx::Program& Kernel::program() {
  if (decoded) return *decoded;
  if (!unit->module) unit->module = ptx::parse(unit->text);
  return decoded.emplace(ptx::decode(*unit->module, symbol, [&](const ptx::Variable& variable) {
    return place(*unit, variable);
  }));
}

std::map<const void*, Kernel>& kernels() {
  static auto& table = *new std::map<const void*, Kernel>;
  return table;
}

}  // namespace gpusim

using namespace gpusim;

// The hooks that clang's host code calls from a static constructor of each unit.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  struct Wrapper {
    int magic, version;
    const char* contents;
  };
  auto* unit = new Unit;
  unit->text = static_cast<const Wrapper*>(wrapper)->contents;
  return reinterpret_cast<void**>(unit);
}

void __cudaRegisterFunction(void** unit, const char* stub, char* /*device_function*/,
                            const char* symbol, int /*thread_limit*/, uint3* /*thread*/,
                            uint3* /*block*/, dim3* /*block_size*/, dim3* /*grid_size*/,
                            int* /*warp_size*/) {
  const std::lock_guard lock(Machine::instance().mutex);
  // Units that instantiate the same template share one stub; the first one's PTX serves them all.
  Kernel& kernel = kernels()[stub];
  if (kernel.unit != nullptr) return;
  kernel.unit = reinterpret_cast<Unit*>(unit);
  kernel.symbol = symbol;
  kernel.name = demangle(symbol);
}

// Variables are found in the PTX, and units stay loaded until the process ends.
void __cudaRegisterVar(void** /*unit*/, char* /*host*/, char* /*device*/, const char* /*symbol*/,
                       int /*is_extern*/, std::size_t /*bytes*/, int /*is_constant*/,
                       int /*is_global*/) {}
void __cudaRegisterFatBinaryEnd(void** /*unit*/) {}
void __cudaUnregisterFatBinary(void** /*unit*/) {}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
