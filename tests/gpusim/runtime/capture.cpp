#include "runtime/capture.hpp"

#include <algorithm>

#include "runtime/machine.hpp"

namespace gpusim {
namespace {

// Like all tables of handles, never destroyed: static destructors may still make CUDA calls.
std::vector<std::shared_ptr<Capture>>& active_captures() {
  static auto& captures = *new std::vector<std::shared_ptr<Capture>>;
  return captures;
}

std::map<cudaGraph_t, Graph>& graphs() {
  static auto& table = *new std::map<cudaGraph_t, Graph>;
  return table;
}

struct Executable {
  Graph graph;
  std::vector<StreamPtr> lanes;
  MarkerPtr last_launch;
};

std::map<cudaGraphExec_t, Executable>& executables() {
  static auto& table = *new std::map<cudaGraphExec_t, Executable>;
  return table;
}

void add_lane(const StreamPtr& stream, const std::shared_ptr<Capture>& capture) {
  Graph& graph = capture->graph;
  stream->capture = capture;
  stream->last_captured_node = graph.nodes.size();
  graph.nodes.push_back({{"the start of a graph", {}}, capture->lanes.size(), {}});
  graph.lane_devices.push_back(stream->device);
  capture->lanes.push_back(stream);
}

void require_rejoined(const Graph& graph, std::size_t last_node) {
  std::vector<bool> reached(graph.nodes.size());
  reached[last_node] = true;
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    const Graph::Node& node = graph.nodes[index];
    if (reached[index]) {
      for (const std::size_t earlier : node.after) reached[earlier] = true;
    } else if (node.work.issue) {
      reject_as(cudaErrorStreamCaptureUnjoined, "the side stream that captured ", node.work.name,
                " has not rejoined the origin stream");
    }
  }
}

cudaGraph_t end_capture(const StreamPtr& stream) {
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture) reject_as(cudaErrorIllegalState, "the stream is not capturing");
  if (capture->lanes[0] != stream)
    reject_during_capture(*capture, "it must end on its origin stream");
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    reject_as(cudaErrorStreamCaptureWrongThread, "a capture must end on the thread that began it");
  }
  capture->active = false;
  for (const StreamPtr& lane : std::exchange(capture->lanes, {})) lane->capture = nullptr;
  std::erase(active_captures(), capture);
  Graph graph = std::move(capture->graph);
  if (capture->invalidated) throw Refusal{cudaErrorStreamCaptureInvalidated};
  require_rejoined(graph, stream->last_captured_node);
  const auto handle = new_handle<cudaGraph_t>();
  graphs()[handle] = std::move(graph);
  return handle;
}

/// Each lane replays on a private stream, so that branches race as they would on hardware.
void launch_graph(Machine& machine, Executable& executable, const StreamPtr& stream) {
  if (stream->capture)
    reject_during_capture(*stream->capture, "a graph cannot be launched into one");
  machine.require_healthy(stream->device);
  ++machine.counters.graph_launches;
  const MarkerPtr start = machine.submit(stream, {"cudaGraphLaunch", {}}, {executable.last_launch});
  std::vector<MarkerPtr> markers;
  for (const Graph::Node& node : executable.graph.nodes) {
    std::vector<MarkerPtr> after{start};
    for (const std::size_t earlier : node.after) after.push_back(markers[earlier]);
    markers.push_back(machine.submit(executable.lanes[node.lane], node.work, std::move(after)));
  }
  std::vector<MarkerPtr> ends(executable.lanes.size());
  std::ranges::transform(executable.lanes, ends.begin(), &Stream::tail);
  executable.last_launch = machine.submit(stream, {"the end of a graph", {}}, std::move(ends));
}

}  // namespace

void capture_work(Stream& stream, const Work& work) {
  Capture& capture = *stream.capture;
  if (capture.invalidated) throw Refusal{cudaErrorStreamCaptureInvalidated};
  std::vector<Graph::Node>& nodes = capture.graph.nodes;
  const std::size_t previous = std::exchange(stream.last_captured_node, nodes.size());
  nodes.push_back({work, nodes[previous].lane, {previous}});
}

void capture_wait(const StreamPtr& stream, const std::shared_ptr<Capture>& capture,
                  std::size_t node) {
  if (stream->is_legacy)
    reject_during_capture(*capture, "the legacy stream waits for a captured event");
  if (!stream->capture) add_lane(stream, capture);
  if (stream->capture != capture)
    reject_during_capture(*stream->capture, "the event belongs to another capture");
  capture_work(*stream, {"cudaStreamWaitEvent", {}});
  capture->graph.nodes.back().after.push_back(node);
}

void reject_during_capture(Capture& capture, const std::string& reason) {
  capture.invalidated = true;
  reject_as(cudaErrorStreamCaptureUnsupported, "illegal during capture: ", reason);
}

void forbid_unsafe_call_during_capture() {
  const cudaStreamCaptureMode own_mode = this_thread().capture_mode;
  if (own_mode == cudaStreamCaptureModeRelaxed) return;
  for (const auto& capture : active_captures()) {
    if (capture->thread == std::this_thread::get_id()) {
      if (capture->mode == cudaStreamCaptureModeRelaxed) continue;
      reject_during_capture(*capture,
                            "the capturing thread may not allocate, synchronise or query");
    }
    if (capture->mode == cudaStreamCaptureModeGlobal && own_mode == cudaStreamCaptureModeGlobal) {
      reject_during_capture(*capture,
                            "in global mode no other thread may allocate, synchronise or query");
    }
  }
}

void forbid_legacy_stream_during_capture(int device) {
  for (const auto& capture : active_captures()) {
    const bool implicit_wait = std::ranges::any_of(capture->lanes, [&](const StreamPtr& lane) {
      return lane->is_blocking && lane->device == device;
    });
    if (implicit_wait || capture->thread == std::this_thread::get_id()) {
      reject_during_capture(*capture, "use of the legacy stream");
    }
  }
}

void forbid_device_synchronization_during_capture(int device) {
  for (const auto& capture : active_captures()) {
    if (std::ranges::count(capture->graph.lane_devices, device) == 0) continue;
    reject_during_capture(*capture, "the call waits for a device on which a stream is capturing");
  }
}

}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return cuda_call(__func__, [&](Machine& machine) {
    const StreamPtr stream = machine.stream(handle);
    if (stream->is_legacy) {
      reject_as(cudaErrorStreamCaptureUnsupported, "capture cannot begin on the legacy stream");
    }
    if (stream->capture) reject_as(cudaErrorIllegalState, "the stream is already capturing");
    const auto& capture = active_captures().emplace_back(std::make_shared<Capture>());
    capture->mode = mode;
    add_lane(stream, capture);
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return cuda_call(__func__, [&](Machine& machine) {
    required(graph) = nullptr;
    *graph = end_capture(machine.stream(handle));
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cuda_call(__func__, [&](Machine& machine) {
    const auto capture = machine.stream(handle)->capture;
    required(status) = !capture               ? cudaStreamCaptureStatusNone
                       : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                              : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cuda_call(__func__,
                   [&](Machine&) { std::swap(required(mode), this_thread().capture_mode); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* result, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return cuda_call(__func__, [&](Machine& machine) {
    Executable executable{find_handle(graphs(), graph, "graph", 0), {}, nullptr};
    for (const int device : executable.graph.lane_devices)
      executable.lanes.push_back(machine.make_stream(device));
    required(result) = new_handle<cudaGraphExec_t>();
    executables()[*result] = std::move(executable);
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(result, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return cuda_call(__func__, [&](Machine& machine) {
    launch_graph(machine, find_handle(executables(), executable, "executable graph", 0),
                 machine.stream(stream));
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return cuda_call(__func__, [&](Machine&) {
    find_handle(graphs(), graph, "graph", 0);
    graphs().erase(graph);
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cuda_call(__func__, [&](Machine&) {
    find_handle(executables(), executable, "executable graph", 0);
    executables().erase(executable);
  });
}
