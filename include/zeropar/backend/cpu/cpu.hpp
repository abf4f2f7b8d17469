#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "zeropar/backend/backend.hpp"
#include "zeropar/backend/cpu/attention.hpp"
#include "zeropar/backend/cpu/cached_attention.hpp"
#include "zeropar/backend/cpu/device.hpp"
#include "zeropar/backend/cpu/documents.hpp"
#include "zeropar/backend/cpu/dropout.hpp"
#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/cpu/embedding.hpp"
#include "zeropar/backend/cpu/fp8.hpp"
#include "zeropar/backend/cpu/gemm.hpp"
#include "zeropar/backend/cpu/loss.hpp"
#include "zeropar/backend/cpu/memory.hpp"
#include "zeropar/backend/cpu/merge_attention.hpp"
#include "zeropar/backend/cpu/norm.hpp"
#include "zeropar/backend/cpu/optimizer.hpp"
#include "zeropar/backend/cpu/portable.hpp"
#include "zeropar/backend/cpu/reduce.hpp"
#include "zeropar/backend/cpu/rotary.hpp"
#include "zeropar/backend/cpu/task_queue.hpp"

namespace zeropar {
namespace detail::cpu {

template <std::derived_from<kernels::Serial> Kernel>
void compute(Workers& /*workers*/, const Kernel& kernel) {
  kernel();
}

class Event {
 public:
  explicit Event(Device& /*device*/) {}

  void synchronize() const {
    if (queue_ != nullptr) queue_->wait_for(tasks_);
  }

 private:
  friend class Stream;
  TaskQueue* queue_ = nullptr;  // null if all the work before the record was already done
  std::uint64_t tasks_ = 0;
};

/// The compute stream runs its work at once on the calling thread, where a debugger shows the
/// model's own stack. A side stream has a thread, so it really overlaps.
class Stream {
 public:
  Stream(Device& device, StreamRole role) : Stream(device.threads(), device.isa()) {
    if (role == StreamRole::compute) return;
    // One thread only: a second team would fight the compute stream's for the cores.
    immediate_ = std::make_unique<Stream>(1, device.isa());
    queue_ = std::make_unique<TaskQueue>();
  }
  Stream(int threads, Isa isa) : workers_(threads, isa) {}

  template <class Kernel>
  void run(const Kernel& kernel) {
    if (spans_) begin_kernel_span(signature_of<Kernel>());
    compose([kernel](Stream& stream) { compute(stream.workers_, kernel); });
    if (spans_) end_span();
  }

  template <class Work>
  void compose(const Work& work) {
    if (queue_) {
      queue_->push([work, stream = immediate_.get()] { work(*stream); });
    } else {
      work(*this);
    }
  }

  void upload(void* device, const void* host, Index bytes) {
    run(kernels::Copy{device, host, bytes});
    synchronize();
  }
  void fetch(void* device, const void* host, Index bytes) {
    run(kernels::Copy{device, host, bytes});
  }
  void download(void* host, const void* device, Index bytes) {
    run(kernels::Copy{host, device, bytes});
  }

  void record(Event& event) const {
    event.queue_ = queue_.get();
    event.tasks_ = queue_ ? queue_->pushed() : 0;
  }
  void wait(const Event& event) {
    if (event.queue_ == nullptr || event.queue_ == queue_.get()) return;
    compose([event](Stream&) { event.synchronize(); });
  }
  void synchronize() {
    if (queue_) queue_->wait_for(queue_->pushed());
  }

  void start_trace() { spans_ = std::make_shared<SpanLog<double>>(); }
  bool tracing() const { return spans_ != nullptr; }
  __attribute__((cold, noinline)) void begin_span(std::string_view name) {
    mark(spans_->begin(name));
  }
  __attribute__((cold, noinline)) void end_span() { mark(spans_->end()); }

  std::vector<TimedSpan> finish_trace() {
    synchronize();
    std::vector<TimedSpan> all;
    for (const auto& entry : spans_->entries()) {
      if (entry.end > 0.0) all.push_back({entry.name, entry.begin, entry.end});
    }
    spans_.reset();
    return all;
  }

 private:
  __attribute__((cold, noinline)) void begin_kernel_span(const char* signature) {
    begin_span(kernel_name(signature));
  }

  void mark(double* time) {
    if (time != nullptr) compose([time](Stream& /*stream*/) { *time = microseconds_now(); });
  }

  std::shared_ptr<SpanLog<double>> spans_;  // before the queue, whose tasks write it
  Workers workers_;
  std::unique_ptr<Stream> immediate_;  // what the queue's thread runs work on
  std::unique_ptr<TaskQueue> queue_;
};

}  // namespace detail::cpu

/// The back end that computes on the host's CPU.
struct Cpu {
  using Device = detail::cpu::Device;
  using Stream = detail::cpu::Stream;
  using Event = detail::cpu::Event;
  /// To run a kernel of your own, define `compute(Workers&, kernel)` in the kernel's namespace.
  using Workers = detail::cpu::Workers;
  struct ProfileRange {
    explicit ProfileRange(const char* /*name*/) {}
  };

  static constexpr bool is_host = true;

  static bool prefers_bf16() { return detail::cpu::has_bf16_instructions(); }
};

static_assert(Backend<Cpu>);

namespace detail {

/// What runs an offloaded update.
template <class B>
using HostOf = std::conditional_t<DryBackend<B>, B, Cpu>;

}  // namespace detail

}  // namespace zeropar
