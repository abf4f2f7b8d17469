// Stream capture and graph replay.
#include <functional>
#include <thread>

#include "support.hpp"

TEST_SUITE_BEGIN("capture");

TEST_CASE("a graph runs only when launched, and its branches race unless joined") {
  const Buffer<char> in(4, 0);
  const Buffer<char> out(8, 0);
  const Stream origin;
  const Stream side;
  const auto capture = [&](std::size_t side_offset) {
    return Graph(origin, [&] {
      side.wait_for(origin);
      REQUIRE_CUDA(cudaMemcpyAsync(out, in, 4, cudaMemcpyDefault, origin));
      REQUIRE_CUDA(cudaMemsetAsync(out + side_offset, 9, 4, side));
      origin.wait_for(side);
    });
  };
  const Graph graph = capture(4);
  check_clean();
  CHECK(out.read() == std::vector<char>(8, 0));
  for (char value = 1; value < 3; ++value) {
    REQUIRE_CUDA(cudaMemsetAsync(in, value, 4, origin));
    graph.launch(origin);
    REQUIRE_CUDA(cudaStreamSynchronize(origin));
    CHECK(out.read() == std::vector<char>{value, value, value, value, 9, 9, 9, 9});
  }
  capture(3).launch(origin);
  check_fault({"stream hazard"});
}

TEST_CASE("an illegal call invalidates the capture") {
  const Buffer<char> data(4, 0);
  const Stream origin;
  const Stream outside;
  cudaEvent_t event = nullptr;
  REQUIRE_CUDA(cudaEventCreate(&event));
  void* pointer = nullptr;
  char host = 0;
  const std::vector<std::pair<const char*, std::function<cudaError_t()>>> breaches{
      {"cudaMalloc", [&] { return cudaMalloc(&pointer, 4); }},
      {"cudaStreamSynchronize", [&] { return cudaStreamSynchronize(origin); }},
      {"cudaStreamQuery", [&] { return cudaStreamQuery(origin); }},
      {"cudaDeviceSynchronize", [&] { return cudaDeviceSynchronize(); }},
      {"legacy stream", [&] { return cudaMemset(data, 0, 4); }},
      {"pageable", [&] { return cudaMemcpyAsync(data, &host, 1, cudaMemcpyDefault, origin); }},
      {"outside the capture",
       [&] {
         cudaEventRecord(event, outside);
         return cudaStreamWaitEvent(origin, event);
       }},
      {"captured event", [&] {
         cudaEventRecord(event, origin);
         return cudaEventQuery(event);
       }}};
  for (const auto& [cause, breach] : breaches) {
    REQUIRE_CUDA(cudaStreamBeginCapture(origin, cudaStreamCaptureModeThreadLocal));
    CHECK(breach() != cudaSuccess);
    cudaStreamCaptureStatus status{};
    REQUIRE_CUDA(cudaStreamIsCapturing(origin, &status));
    CHECK(status == cudaStreamCaptureStatusInvalidated);
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureInvalidated);
    check_fault({"illegal during capture", cause});
  }
}

TEST_CASE("a capture starts on a real stream, and its side streams rejoin") {
  const Buffer<char> data(4, 0);
  const Stream origin;
  const Stream side;
  cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
  check_fault({"cudaStreamBeginCapture", "legacy stream"});
  REQUIRE_CUDA(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
  side.wait_for(origin);
  REQUIRE_CUDA(cudaMemsetAsync(data, 0, 4, side));
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureUnjoined);
  check_fault({"cudaStreamEndCapture", "cudaMemsetAsync has not rejoined"});
}

TEST_CASE("only global mode restricts other threads") {
  const Stream origin;
  const auto capture_beside_a_thread = [&](cudaStreamCaptureMode mode) {
    REQUIRE_CUDA(cudaStreamBeginCapture(origin, mode));
    std::thread([] {
      void* pointer = nullptr;
      cudaMalloc(&pointer, 0);
    }).join();
    cudaGraph_t graph = nullptr;
    return cudaStreamEndCapture(origin, &graph);
  };
  CHECK(capture_beside_a_thread(cudaStreamCaptureModeThreadLocal) == cudaSuccess);
  check_clean();
  CHECK(capture_beside_a_thread(cudaStreamCaptureModeGlobal) == cudaErrorStreamCaptureInvalidated);
  check_fault({"cudaMalloc", "global mode"});
}

TEST_SUITE_END();
