// The update of optimizer state on a disk, as a share of that disk's own rate: the best of several
// numbers of threads that only read and write back the same bytes, timed in turn with the update.
// A virtual disk may need the same cores, so its rate is also taken while they are all busy.
//
//   disk_update FOLDER

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/zeropar.hpp"

namespace {

namespace zp = zeropar;
using zp::Index;
using zp::detail::require;

constexpr Index layers = 8, width = 4096, piece = Index{8} << 20;
constexpr Index bytes = 12 * layers * width * width;  // master weights and two moments
constexpr int rounds = 5;
constexpr double goal = 0.8;

struct Stack {
  zp::Blocks<zp::Linear> blocks;

  explicit Stack(const zp::Scope& s)
      : blocks(s / "blocks", layers, width, width, zp::LinearOptions{.bias = false}) {}
};

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// `memory` has a piece for each thread.
void read_and_write_back(int file, int threads, std::byte* memory) {
  std::atomic<Index> next = 0;
  std::atomic<bool> failed = false;
  const auto work = [&](std::byte* aligned) {
    for (Index at = 0; (at = next.fetch_add(piece)) < bytes;) {
      if (pread(file, aligned, piece, at) != piece) failed = true;
      std::fill_n(aligned, 512,
                  std::byte{1});  // A virtual disk may treat a block of zeros as a hole.
      if (pwrite(file, aligned, piece, at) != piece) failed = true;
    }
  };
  std::vector<std::jthread> team(zp::detail::to_size(threads));
  for (std::jthread& thread : team)
    thread = std::jthread(work, std::exchange(memory, memory + piece));
  team.clear();
  require(!failed, "the plain transfers failed");
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 2, "name a folder on the disk");
  const zp::detail::Descriptor plain(open(argv[1], O_TMPFILE | O_RDWR | O_DIRECT, 0600));
  require(plain.value >= 0 && posix_fallocate(plain.value, 0, bytes) == 0, "cannot use ", argv[1]);
  std::vector<double> shares;
  zp::launch<zp::Cpu>({}, [&](zp::Rank<zp::Cpu>& rank) {
    using Policy = zp::Policy<zp::Zero<1>, zp::OffloadOptimizer>;
    const zp::EngineOptions options{.zero = {.offload_paths = {.optimizer = argv[1]}}};
    auto engine = zp::parallelize<Policy, Stack>(rank, zp::AdamW{}, options);
    zp::Batch<zp::HostTensor<float>, zp::HostTensor<float>> batch{
        zp::HostTensor<float>({1, width}), zp::HostTensor<float>({1, width})};
    std::ranges::fill(batch.x, 1.0F);
    // The pool's large pages make fewer and larger requests of the disk, so both sides have them.
    const zp::Buffer memory = rank.memory().allocate((8 * piece) + 4096, zp::Use::buffers);
    std::byte* aligned = memory.data() + (-reinterpret_cast<std::uintptr_t>(memory.data()) % 4096);
    std::puts(
        "| Update, GB/s | The disk alone, GB/s | Share | The disk beside busy cores, GB/s "
        "|\n|--:|--:|--:|--:|");
    for (int round = -1; round < rounds; ++round) {  // The first one fills the files.
      engine.forward(
          batch, [](auto& model, auto& micro) { return zp::mse(model.blocks(micro.x), micro.y); });
      engine.backward();
      const double update =
          seconds_of([&] { require(!engine.step().skipped(), "a step was skipped"); });
      const auto fastest = [&](int busy_threads) {
        std::vector<std::jthread> busy(zp::detail::to_size(busy_threads));
        for (std::jthread& thread : busy) {
          thread = std::jthread([](const std::stop_token& stop) {
            while (!stop.stop_requested()) continue;
          });
        }
        double least = INFINITY;
        for (const int threads : {1, 2, 4, 8})
          least = std::min(least,
                           seconds_of([&] { read_and_write_back(plain.value, threads, aligned); }));
        return least;
      };
      const double best = fastest(0), beside_work = fastest(zp::detail::available_cores());
      if (round < 0) continue;
      shares.push_back(best / update);
      std::printf("| %.2f | %.2f | %.0f%% | %.2f |\n", 2e-9 * bytes / update, 2e-9 * bytes / best,
                  100 * shares.back(), 2e-9 * bytes / beside_work);
    }
  });
  std::ranges::sort(shares);
  std::printf("The median share is %.0f%%, and the goal %.0f%%.\n", 100 * shares[rounds / 2],
              100 * goal);
  return shares[rounds / 2] >= goal ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
