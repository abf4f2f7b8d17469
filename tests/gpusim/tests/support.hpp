// What the simulator's own tests share.
#pragma once

#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "gpusim/control.hpp"

#define REQUIRE_CUDA(call) REQUIRE((call) == cudaSuccess)

/// Device memory that reads and writes through the legacy stream.
template <class T>
class Buffer {
 public:
  explicit Buffer(std::size_t count) : count_(count) { REQUIRE_CUDA(cudaMalloc(&data_, bytes())); }
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size()) {
    REQUIRE_CUDA(cudaMemcpy(data_, values.data(), bytes(), cudaMemcpyHostToDevice));
    REQUIRE_CUDA(cudaStreamSynchronize(nullptr));
  }
  Buffer(std::size_t count, T value) : Buffer(std::vector<T>(count, value)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  operator T*() const { return data_; }
  std::size_t bytes() const { return count_ * sizeof(T); }

  std::vector<T> read() const {
    std::vector<T> values(count_);
    REQUIRE_CUDA(cudaMemcpy(values.data(), data_, bytes(), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  T* data_ = nullptr;
  std::size_t count_;
};

/// A non-blocking stream of the current device.
class Stream {
 public:
  Stream() { REQUIRE_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(stream_); }

  operator cudaStream_t() const { return stream_; }

  void wait_for(cudaStream_t other) const {
    cudaEvent_t event = nullptr;
    REQUIRE_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    REQUIRE_CUDA(cudaEventRecord(event, other));
    REQUIRE_CUDA(cudaStreamWaitEvent(stream_, event));
    REQUIRE_CUDA(cudaEventDestroy(event));
  }

 private:
  cudaStream_t stream_ = nullptr;
};

/// What `record` issues to `stream`, ready to be replayed.
class Graph {
 public:
  template <class F>
  Graph(cudaStream_t stream, F record) {
    REQUIRE_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    record();
    cudaGraph_t graph = nullptr;
    REQUIRE_CUDA(cudaStreamEndCapture(stream, &graph));
    REQUIRE_CUDA(cudaGraphInstantiate(&executable_, graph));
    REQUIRE_CUDA(cudaGraphDestroy(graph));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(executable_); }

  void launch(cudaStream_t stream) const { REQUIRE_CUDA(cudaGraphLaunch(executable_, stream)); }

 private:
  cudaGraphExec_t executable_ = nullptr;
};

/// Finishes the current device's work and returns the faults so far, one a line.
inline std::string faults() {
  cudaDeviceSynchronize();
  std::string all;
  for (const std::string& fault : gpusim::take_faults()) all += fault + "\n";
  return all;
}

inline void check_clean() { CHECK(faults() == std::string()); }

/// Checks that there was a fault, and that the messages contain each of `parts`.
inline void check_fault(std::initializer_list<const char*> parts) {
  const std::string found = faults();
  for (const std::string part : parts) {
    CHECK_MESSAGE(found.find(part) != std::string::npos, "no '", part, "' in: ", found);
  }
}
