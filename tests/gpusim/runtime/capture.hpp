// Stream capture: the graph being recorded, and the calls that are illegal meanwhile.
#pragma once

#include <cuda_runtime_api.h>

#include <thread>

#include "runtime/stream.hpp"

namespace gpusim {

struct Graph {
  struct Node {
    Work work;
    std::size_t lane;  // one per captured stream; lane 0 is the origin
    std::vector<std::size_t> after;
  };

  std::vector<Node> nodes;
  std::vector<int> lane_devices;
};

struct Capture {
  Graph graph;
  std::vector<StreamPtr> lanes;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  bool active = true;
  bool invalidated = false;
};

/// Appends a node to the capturing stream's lane.
void capture_work(Stream& stream, const Work& work);
/// Makes `stream` follow `node`, drawing it into the capture if need be.
void capture_wait(const StreamPtr& stream, const std::shared_ptr<Capture>& capture,
                  std::size_t node);

/// Invalidates the capture and rejects the current call.
[[noreturn]] void reject_during_capture(Capture& capture, const std::string& reason);

/// For allocations, synchronisations and queries, which only relaxed captures allow.
void forbid_unsafe_call_during_capture();
void forbid_legacy_stream_during_capture(int device);
void forbid_device_synchronization_during_capture(int device);

}  // namespace gpusim
