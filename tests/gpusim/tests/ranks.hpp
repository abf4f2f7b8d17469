// Runs a test body on several NCCL ranks, one per device.
#pragma once

#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <thread>

#include "support.hpp"

#define REQUIRE_NCCL(call) REQUIRE((call) == ncclSuccess)

struct Rank {
  Rank(int own_index, int size, const ncclUniqueId& id) : index(own_index) {
    REQUIRE_NCCL(ncclCommInitRank(&world, size, id, index));
  }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() { ncclCommAbort(world); }

  int index;
  ncclComm_t world = nullptr;
  Stream stream;

  ncclResult_t all_reduce(float* data, std::size_t count, ncclComm_t communicator) const {
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, communicator, stream);
  }
  template <class T>
  std::vector<T> read(const Buffer<T>& buffer) const {
    REQUIRE_CUDA(cudaStreamSynchronize(stream));
    return buffer.read();
  }
};

inline ncclUniqueId unique_id() {
  ncclUniqueId id;
  REQUIRE_NCCL(ncclGetUniqueId(&id));
  return id;
}

inline void on_threads(int size, const std::function<void(Rank&)>& body) {
  const ncclUniqueId id = unique_id();
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int index = 0; index < size; ++index) {
    threads.emplace_back([&, index] {
      cudaSetDevice(index);
      Rank rank(index, size, id);
      body(rank);
      cudaDeviceSynchronize();
    });
  }
}

/// This process is rank 0 and a child is rank 1. Both must return true.
inline void on_two_processes(const std::function<bool(Rank&)>& body) {
  const ncclUniqueId id = unique_id();
  const auto run = [&](int index) {
    cudaSetDevice(index);
    Rank rank(index, 2, id);
    return body(rank);
  };
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(run(1) ? 0 : 1);
    } catch (...) {
      _exit(2);
    }
  }
  CHECK(run(0));
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}
