// The simulated machine: its state, its one lock, and the scheduler that runs deferred work.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "core/violation.hpp"
#include "gpusim/control.hpp"
#include "runtime/stream.hpp"

namespace gpusim {

constexpr int max_devices = 64;

struct Device {
  cudaError_t poison = cudaSuccess;  // after a fault the device skips its work and reports this
  bool has_context = false;
  std::uint64_t peers = 0;
  std::size_t bytes_in_use = 0;
  StreamPtr legacy_stream;
};

struct HostThread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  bool in_callback = false;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  std::map<int, StreamPtr> default_streams;  // cudaStreamPerThread, by device
};

HostThread& this_thread();

/// Work runs on whichever host thread waits or polls, under `mutex`. If none has for a while, a
/// background thread takes over, so that a program that waits by other means still advances.
class Machine {
 public:
  /// Never destroyed: static destructors may still make CUDA calls.
  static Machine& instance();

  std::mutex mutex;
  Settings settings;
  std::mt19937_64 random;
  std::array<Device, max_devices> devices;
  AddressSpace memory;
  std::map<cudaStream_t, StreamPtr> streams;
  Counters counters;
  std::vector<std::string> faults;
  std::uint64_t callbacks_finished = 0;
  int blocked_launches = 0;                  // calls that wait for room in a queue
  std::optional<bool> nccl_orders_launches;  // NCCL reads its variable once, at its first launch

  void record_fault(const std::string& message);
  void require_healthy(int device) const;

  StreamPtr make_stream(int device);
  /// Resolves the default handles to the current device's streams, and rejects a dead handle.
  StreamPtr stream(cudaStream_t handle);

  /// Adds `work` to the stream, or to its graph if it is capturing, when the result is null.
  /// While the stream's queue is full it waits, and releases the lock.
  MarkerPtr submit(const StreamPtr& stream, const Work& work, std::vector<MarkerPtr> after = {});

  bool is_full(const Stream& stream) const {
    return !stream.capture &&
           stream.queue.size() >= std::max<std::size_t>(settings.launch_queue, 1);
  }

  /// Finishes one operation of some stream, if any can.
  bool run_one();
  /// Makes some progress, and tells whether `marker` has completed.
  bool poll(const MarkerPtr& marker);
  /// Runs work until `done` holds, releasing the lock while only others can advance.
  void wait_until(const std::function<bool()>& done);
  void wait_for(const MarkerPtr& marker);
  /// Finishes what has been issued to the device, and returns the clock of all that.
  Clock drain(int device);

  /// Whatever any host thread issues from now on follows `clock`. Threads may tell each other what
  /// they have waited for by means that we cannot see, so they share one clock.
  void inform_host(const Clock& clock);
  const Clock& host_clock() const { return *host_clock_; }

 private:
  Machine();

  void await_room(const Stream& stream);
  bool try_to_finish(Stream& stream);
  void pause();
  void start_background_thread();

  std::vector<StreamPtr> busy_streams_;  // the first that can advance does
  std::array<std::map<std::size_t, MarkerPtr>, max_devices>
      tails_;  // by stream, since the last drain
  std::shared_ptr<const Clock> host_clock_ = std::make_shared<Clock>();
  std::size_t next_stream_id_ = 0;
  std::uint64_t finished_operations_ = 0;
  bool has_background_thread_ = false;
  bool exiting_ = false;
};

/// The frame of every entry point: takes the lock, and turns what `body` throws into a status.
/// `fallback` is for a violation that names none.
int guarded_call(const char* name, int fallback, const std::function<void(Machine&)>& body);

/// A guarded call of the runtime, which needs a driver and a device and sets the last error.
cudaError_t cuda_call(const char* name, const std::function<void(Machine&)>& body);

/// A handle that is never reused, so that a stale one is always recognised.
template <class Handle>
Handle new_handle() {
  static std::uintptr_t last = 0x1000;
  return reinterpret_cast<Handle>(last += 16);
}

template <class Map>
auto& find_handle(Map& objects, typename Map::key_type handle, const char* kind, int status) {
  const auto found = objects.find(handle);
  if (found == objects.end())
    reject_as(status, "the ", kind, " is null, destroyed or was never created");
  return found->second;
}

template <class T>
T& required(T* pointer) {
  if (pointer == nullptr) reject("a required pointer is null");
  return *pointer;
}

}  // namespace gpusim
