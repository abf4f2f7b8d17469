// The runtime's calls on streams and events.
#include <algorithm>
#include <future>

#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim {
namespace {

constexpr int greatest_priority = -5;

struct Event {
  int device;
  bool timed;
  MarkerPtr marker;                  // of the latest record; null before the first
  std::shared_ptr<Capture> capture;  // instead, if that record was captured
  std::size_t node;
};

std::map<cudaEvent_t, Event>& events() {
  static auto& table = *new std::map<cudaEvent_t, Event>;
  return table;
}

Event& find_event(cudaEvent_t handle) {
  return find_handle(events(), handle, "event", cudaErrorInvalidResourceHandle);
}

void require_uncaptured(const Event& event) {
  if (!event.capture) return;
  if (event.capture->active)
    reject_during_capture(*event.capture, "the host asks about a captured event");
  reject_as(cudaErrorCapturedEvent, "the event was last recorded in a capture that has ended");
}

/// What the host is about to query or wait for. A copy: the lock is released while it waits.
Event observed_event(cudaEvent_t handle) {
  const Event& event = find_event(handle);
  require_uncaptured(event);
  forbid_unsafe_call_during_capture();
  return event;
}

Event observed_stream(Machine& machine, cudaStream_t handle) {
  const StreamPtr stream = machine.stream(handle);
  if (stream->capture)
    reject_during_capture(*stream->capture, "the host asks about a capturing stream");
  forbid_unsafe_call_during_capture();
  return {stream->device, false, stream->tail, nullptr, 0};
}

void query(Machine& machine, const Event& event) {
  const bool complete = machine.poll(event.marker);
  machine.require_healthy(event.device);
  if (!complete) throw Refusal{cudaErrorNotReady};
}

void synchronize(Machine& machine, const Event& event) {
  machine.wait_for(event.marker);
  machine.require_healthy(event.device);
}

/// A callback gets a thread of its own, as under the driver, so it may block on the host's locks.
Step host_callback(cudaHostFn_t function, void* data) {
  return [=, finished = std::shared_future<void>()](Execution& execution) mutable {
    const auto finishes_within = [&](int milliseconds) {
      if (finished.wait_for(std::chrono::milliseconds(milliseconds)) != std::future_status::ready)
        return false;
      ++Machine::instance().callbacks_finished;
      return true;
    };
    if (finished.valid()) return finishes_within(0);
    Machine::instance().inform_host(execution.clock);
    std::packaged_task<void()> task([=] {
      this_thread().in_callback = true;
      function(data);
    });
    finished = task.get_future().share();
    std::thread(std::move(task)).detach();
    // Most callbacks are brief, and waiting for those keeps the order of a seed repeatable.
    return finishes_within(5);
  };
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return cuda_call(__func__, [&](Machine&) {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = greatest_priority;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (flags > cudaStreamNonBlocking) reject("unknown flags ", hex(flags));
    required(handle) = new_handle<cudaStream_t>();
    const StreamPtr stream = machine.streams[*handle] = machine.make_stream(this_thread().device);
    stream->is_blocking = flags == cudaStreamDefault;
    stream->priority = std::clamp(priority, greatest_priority, 0);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  return cudaStreamCreateWithPriority(handle, cudaStreamDefault, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  return cuda_call(
      __func__, [&](Machine& machine) { required(priority) = machine.stream(handle)->priority; });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return cuda_call(__func__, [&](Machine& machine) {
    const StreamPtr stream =
        find_handle(machine.streams, handle, "stream", cudaErrorInvalidResourceHandle);
    if (stream->capture) reject_during_capture(*stream->capture, "a capturing stream is destroyed");
    machine.streams.erase(handle);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return cuda_call(__func__,
                   [&](Machine& machine) { query(machine, observed_stream(machine, handle)); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return cuda_call(
      __func__, [&](Machine& machine) { synchronize(machine, observed_stream(machine, handle)); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (flags != cudaEventWaitDefault) reject("the simulator has no external event waits");
    const StreamPtr stream = machine.stream(handle);
    const Event& event = find_event(event_handle);
    if (event.capture && event.capture->active) {
      capture_wait(stream, event.capture, event.node);
      return;
    }
    require_uncaptured(event);
    if (!event.marker) return;
    if (stream->capture)
      reject_during_capture(*stream->capture, "a wait for work outside the capture");
    machine.submit(stream, {"cudaStreamWaitEvent", {}}, {event.marker});
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
  return cuda_call(__func__, [&](Machine& machine) {
    if (function == nullptr) reject("the function is null");
    machine.submit(machine.stream(handle),
                   {"a host callback", [=] { return host_callback(function, data); }});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return cuda_call(__func__, [&](Machine&) {
    if ((flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) != 0)
      reject("unsupported flags ", hex(flags));
    required(handle) = new_handle<cudaEvent_t>();
    events()[*handle] = {this_thread().device, (flags & cudaEventDisableTiming) == 0, nullptr,
                         nullptr, 0};
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return cuda_call(__func__, [&](Machine&) {
    find_event(handle);
    events().erase(handle);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return cuda_call(__func__, [&](Machine& machine) {
    const StreamPtr stream = machine.stream(stream_handle);
    Event& event = find_event(handle);
    if (event.device != stream->device) {
      reject_as(cudaErrorInvalidResourceHandle, "an event of device ", event.device,
                " is recorded on a stream of device ", stream->device);
    }
    event.marker = machine.submit(stream, {"cudaEventRecord", {}});
    event.capture = stream->capture;
    event.node = stream->last_captured_node;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return cuda_call(__func__, [&](Machine& machine) { query(machine, observed_event(handle)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return cuda_call(__func__,
                   [&](Machine& machine) { synchronize(machine, observed_event(handle)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle,
                                 cudaEvent_t end_handle) {
  return cuda_call(__func__, [&](Machine&) {
    const Event start = observed_event(start_handle);
    const Event end = observed_event(end_handle);
    if (!start.timed || !end.timed || !start.marker || !end.marker) {
      reject_as(cudaErrorInvalidResourceHandle,
                "both events must be recorded, with timing enabled");
    }
    if (!start.marker->complete || !end.marker->complete) throw Refusal{cudaErrorNotReady};
    required(milliseconds) =
        std::chrono::duration<float, std::milli>(end.marker->time - start.marker->time).count();
  });
}
