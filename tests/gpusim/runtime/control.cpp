#include "gpusim/control.hpp"

#include <set>
#include <stdexcept>

#include "runtime/kernels.hpp"

namespace gpusim {
namespace {

template <class F>
auto locked(F body) {
  Machine& machine = Machine::instance();
  const std::lock_guard lock(machine.mutex);
  return body(machine);
}

}  // namespace

KernelStatistics& KernelStatistics::operator+=(const KernelStatistics& other) {
  using Self = KernelStatistics;
  for (const auto field : {&Self::launches, &Self::warp_instructions, &Self::global_bytes_read,
                           &Self::global_bytes_written, &Self::distinct_bytes_read,
                           &Self::distinct_bytes_written, &Self::global_accesses, &Self::sectors,
                           &Self::ideal_sectors, &Self::shared_accesses, &Self::bank_conflicts}) {
    this->*field += other.*field;
  }
  for (const auto& [opcode, count] : other.bank_conflicts_by_opcode)
    bank_conflicts_by_opcode[opcode] += count;
  return *this;
}

Settings settings() {
  return locked([](Machine& machine) { return machine.settings; });
}

void configure(const Settings& settings) {
  if (settings.devices < 0 || settings.devices > max_devices) {
    throw std::invalid_argument(
        text("gpusim: ", settings.devices, " devices; 0 to ", max_devices, " are possible"));
  }
  locked([&](Machine& machine) {
    machine.settings = settings;
    machine.nccl_orders_launches.reset();
    machine.random.seed(settings.seed);
  });
  this_thread().last_error = cudaSuccess;
}

void set_seed(std::uint64_t seed) {
  locked([&](Machine& machine) { machine.random.seed(machine.settings.seed = seed); });
}

std::vector<std::string> take_faults() {
  this_thread().last_error = cudaSuccess;
  return locked([](Machine& machine) {
    for (Device& device : machine.devices) device.poison = cudaSuccess;
    return std::exchange(machine.faults, {});
  });
}

Counters counters() {
  return locked([](Machine& machine) { return machine.counters; });
}

std::map<std::string, KernelStatistics> kernel_statistics() {
  return locked([](Machine&) {
    std::map<std::string, KernelStatistics> result;
    for (const auto& [stub, kernel] : kernels()) {
      if (kernel.statistics.launches > 0) result[kernel.name] += kernel.statistics;
    }
    return result;
  });
}

KernelStatistics kernel_statistics(const std::string& name_part) {
  KernelStatistics total;
  for (const auto& [name, statistics] : kernel_statistics()) {
    if (name.find(name_part) != std::string::npos) total += statistics;
  }
  return total;
}

void reset_statistics() {
  locked([](Machine& machine) {
    machine.counters = {};
    for (auto& [stub, kernel] : kernels()) kernel.statistics = {};
  });
}

std::vector<std::string> unlaunched_kernels() {
  return locked([](Machine&) {
    // A file-local kernel in a header exists once per unit; running any of the copies counts.
    std::set<std::string> names;
    for (const auto& [stub, kernel] : kernels()) names.insert(kernel.name);
    for (const auto& [stub, kernel] : kernels()) {
      if (kernel.has_run) names.erase(kernel.name);
    }
    return std::vector(names.begin(), names.end());
  });
}

std::size_t device_bytes_in_use(int device) {
  return locked([&](Machine& machine) { return machine.devices.at(device).bytes_in_use; });
}

void mark_uninitialized(void* device_pointer, std::size_t bytes) {
  locked([&](Machine& machine) {
    Access(machine.memory, ~0ULL).discard(address_of(device_pointer), bytes);
  });
}

}  // namespace gpusim
