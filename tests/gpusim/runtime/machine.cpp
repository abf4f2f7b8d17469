// The machine's life cycle, its faults and the frame around entry points.
#include "runtime/machine.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>

namespace gpusim {
namespace {

template <class T>
void read_environment(const char* name, T& value, std::uint64_t largest, int shift = 0) {
  const char* given = std::getenv(name);
  if (given == nullptr) return;
  char* end = nullptr;
  const std::uint64_t number = std::strtoull(given, &end, 10);
  if (end == given || *end != '\0' || number > largest) {
    std::fputs(
        text("gpusim: ", name, "='", given, "' is not a number from 0 to ", largest, "\n").c_str(),
        stderr);
    std::_Exit(EXIT_FAILURE);
  }
  value = static_cast<T>(number << shift);
}

Settings settings_from_environment() {
  Settings result;
  read_environment("GPUSIM_SEED", result.seed, ~0ULL);
  read_environment("GPUSIM_DRIVER", result.has_driver, 1);
  read_environment("GPUSIM_DEVICES", result.devices, max_devices);
  read_environment("GPUSIM_COMPUTE_CAPABILITY", result.compute_capability, 999);
  read_environment("GPUSIM_MULTIPROCESSORS", result.multiprocessors, 1024);
  read_environment("GPUSIM_MEMORY_MB", result.memory_bytes, 1 << 20, 20);
  read_environment("GPUSIM_PEER_ACCESS", result.peer_access, 1);
  read_environment("GPUSIM_STALL_MS", result.stall_ms, 1 << 30);
  read_environment("GPUSIM_LAUNCH_QUEUE", result.launch_queue, 1 << 30);
  read_environment("GPUSIM_DRIVER_LOCK", result.driver_lock, 1);
  read_environment("GPUSIM_DRIVER_VERSION", result.driver_version, 99999);
  read_environment("GPUSIM_NCCL_VERSION", result.nccl_version, 99999);
  read_environment("GPUSIM_NCCL_ABORT_HANGS", result.nccl_abort_hangs, 1);
  if (const char* name = std::getenv("GPUSIM_BROKEN_KERNEL")) result.broken_kernel = name;
  return result;
}

}  // namespace

HostThread& this_thread() {
  thread_local HostThread state;
  return state;
}

Machine& Machine::instance() {
  static Machine& machine = *new Machine;
  return machine;
}

Machine::Machine() : settings(settings_from_environment()), random(settings.seed) {
  std::atexit([] {
    Machine& machine = instance();
    const std::lock_guard lock(machine.mutex);
    machine.exiting_ = true;
    if (machine.faults.empty()) return;
    std::fprintf(stderr, "gpusim: exiting with %zu fault(s) that nobody took; the first: %s\n",
                 machine.faults.size(), machine.faults[0].c_str());
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
  // A child of fork gets a consistent machine, and no thread but its own.
  pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                 [] {
                   instance().has_background_thread_ = false;
                   instance().mutex.unlock();
                 });
}

void Machine::record_fault(const std::string& message) {
  faults.push_back(message);
  std::fputs(text("gpusim fault (seed ", settings.seed, "): ", message, "\n").c_str(), stderr);
}

void Machine::require_healthy(int device) const {
  if (devices[device].poison != cudaSuccess) throw Refusal{devices[device].poison};
}

StreamPtr Machine::make_stream(int device) {
  auto created = std::make_shared<Stream>();
  created->id = next_stream_id_++;
  created->device = device;
  devices[device].has_context = true;
  return created;
}

StreamPtr Machine::stream(cudaStream_t handle) {
  if (handle == cudaStreamPerThread) {
    StreamPtr& own = this_thread().default_streams[this_thread().device];
    if (!own) {
      own = streams[new_handle<cudaStream_t>()] = make_stream(this_thread().device);
      own->is_blocking = own->is_per_thread = true;
    }
    return own;
  }
  if (handle != nullptr && handle != cudaStreamLegacy)
    return find_handle(streams, handle, "stream", 0);
  StreamPtr& legacy = devices[this_thread().device].legacy_stream;
  if (!legacy) {
    legacy = make_stream(this_thread().device);
    legacy->is_legacy = true;
  }
  return legacy;
}

int guarded_call(const char* name, int fallback, const std::function<void(Machine&)>& body) {
  Machine& machine = Machine::instance();
  const std::lock_guard lock(machine.mutex);
  try {
    if (this_thread().in_callback) reject("a host callback may make no CUDA call");
    body(machine);
    return 0;
  } catch (const Violation& violation) {
    machine.record_fault(text(name, ": ", violation.what()));
    return violation.status != 0 ? violation.status : fallback;
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

cudaError_t cuda_call(const char* name, const std::function<void(Machine&)>& body) {
  const auto status =
      static_cast<cudaError_t>(guarded_call(name, cudaErrorInvalidValue, [&](Machine& machine) {
        if (!machine.settings.has_driver) throw Refusal{cudaErrorInsufficientDriver};
        if (machine.settings.devices == 0) throw Refusal{cudaErrorNoDevice};
        if (machine.settings.driver_lock)
          machine.wait_until([&] { return machine.blocked_launches == 0; });
        body(machine);
      }));
  if (status != cudaSuccess && status != cudaErrorNotReady) this_thread().last_error = status;
  return status;
}

}  // namespace gpusim
