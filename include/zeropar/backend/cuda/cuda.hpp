#pragma once

#ifndef __CUDACC__
#error "zeropar: only a unit that is compiled as CUDA can use the Cuda back end"
#endif

#include <nvtx3/nvToolsExt.h>

#include "zeropar/backend/cuda/attention.hpp"
#include "zeropar/backend/cuda/cached_attention.hpp"
#include "zeropar/backend/cuda/device.hpp"
#include "zeropar/backend/cuda/documents.hpp"
#include "zeropar/backend/cuda/dropout.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/embedding.hpp"
#include "zeropar/backend/cuda/fp8.hpp"
#include "zeropar/backend/cuda/grouped_gemm.hpp"
#include "zeropar/backend/cuda/loss.hpp"
#include "zeropar/backend/cuda/memory.hpp"
#include "zeropar/backend/cuda/merge_attention.hpp"
#include "zeropar/backend/cuda/norm.hpp"
#include "zeropar/backend/cuda/optimizer.hpp"
#include "zeropar/backend/cuda/portable.hpp"
#include "zeropar/backend/cuda/reduce.hpp"
#include "zeropar/backend/cuda/rotary.hpp"
#include "zeropar/backend/cuda/scan.hpp"
#include "zeropar/backend/cuda/serial.hpp"
#include "zeropar/backend/cuda/span_events.hpp"
#include "zeropar/backend/cuda/uploader.hpp"

namespace zeropar {
namespace detail::cuda {

using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// A side stream has the higher priority, so that a collective starts as soon as a block retires.
class Stream {
 public:
  Stream(Device& device, StreamRole role)
      : device_(device), queue_(device, role), uploader_(device) {}

  cudaStream_t handle() const { return queue_.stream(); }
  bool capturing() const { return queue_.capturing(); }

  template <class Kernel>
  void run(const Kernel& kernel) {
    const ScopedSpan span(*this, [] { return kernel_name(signature_of<Kernel>()); });
    compute(queue_, kernel);
  }

  template <class Work>
  void compose(const Work& work) {
    work(*this);
  }

  void upload(void* device, const void* host, Index bytes) {
    require(!capturing(),
            "a captured step cannot upload data, because a replay would not; it must take the same "
            "path as its warm-up steps");
    uploader_.upload(device, host, bytes, handle());
  }
  void fetch(void* device, const void* host, Index bytes) const {
    transfer(device, host, bytes, cudaMemcpyHostToDevice);
  }
  void download(void* host, const void* device, Index bytes) const {
    transfer(host, device, bytes, cudaMemcpyDeviceToHost);
  }

  void record(Event& event) const { event.record(handle()); }
  void wait(const Event& event) const {
    check(cudaStreamWaitEvent(handle(), event.handle(), 0), "cudaStreamWaitEvent");
  }
  void synchronize() const {
    device_.wait([&] { return cudaStreamQuery(handle()); }, "work on the GPU");
  }

  /// Records what `work` issues, without running it. Other threads may go on using CUDA meanwhile.
  template <class Work>
  Graph capture(const Work& work) {
    if (device_.before_capture) device_.before_capture();
    check(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    cudaGraph_t recorded = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(handle(), &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(handle(), &recorded), "cudaStreamEndCapture");
    const Owned<cudaGraph_t, cudaGraphDestroy> owned(recorded);
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiate(&graph, recorded, cudaGraphInstantiateFlagUseNodePriority),
          "cudaGraphInstantiate");
    Graph ready(graph);
    if (device_.after_capture) device_.after_capture(graph);
    return ready;
  }

  void replay(const Graph& graph) {
    const ScopedSpan span(*this, [] { return "a captured step"; });
    device_.rethrow_failure();
    const auto launch = [&] { check(cudaGraphLaunch(graph.get(), handle()), "cudaGraphLaunch"); };
    if (!device_.around_replay) return launch();
    device_.around_replay(graph.get(), handle(), launch);
  }

  void start_trace() { spans_ = std::make_shared<SpanEvents>(handle()); }
  bool tracing() const { return spans_ && !capturing(); }
  void begin_span(std::string_view name) const { spans_->begin(name); }
  void end_span() const { spans_->end(); }

  std::vector<TimedSpan> finish_trace() {
    synchronize();
    return std::exchange(spans_, nullptr)->read();
  }

 private:
  void transfer(void* to, const void* from, Index bytes, cudaMemcpyKind kind) const {
    if (bytes == 0) return;
    // Queued behind a stuck collective, a pageable copy would block beyond any deadline, or touch
    // memory that the error has freed by then.
    if (!Device::is_pinned(kind == cudaMemcpyHostToDevice ? from : to)) synchronize();
    check(cudaMemcpyAsync(to, from, to_size(bytes), kind, handle()), "cudaMemcpyAsync");
  }

  Device& device_;
  std::shared_ptr<SpanEvents> spans_;
  Queue queue_;
  Uploader uploader_;
};

}  // namespace detail::cuda

/// The back end for NVIDIA GPUs of sm_80 and newer.
struct Cuda {
  using Device = detail::cuda::Device;
  using Stream = detail::cuda::Stream;
  using Event = detail::cuda::Event;
  using Graph = detail::cuda::Graph;
  /// To run a kernel of your own, define `compute(Queue&, kernel)` in the kernel's namespace.
  using Queue = detail::cuda::Queue;

  /// An NVTX range, which costs next to nothing unless a profiler is attached.
  struct ProfileRange {
    explicit ProfileRange(const char* name) { nvtxRangePushA(name); }
    ProfileRange(const ProfileRange&) = delete;
    ProfileRange& operator=(const ProfileRange&) = delete;
    ~ProfileRange() { nvtxRangePop(); }
  };

  static constexpr bool is_host = false;

  /// Returns the number of GPUs, which is 0 on a machine with no driver.
  static int device_count() { return detail::cuda::take_inventory().devices; }
  static bool prefers_bf16() { return true; }
};

static_assert(detail::GraphBackend<Cuda>);

}  // namespace zeropar
