// The cases of comm/cases.hpp on the GPU, with those that involve graphs, hangs and `attach`.

#include <future>

#include "comm/cases.hpp"
#include "gpusim/control.hpp"
#include "zeropar/comm/cuda_attach.hpp"
#include "zeropar/comm/cuda_launch.hpp"

using namespace test;
using Rank = zp::Rank<zp::Cuda>;

namespace {

/// Two ranks swap their values, in a graph.
class Swap {
 public:
  Swap(Rank& rank, const char* subject)
      : rank_(rank),
        mine_(rank, 4, [&](Index i) { return sent(rank.index(), i); }),
        theirs_(rank, 4, [](Index) { return -1.0F; }),
        calls_{{{Kind::send, nullptr, mine_.at(0), 4, zp::DType::fp32, subject, peer()},
                {Kind::receive, theirs_.at(0), nullptr, 4, zp::DType::fp32, subject, peer()}}},
        graph_(rank.capture([this] { issue(); })) {}

  void issue() { rank_.communicate(rank_.groups().replicas(), calls_, rank_.stream()); }
  void replay() const { graph_(); }
  void check() {
    theirs_.require(calls_[1], 0, 4, [&](Index i) { return sent(peer(), i); });
  }

 private:
  int peer() const { return 1 - rank_.index(); }

  Rank& rank_;
  Values<zp::Cuda, float> mine_, theirs_;
  std::array<zp::Collective, 2> calls_;
  std::function<void()> graph_;
};

/// More launches than there are events to follow them, none of which waits or allocates.
void replays(Rank& rank) {
  Swap swap(rank, "apples");
  swap.replay();
  swap.check();
  gpusim::reset_statistics();
  for (int round = 0; round < 300; ++round) {
    swap.issue();
    swap.replay();
  }
  const gpusim::Counters counted = gpusim::counters();
  zp::detail::require(counted.graph_launches == 300 && counted.host_synchronizations == 0 &&
                          counted.device_allocations + counted.host_allocations == 0,
                      "warm launches waited or allocated");
  swap.check();
}

void replays_another_graph(Rank& rank) {
  const Swap apples(rank, "apples");
  const Swap pears(rank, "pears");
  (rank.index() == 1 ? pears : apples).replay();
  rank.synchronize();
}

/// As when NCCL notices that a connection has closed.
void loses_a_link(Rank& rank) {
  issue(rank, gather("layer 0"));
  if (rank.index() == 1) std::raise(SIGKILL);
  await_end_of(1);
  gpusim::inject_nccl_error(0);
  issue(rank, gather("layer 1"));
}

/// All links go silent, and each rank goes on issuing until its launch queue is full.
void fills_the_queue(Rank& rank) {
  const Values<zp::Cuda, float> values(rank, 4, [](Index) { return 0.0F; });
  gpusim::stall_nccl(rank.device().ordinal());
  for (int round = 0; round < 100; ++round) {
    rank.communicate(zp::Axis::dp,
                     {Kind::all_reduce, values.at(0), values.at(0), 4, zp::DType::fp32, "apples"});
  }
  zp::detail::fail("the launch queue never filled");
}

/// The same with a graph that is longer than the queue, so that its own launch blocks.
void fills_the_queue_in_a_graph(Rank& rank) {
  Swap swap(rank, "apples");
  const std::function<void()> graph = rank.capture([&] {
    for (int round = 0; round < 20; ++round) swap.issue();
  });
  gpusim::stall_nccl(rank.device().ordinal());
  graph();
  rank.synchronize();
}

/// The stream is held by something that no abort can end, and a collective waits behind that.
void outlasts_the_abort(Rank& rank) {
  const Values<zp::Cuda, float> values(rank, 4, [](Index) { return 0.0F; });
  cudaLaunchHostFunc(rank.stream().handle(), [](void*) { sleep(3600); }, nullptr);
  rank.communicate(zp::Axis::dp,
                   {Kind::all_reduce, values.at(0), values.at(0), 4, zp::DType::fp32, "apples"});
  rank.synchronize();
}

void breaks_a_link(Rank& rank) {
  gpusim::inject_nccl_error(rank.device().ordinal());
  issue(rank, gather("layer 0"));
}

/// Sums over dp on the side stream and over tp on the compute stream, with no event between them.
/// The last sum shares its buffer with the first, and only their common group orders the two.
void two_groups(Rank& rank) {
  const auto one = [](Index) { return 1.0F; };
  const auto sum_of = [](const auto& values) {
    return zp::Collective{Kind::all_reduce, values.at(0), values.at(0), 4};
  };
  for (int round = 0; round < 20; ++round) {
    Values<zp::Cuda, float> twice(rank, 4, one);
    Values<zp::Cuda, float> once(rank, 4, one);
    const zp::Collective first = sum_of(twice);
    rank.communicate(rank.groups().along(zp::Axis::dp), {&first, 1}, rank.side_stream());
    rank.communicate(zp::Axis::tp, sum_of(once));
    rank.communicate(zp::Axis::dp, first);
    twice.require(first, 0, 4, [](Index) { return 4.0F; });
    once.require(first, 0, 4, [](Index) { return 2.0F; });
  }
  zp::detail::require((gpusim::counters().overlapping_nccl_launches > 0) == rank.groups_overlap(),
                      "the launches do not fit the description ", rank.describe_transport());
  std::printf("%s\n", rank.describe_transport().c_str());
}

/// Runs `body` on `size` threads that attach to a communicator of their own making.
void attached(bool blocking, const zp::CudaAttachOptions& options, int size,
              const std::function<void(Rank&)>& body) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  std::vector<std::future<void>> ranks;
  ranks.reserve(zp::detail::to_size(size));
  for (int index = 0; index < size; ++index) {
    ranks.push_back(std::async(std::launch::async, [&, index] {
      cudaSetDevice(index);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = blocking ? 1 : 0;
      ncclComm_t communicator = nullptr;
      ncclResult_t state = ncclCommInitRankConfig(&communicator, size, id, index, &config);
      while (state == ncclInProgress) ncclCommGetAsyncError(communicator, &state);
      body(*zp::attach(communicator, options));
      ncclCommDestroy(communicator);
    }));
  }
  for (std::future<void>& rank : ranks) rank.get();
  zp::detail::require(gpusim::counters().blocking_nccl_splits == 0,
                      "a split made a blocking child");
}

/// The cases of `attach`, which start their own ranks.
std::map<std::string, std::function<void()>> attach_cases() {
  return {
      {"attached_groups", [] { attached(true, {.mesh = {{.dp = 2, .tp = 2}}}, 4, two_groups); }},
      {"attached_per_thread_stream",
       [] {
         attached(false, {.stream = cudaStreamPerThread, .mesh = {{.dp = 2, .tp = 2}}}, 4,
                  two_groups);
       }},
      // The caller's abort takes longer than `launch` would allow.
      {"attached_slow_abort", [] {
         zp::CudaAttachOptions options{.mesh = {{.dp = 2, .tp = 2}},
                                       .deadline = std::chrono::seconds(3)};
         options.on_failure = [] { sleep(13); };
         attached(true, options, 4, fills_the_queue);
       }}};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 2) {
    try {
      attach_cases().at(argv[1])();
      return 0;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
      return 1;
    }
  }
  if (std::getenv("USES_A_GPU_FIRST") != nullptr) cudaSetDevice(0);
  return run_case<zp::Cuda>({{"replays", replays},
                             {"loses_a_link", loses_a_link},
                             {"fills_the_queue", fills_the_queue},
                             {"fills_the_queue_in_a_graph", fills_the_queue_in_a_graph},
                             {"outlasts_the_abort", outlasts_the_abort},
                             {"breaks_a_link", breaks_a_link},
                             {"two_groups", two_groups},
                             {"replays_another_graph", replays_another_graph}},
                            {argv, argv + argc});
}
