// Misuse of NCCL. The correct forms of these calls are in nccl_test.cpp or beside the fault.
#include <cstdlib>

#include "ranks.hpp"

namespace {

/// Issues one all-reduce on each of two communicators; the arguments say how.
void use_two_communicators(bool same_order, bool chained, int second_element = 1) {
  on_threads(2, [=](Rank& rank) {
    ncclComm_t child = nullptr;
    REQUIRE_NCCL(ncclCommSplit(rank.world, 0, 0, &child, nullptr));
    const bool swapped = !same_order && rank.index == 1;
    const Buffer<float> data(2, 1.F);
    const Stream second;
    rank.all_reduce(data, 1, swapped ? child : rank.world);
    if (chained) second.wait_for(rank.stream);
    float* other = data + second_element;
    ncclAllReduce(other, other, 1, ncclFloat, ncclSum, swapped ? rank.world : child, second);
    cudaDeviceSynchronize();
    ncclCommAbort(child);
  });
}

void exchange_ungrouped(const Rank& rank) {
  const Buffer<float> data(2, 1.F);
  ncclSend(data, 1, ncclFloat, 1 - rank.index, rank.world, rank.stream);
  ncclRecv(data + 1, 1, ncclFloat, 1 - rank.index, rank.world, rank.stream);
}

}  // namespace

TEST_SUITE_BEGIN("nccl_faults");

TEST_CASE("ranks must agree on count, type, reduction, root and operation") {
  const auto check_mismatch = [](const char* cause, auto issue) {
    on_threads(
        2, [&](Rank& rank) { issue(rank.index, Buffer<float>(2, 1.F), rank.world, rank.stream); });
    check_fault({"mismatch", cause});
  };
  check_mismatch("ncclAllReduce(2 x f32", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    ncclAllReduce(p, p, 1 + r, ncclFloat, ncclSum, c, s);
  });
  check_mismatch("int32", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    ncclAllReduce(p, p, 1, r == 0 ? ncclFloat : ncclInt, ncclSum, c, s);
  });
  check_mismatch("max", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    ncclAllReduce(p, p, 1, ncclFloat, r == 0 ? ncclSum : ncclMax, c, s);
  });
  check_mismatch("root 1", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    ncclBroadcast(p, p, 1, ncclFloat, r, c, s);
  });
  check_mismatch("ncclAllGather", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    r == 0 ? ncclAllGather(p, p, 1, ncclFloat, c, s)
           : ncclAllReduce(p, p, 1, ncclFloat, ncclSum, c, s);
  });
  check_mismatch("ncclRecv(2 x f32", [](int r, float* p, ncclComm_t c, cudaStream_t s) {
    r == 0 ? ncclSend(p, 1, ncclFloat, 1, c, s) : ncclRecv(p, 2, ncclFloat, 0, c, s);
  });
}

TEST_CASE("an ungrouped exchange deadlocks, between threads and between processes") {
  on_threads(2, exchange_ungrouped);
  check_fault({"deadlock", "ncclSend(1 x f32, peer 0)", "ncclSend(1 x f32, peer 1)"});
  on_two_processes([](Rank& rank) {
    exchange_ungrouped(rank);
    // The rank that sees the cycle first tells the other.
    const std::string found = faults();
    return found.find("deadlock: each") != std::string::npos ||
           found.find("has faulted") != std::string::npos;
  });
}

TEST_CASE("a slow rank is no deadlock") {
  on_threads(3, [](Rank& rank) {
    const Buffer<float> data(1, 1.F);
    for (int round = 0; round < 3; ++round) {
      if (rank.index == round) std::this_thread::sleep_for(std::chrono::milliseconds(70));
      REQUIRE_NCCL(rank.all_reduce(data, 1, rank.world));
      REQUIRE_CUDA(cudaStreamSynchronize(rank.stream));
    }
  });
  check_clean();
}

TEST_CASE("communicators that share a device need one common order") {
  use_two_communicators(true, true);
  check_clean();
  use_two_communicators(false, true);
  check_fault({"deadlock: each", "ncclAllReduce"});
  use_two_communicators(true, false);
  check_fault({"could deadlock", "another communicator"});
}

TEST_CASE("the implicit order needs NCCL 2.26, and its variable before the first launch") {
  const gpusim::ScopedSettings fresh({});
  use_two_communicators(true, true);
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
  use_two_communicators(true, false);
  check_fault({"could deadlock"});
  gpusim::configure({.nccl_version = 22501});
  use_two_communicators(true, false);
  check_fault({"could deadlock"});
  gpusim::configure({.nccl_version = 22602});
  gpusim::reset_statistics();
  use_two_communicators(true, false);
  check_clean();
  CHECK(gpusim::counters().overlapping_nccl_launches == 2);
  use_two_communicators(true, false, 0);
  check_fault({"stream hazard"});
  unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
}

TEST_CASE("a non-blocking communicator suits neither NCCL 2.26 nor the per-thread stream") {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  {
    const gpusim::ScopedSettings old({.nccl_version = 22605});
    ncclCommInitRankConfig(&communicator, 1, unique_id(), 0, &config);
    check_fault({"ncclCommInitRankConfig", "2.26"});
  }
  const Buffer<float> data(1, 1.F);
  for (const int blocking : {1, 0}) {
    config.blocking = blocking;
    ncclResult_t state = ncclCommInitRankConfig(&communicator, 1, unique_id(), 0, &config);
    while (state == ncclInProgress) ncclCommGetAsyncError(communicator, &state);
    ncclAllReduce(data, data, 1, ncclFloat, ncclSum, communicator, cudaStreamPerThread);
    blocking == 1 ? check_clean() : check_fault({"ncclAllReduce", "cudaStreamPerThread"});
    REQUIRE_NCCL(ncclCommAbort(communicator));
  }
}

TEST_CASE("a thread that aborts must have selected the communicator's device") {
  on_threads(2, [](Rank& rank) {
    const std::jthread other(ncclCommAbort, std::exchange(rank.world, nullptr));
  });
  check_fault({"ncclCommAbort", "is on device 1", "current device, 0"});
}

TEST_CASE("waiting for a rank that never joins in gives up") {
  const gpusim::ScopedSettings impatient({.stall_ms = 500});
  on_threads(2, [](Rank& rank) {
    if (rank.index == 1) return;
    const Buffer<float> data(1, 1.F);
    rank.all_reduce(data, 1, rank.world);
    CHECK(cudaStreamSynchronize(rank.stream) != cudaSuccess);
    ncclCommAbort(std::exchange(rank.world, nullptr));
  });
  check_fault({"cudaStreamSynchronize", "deadlock", "is at ncclAllReduce"});
}

TEST_CASE("buffers must fit, and overlap only in place") {
  on_threads(2, [](Rank& rank) {
    if (rank.index == 1) return;
    const Buffer<float> data(3, 1.F);
    float host = 0;
    CHECK(ncclAllGather(data + 1, data, 1, ncclFloat, rank.world, rank.stream) ==
          ncclInvalidArgument);
    check_fault({"ncclAllGather", "not in the in-place form"});
    ncclReduceScatter(data, data, 2, ncclFloat, ncclSum, rank.world, rank.stream);
    check_fault({"ncclReduceScatter", "the send buffer needs 16 bytes"});
    rank.all_reduce(&host, 1, rank.world);
    check_fault({"ncclAllReduce", "host pointer"});
    ncclSend(data, 1, ncclFloat, 2, rank.world, rank.stream);
    check_fault({"ncclSend", "rank 2 is outside"});
  });
}

TEST_CASE("an in-place reduce-scatter leaves the other shards undefined") {
  on_threads(2, [](Rank& rank) {
    const Buffer<float> data(2, 1.F);
    REQUIRE_NCCL(
        ncclReduceScatter(data, data + rank.index, 1, ncclFloat, ncclSum, rank.world, rank.stream));
    REQUIRE_CUDA(cudaStreamSynchronize(rank.stream));
    float value = 0;
    REQUIRE_CUDA(cudaMemcpy(&value, data + rank.index, 4, cudaMemcpyDefault));
    CHECK(value == 2);
    CHECK(cudaMemcpy(&value, data + 1 - rank.index, 4, cudaMemcpyDefault) != cudaSuccess);
  });
  check_fault({"uninitialised"});
}

TEST_CASE("capture needs one process per rank, and all ranks or none") {
  on_threads(2, [](Rank& rank) {
    const Buffer<float> data(1, 1.F);
    REQUIRE_CUDA(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal));
    CHECK(rank.all_reduce(data, 1, rank.world) != ncclSuccess);
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(rank.stream, &graph);
  });
  check_fault({"ncclAllReduce", "one GPU per process"});
  on_two_processes([](Rank& rank) {
    const Buffer<float> data(1, 1.F);
    const auto issue = [&] { rank.all_reduce(data, 1, rank.world); };
    rank.index == 0 ? Graph(rank.stream, issue).launch(rank.stream) : issue();
    return faults().find("mismatch") != std::string::npos;
  });
}

TEST_CASE("a communicator outlives its graphs, and its handle dies with it") {
  on_threads(1, [](Rank& rank) {
    const Buffer<float> data(1, 1.F);
    {
      const Graph graph(rank.stream, [&] { rank.all_reduce(data, 1, rank.world); });
      CHECK(ncclCommDestroy(rank.world) == ncclInvalidUsage);
      check_fault({"ncclCommDestroy", "a graph"});
    }
    REQUIRE_NCCL(ncclCommDestroy(rank.world));
    rank.all_reduce(data, 1, std::exchange(rank.world, nullptr));
    check_fault({"ncclAllReduce", "destroyed"});
  });
}

TEST_CASE("two ranks cannot share a GPU") {
  const ncclUniqueId id = unique_id();
  const auto join = [&](int index) {
    ncclComm_t communicator = nullptr;
    CHECK(ncclCommInitRank(&communicator, 2, id, index) == ncclInvalidUsage);
  };
  const std::jthread other(join, 1);
  join(0);
  CHECK(std::string(ncclGetLastError(nullptr)).starts_with("Duplicate GPU"));
}

TEST_SUITE_END();
