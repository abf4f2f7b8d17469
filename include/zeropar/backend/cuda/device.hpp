#pragma once

#include <cublas_v2.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/backend/backend.hpp"
#include "zeropar/backend/cuda/runtime.hpp"
#include "zeropar/core/allocator.hpp"

namespace zeropar::detail::cuda {

struct Inventory {
  int devices = 0;
  std::string why_none;
};

/// Safe to call on a machine with no driver.
inline Inventory take_inventory() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {count, ""};
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    return {0,
            concat("there is no NVIDIA driver, or it is too old for CUDA ", CUDART_VERSION / 1000)};
  }
  return {0, cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)};
}

/// The caller's resources that a rank borrows instead of creating its own.
struct Loans {
  std::optional<cudaStream_t> stream{};  // for computing
  cublasHandle_t cublas = nullptr;
  Allocator allocator{};
};

/// Whose kernels serve one pass of one kind of attention.
struct AttentionPath {
  std::string kind;  // such as "forward, bf16, 9 heads of size 64 over 3 kv heads, causal"
  bool backward = false;
  bool on_cudnn = false;
  std::string why_not{};
  bool disagreement = false;  // cuDNN's results were not the builtin kernels'

  bool operator==(const AttentionPath&) const = default;
};

/// One rank's GPU. Constructing it makes it the current device of the calling thread.
class Device {
 public:
  explicit Device(const DeviceOptions& options, const Loans& loans = {})
      : options_(options),
        loans_(loans),
        allocator_(loans.allocator),
        ordinal_(options.share_device ? 0 : options.local_rank) {
    const Inventory found = take_inventory();
    require(found.devices > 0, "the CUDA back end needs a GPU, but found none: ", found.why_none);
    const int needed = options.share_device ? 1 : options.local_ranks;
    require(needed <= found.devices, needed, " ranks on this host need ", needed,
            " GPUs, but found ", found.devices,
            "; use a smaller mesh, or let them share one (share_device, --share-device)");
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal_), "cudaGetDeviceProperties");
    name_ = concat("GPU ", ordinal_, " (", &properties.name[0], ", sm_", properties.major,
                   properties.minor, ", ", properties.totalGlobalMem >> 20, " MiB)");
    require(properties.major >= 8, "the CUDA back end needs sm_80 or newer, but found ", name_);
    capability_ = (10 * properties.major) + properties.minor;
    memory_ = static_cast<Index>(properties.totalGlobalMem);
    make_current();
  }

  void make_current() const { check(cudaSetDevice(ordinal_), "cudaSetDevice"); }
  int ordinal() const { return ordinal_; }
  const DeviceOptions& options() const { return options_; }
  const Loans& loans() const { return loans_; }
  int capability() const { return capability_; }  // 90 for sm_90
  void require_fp8() const {
    require(capability_ >= 89, "FP8 needs a GPU of sm_89 or newer, but found ", name_,
            "; use bf16");
  }
  Index memory() const { return memory_; }
  Index capacity() const { return memory_ / (options_.share_device ? options_.local_ranks : 1); }
  std::string describe() const { return name_; }

  bool holds(const void* address) const {
    const cudaPointerAttributes found = attributes_of(address);
    return found.type == cudaMemoryTypeManaged ||
           (found.type == cudaMemoryTypeDevice && found.device == ordinal_);
  }
  static bool is_pinned(const void* host) { return attributes_of(host).type == cudaMemoryTypeHost; }

  /// Only segments and working memory come from here. A capture may need one, if something else has
  /// taken the memory of its warm-up; that is safe, because the graph's owner keeps it.
  void* allocate(Index bytes) {
    const RelaxedCapture relaxed;
    if (allocator_) return allocator_.allocate(bytes);
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, to_size(bytes));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "cudaMalloc");
    return data;
  }
  void release(void* data, Index bytes) {
    if (allocator_) await_loaned_stream();  // as cudaFree does by itself
    if (stuck_) return;
    if (allocator_) return allocator_.release(data, bytes);
    cudaFree(data);
  }

  static void* allocate_host(Index bytes) {
    void* data = nullptr;
    check(cudaMallocHost(&data, to_size(bytes)), "cudaMallocHost");
    return data;
  }
  void release_host(void* data, Index /*bytes*/) const {
    if (!stuck_) cudaFreeHost(data);
  }

  /// Returns whether work is still running after a failure, in a communicator that only the caller
  /// may abort. Freeing memory would wait for that work, so from then on nothing is freed.
  bool stuck() const { return stuck_; }

  /// Marks all results from now on as invalid, as after an aborted collective. Any thread may call
  /// it; the first cause is kept.
  void fail(const std::exception_ptr& cause) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    failed_ = true;
  }

  void rethrow_failure() const {
    if (failed_) std::rethrow_exception(failure_);
  }

  /// Polls `query`, because a blocking wait could never notice a failure. After one, it gives the
  /// aborted work a moment to end, so that its buffers can be freed, and then throws.
  template <class Query>
  void wait(const Query& query, const char* call) const {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    Clock::time_point last_healthy = start;
    cudaError_t status = query();
    for (; status == cudaErrorNotReady; status = query()) {
      const Clock::time_point now = Clock::now();
      if (!failed_) last_healthy = now;
      if (stuck_ || now - last_healthy > std::chrono::seconds(5)) {
        stuck_ = loans_.stream.has_value();
        break;
      }
      if (now - start > std::chrono::microseconds(200)) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    }
    rethrow_failure();
    check(status, call);
  }

  /// Each path that attention has taken so far, in the order of their first use.
  const std::vector<AttentionPath>& attention_paths() const { return attention_paths_; }
  void note(const AttentionPath& path) {
    if (std::count(attention_paths_.begin(), attention_paths_.end(), path) > 0) return;
    attention_paths_.push_back(path);
    if (on_attention_path) on_attention_path(path);
  }
  /// Told of each new path, on the rank's thread, before attention takes it.
  std::function<void(const AttentionPath&)> on_attention_path;

  /// These hooks are called for each graph, because its replayed collectives bypass the
  /// communicator.
  std::function<void()> before_capture;
  std::function<void(cudaGraphExec_t)> after_capture;
  std::function<void(cudaGraphExec_t, cudaStream_t, const std::function<void()>&)> around_replay;

 private:
  static cudaPointerAttributes attributes_of(const void* address) {
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, address), "cudaPointerGetAttributes");
    return found;
  }

  void await_loaned_stream() const noexcept {
    try {
      wait([&] { return cudaStreamQuery(loans_.stream.value_or(nullptr)); }, "work on the GPU");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next wait throws too
    }
  }

  DeviceOptions options_;
  Loans loans_;
  AlignedAllocator allocator_;
  int ordinal_;
  std::string name_;
  int capability_ = 0;
  Index memory_ = 0;
  std::vector<AttentionPath> attention_paths_;
  std::mutex mutex_;
  std::exception_ptr failure_;  // written once, before `failed_`
  std::atomic<bool> failed_ = false;
  mutable std::atomic<bool> stuck_ = false;
};

class Event {
 public:
  explicit Event(const Device& device) : device_(device) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
    event_.reset(event);
  }

  cudaEvent_t handle() const { return event_.get(); }
  void record(cudaStream_t stream) { check(cudaEventRecord(handle(), stream), "cudaEventRecord"); }
  void synchronize() const {
    device_.wait([&] { return cudaEventQuery(handle()); }, "work on the GPU");
  }

 private:
  const Device& device_;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace zeropar::detail::cuda
