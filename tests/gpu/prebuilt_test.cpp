// zeropar::prebuilt_cuda from a file that the C++ compiler builds, against SGD's formula.

#include <cuda_runtime.h>
#include <doctest/doctest.h>
#include <nccl.h>

#include <cmath>
#include <thread>

#include "gpusim/control.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/hosted/prebuilt.hpp"
#include "zeropar/train/checkpoints.hpp"

namespace test::prebuilt_test {

namespace {

namespace zp = zeropar;
using zp::Index;
using Stage3 = zp::Policy<zp::Zero<3>>;

constexpr Index count = 37;
constexpr float lr = 0.25F, momentum = 0.5F;

float gradient_of(int rank, Index i) { return std::sin(static_cast<float>(i + (Index{5} * rank))); }

/// One rank's weights, gradient and loss on the device, and an optimizer over them.
struct Trainer {
  Trainer(const ncclUniqueId& id, int index, int ranks) {
    cudaSetDevice(index);
    REQUIRE(ncclCommInitRank(&communicator, ranks, id, index) == ncclSuccess);
    std::vector<float> values((2 * count) + 1, 1.0F);
    for (Index i = 0; i < count; ++i)
      values[zp::detail::to_size(count + i)] = gradient_of(index, i);
    values.back() = 3.0F + static_cast<float>(index);
    cudaMalloc(&arrays, values.size() * sizeof(float));
    cudaMemcpy(arrays, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice);
    cudaDeviceSynchronize();
    rank = zp::attach(communicator);
    optimizer.emplace(
        zp::shard_optimizer<Stage3>(*rank, zp::Sgd{.lr = lr, .momentum = momentum},
                                    {{.name = "w", .weights = arrays, .shape = {count}}}));
  }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() {
    optimizer.reset();
    rank.reset();
    cudaFree(arrays);
    ncclCommDestroy(communicator);
  }

  zp::StepReport step() {
    zp::PrebuiltOptimizer& own = optimizer.value();
    own.acquire("w");
    CHECK(own.data<float>("w") != arrays);
    own.release("w");
    own.begin_backward_at(1.0F, arrays + (2 * count));
    own.ready("w", arrays + count);
    return own.step();
  }

  ncclComm_t communicator = nullptr;
  float* arrays = nullptr;
  std::shared_ptr<zp::PrebuiltRank> rank;
  std::optional<zp::PrebuiltOptimizer> optimizer;
};

void on_ranks(int ranks, const std::function<void(Trainer&)>& body) {
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  std::vector<std::jthread> threads(zp::detail::to_size(ranks));
  for (int index = 0; std::jthread& thread : threads) {
    thread = std::jthread([&, own = index++] {
      Trainer trainer(id, own, ranks);
      body(trainer);
    });
  }
}

}  // namespace

TEST_CASE("two ranks train at stage 3 and save, and one goes on from there") {
  const TempFolder folder;
  on_ranks(2, [&](Trainer& trainer) {
    CHECK(trainer.step().loss() == 3.5F);
    zp::CheckpointSaver saver(*trainer.rank, folder.path());
    saver.save(trainer.optimizer.value(), {.step = 1});
    CHECK(saver.wait().ends_with("step-1"));
  });
  on_ranks(1, [&](Trainer& trainer) {
    CHECK(zp::load_checkpoint(trainer.optimizer.value(), folder.path()).step == 1);
    trainer.step();
    const zp::HostTensor<float> weights = trainer.optimizer.value().weights("w");
    for (Index i = 0; i < count; ++i) {
      const float first = (gradient_of(0, i) + gradient_of(1, i)) / 2;
      const float second = (momentum * first) + gradient_of(0, i);
      CHECK(std::abs(weights[i] - (1.0F - (lr * (first + second)))) < 1e-6F);
    }
  });
}

TEST_CASE("a step with its loss on the device never waits for the device") {
  on_ranks(1, [](Trainer& trainer) {
    for (int step = 0; step < 3; ++step) trainer.step();
    gpusim::reset_statistics();
    const zp::StepReport report = trainer.step();
    const gpusim::Counters counted = gpusim::counters();
    CHECK(counted.kernel_launches > 0);
    CHECK(counted.host_synchronizations + counted.host_queries == 0);
    CHECK(report.loss() == 3.0F);
  });
}

}  // namespace test::prebuilt_test
