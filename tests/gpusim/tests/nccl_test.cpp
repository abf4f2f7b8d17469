// What the NCCL stand-in computes, between threads and between processes.
#include "ranks.hpp"

namespace {

using Floats = std::vector<float>;

ncclResult_t settle(ncclComm_t communicator) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) REQUIRE_NCCL(ncclCommGetAsyncError(communicator, &state));
  return state;
}

}  // namespace

TEST_SUITE_BEGIN("nccl");

TEST_CASE("every collective, on three threads") {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const gpusim::ScopedSettings settings({.seed = seed});
    on_threads(3, [](Rank& rank) {
      const auto r = static_cast<float>(rank.index);
      const Buffer<float> in(Floats{r, 10 * r, 100 + r});
      const Buffer<float> out(3, -1.F);
      REQUIRE_NCCL(ncclAllReduce(in, out, 3, ncclFloat, ncclSum, rank.world, rank.stream));
      CHECK(rank.read(out) == Floats{3, 30, 303});
      REQUIRE_NCCL(
          ncclReduceScatter(in, out + rank.index, 1, ncclFloat, ncclMax, rank.world, rank.stream));
      REQUIRE_NCCL(ncclAllGather(out + rank.index, out, 1, ncclFloat, rank.world, rank.stream));
      CHECK(rank.read(out) == Floats{2, 20, 102});
      REQUIRE_NCCL(ncclBroadcast(in, out, 3, ncclFloat, 1, rank.world, rank.stream));
      REQUIRE_NCCL(ncclReduce(in, out, 2, ncclFloat, ncclMin, 2, rank.world, rank.stream));
      CHECK(rank.read(out) == (rank.index == 2 ? Floats{0, 0, 101} : Floats{1, 10, 101}));

      const Stream second;
      REQUIRE_NCCL(ncclGroupStart());
      REQUIRE_NCCL(ncclSend(in, 3, ncclFloat, (rank.index + 1) % 3, rank.world, second));
      REQUIRE_NCCL(ncclRecv(out, 3, ncclFloat, (rank.index + 2) % 3, rank.world, rank.stream));
      REQUIRE_NCCL(ncclGroupEnd());
      CHECK(rank.read(out)[0] == (rank.index + 2) % 3);
      REQUIRE_NCCL(ncclCommFinalize(rank.world));
      REQUIRE_NCCL(ncclCommDestroy(std::exchange(rank.world, nullptr)));
    });
    check_clean();
  }
}

TEST_CASE("bf16 sums are rounded at each hop, and equal on all ranks") {
  on_threads(3, [](Rank& rank) {
    // 256 + 1 rounds back to 256, so the total is exact only where the two ones meet first.
    const Buffer<std::uint16_t> data(3, rank.index == 0 ? 0x4380 : 0x3F80);
    REQUIRE_NCCL(ncclAllReduce(data, data, 3, ncclBfloat16, ncclSum, rank.world, rank.stream));
    CHECK(rank.read(data) == std::vector<std::uint16_t>{0x4381, 0x4380, 0x4380});
  });
  check_clean();
}

TEST_CASE("a split groups by colour and orders by key") {
  on_threads(5, [](Rank& rank) {
    ncclComm_t child = nullptr;
    const int color = rank.index == 4 ? NCCL_SPLIT_NOCOLOR : rank.index % 2;
    REQUIRE_NCCL(ncclCommSplit(rank.world, color, -rank.index, &child, nullptr));
    CHECK((child == nullptr) == (rank.index == 4));
    if (child == nullptr) return;
    int size = 0;
    int index = 0;
    REQUIRE_NCCL(ncclCommCount(child, &size));
    REQUIRE_NCCL(ncclCommUserRank(child, &index));
    CHECK(size == 2);
    CHECK(index == 1 - rank.index / 2);
    const Buffer<float> data(1, static_cast<float>(rank.index));
    REQUIRE_NCCL(rank.all_reduce(data, 1, child));
    CHECK(rank.read(data)[0] == 2 + 2 * color);
    REQUIRE_NCCL(ncclCommDestroy(child));
  });
  check_clean();
}

TEST_CASE("a non-blocking call reaches the stream only once it has been polled") {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  REQUIRE(ncclCommInitRankConfig(&communicator, 1, unique_id(), 0, &config) == ncclInProgress);
  REQUIRE_NCCL(settle(communicator));
  const Buffer<float> in(1, 4.F);
  const Buffer<float> out(1, 0.F);
  const auto gather = [&] { return ncclAllGather(in, out, 1, ncclFloat, communicator, nullptr); };
  CHECK(gather() == ncclInProgress);
  CHECK(out.read()[0] == 0);
  CHECK(gather() == ncclInvalidUsage);
  check_fault({"ncclAllGather", "still in progress"});
  REQUIRE_NCCL(settle(communicator));
  CHECK(out.read()[0] == 4);
  CHECK(ncclCommFinalize(communicator) == ncclInProgress);
  REQUIRE_NCCL(settle(communicator));
  REQUIRE_NCCL(ncclCommDestroy(communicator));
  check_clean();
}

TEST_CASE("processes communicate, directly and from replayed graphs") {
  on_two_processes([](Rank& rank) {
    const Buffer<float> data(100'000, 1.F + static_cast<float>(rank.index));
    ncclComm_t child = nullptr;
    REQUIRE_NCCL(ncclCommSplit(rank.world, 0, 0, &child, nullptr));
    REQUIRE_NCCL(rank.all_reduce(data, 100'000, child));
    const Graph graph(rank.stream,
                      [&] { REQUIRE_NCCL(rank.all_reduce(data, 100'000, rank.world)); });
    graph.launch(rank.stream);
    graph.launch(rank.stream);
    REQUIRE_NCCL(ncclCommDestroy(child));
    return rank.read(data) == Floats(100'000, 12.F) && faults().empty();
  });
}

TEST_CASE("after an asynchronous error an operation hangs until it is aborted") {
  on_threads(1, [](Rank& rank) {
    const Buffer<float> data(1, 1.F);
    REQUIRE_NCCL(ncclGroupStart());
    REQUIRE_NCCL(rank.all_reduce(data, 1, rank.world));
    gpusim::inject_nccl_error(0);
    REQUIRE_NCCL(ncclGroupEnd());
    for (int i = 0; i < 20; ++i) CHECK(cudaStreamQuery(rank.stream) == cudaErrorNotReady);
    CHECK(settle(rank.world) == ncclRemoteError);
    REQUIRE_NCCL(ncclCommAbort(std::exchange(rank.world, nullptr)));
    REQUIRE_CUDA(cudaStreamSynchronize(rank.stream));
  });
  check_clean();
}

TEST_SUITE_END();
