// Builds the back end's real graphs into plans with the real cuDNN, for GPUs that are described to
// it. That covers cuDNN's validation, its choice of an engine and the compilation of its kernels.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <string>

#include "../../cmake/cudnn/without_device.hpp"
#include "zeropar/backend/cuda/cudnn/rules.hpp"

namespace zeropar::detail::cudnn::plans_test {
namespace {

struct Gpu {
  int capability, multiprocessors, shared_kibibytes;
  Index gibibytes;

  Platform platform() const { return {installation().version, capability, gibibytes << 30}; }

  std::unique_ptr<Handle> open() const {
    return open_without_device(
        capability,
        concat(R"({"deviceName": "described", "deviceVer": )", 10 * capability,
               R"(, "multiProcessorCount": )", multiprocessors, R"(, "totalGlobalMem": )",
               gibibytes << 30, R"(, "maxSharedMemoryPerBlockOptin": )", shared_kibibytes << 10,
               R"(, "driverVer": )", CUDART_VERSION,
               R"(, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
               "oversizedSharedMemoryPerBlock": 0, "l2CacheSize": 41943040, "warpSize": 32,
               "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32,
               "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "supportCoopLaunch": 1,
               "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
               "smClockRateKHz": 1700000, "memClockRateKHz": 2600000, "cudaDeviceId": 0,
               "pciDeviceId": 0, "isTccDriver": 0})"));
  }
};

constexpr Gpu a100{80, 108, 163, 80};
constexpr Gpu rtx_4090{89, 128, 99, 24};
constexpr Gpu h100{90, 132, 227, 80};
constexpr Gpu b200{100, 148, 227, 180};
constexpr Gpu rtx_5090{120, 170, 99, 32};

constexpr Kind llama{DType::bf16, 32, 8, 64, true, false, true};
constexpr Kind packed_llama{DType::bf16, 32, 8, 64, true, true, true};

/// Returns the size of the workspace, or 0 if the rules keep the request from this cuDNN.
Index build(const Gpu& gpu, const Request& request) {
  const Platform platform = gpu.platform();
  if (const std::string why = obstacle(request, platform); !why.empty()) {
    // Only an older version may excuse a case.
    CHECK_MESSAGE(platform.version < 91801, why);
    return 0;
  }
  const Problem problem = problem_for(request, platform);
  const std::unique_ptr<Handle> handle = gpu.open();
  const Index bytes = handle->plan(problem)->workspace_bytes();
  std::printf("sm_%d, %s, %ld x %ld in calls of %ld x %ld heads: %ld MiB\n", gpu.capability,
              to_string(request).c_str(), request.batch, request.sequence, problem.batch,
              problem.heads, bytes >> 20);
  if (problem.packed() || problem.pass == Pass::forward) return bytes;
  const Index heads = problem.batch * problem.heads;
  CHECK(bytes <= heads * workspace_per_head_of_row(request, platform));
  // cuDNN does not mark the engine that adds dq in any order. That one stores no scores.
  if (gpu.capability < 100) CHECK(bytes >= heads * 2 * problem.sequence * problem.sequence);
  return bytes;
}

void build_both(const Gpu& gpu, const Kind& kind, Index batch, Index sequence) {
  for (const Pass pass : {Pass::forward, Pass::backward})
    CHECK(build(gpu, {pass, kind, batch, sequence}) <= gpu.platform().workspace_limit());
}

}  // namespace

TEST_CASE("a Llama with grouped heads has plans on each generation") {
  for (const Gpu& gpu : {a100, h100, b200}) build_both(gpu, llama, 4, 2048);
  build(rtx_5090, {Pass::forward, llama, 4, 2048});
}

TEST_CASE("fp16, no mask, a partial tile and other head sizes have plans") {
  build_both(rtx_4090, {DType::fp16, 3, 3, 40, false, false, false}, 2, 155);
  build_both(h100, {DType::fp16, 8, 1, 256, false, false, true}, 2, 256);
}

TEST_CASE("a long sequence stays within the workspace by taking some heads at a time") {
  const Request request{Pass::backward, {DType::bf16, 32, 8, 128, true, false, true}, 2, 8192};
  CHECK(problem_for(request, h100.platform()).heads == 16);
  CHECK(build(h100, request) <= h100.platform().workspace_limit());
}

TEST_CASE("packed documents have plans, whose backward pass is small on sm_90 only since 9.25") {
  build_both(b200, packed_llama, 4, 2048);
  build_both(h100, {DType::fp16, 2, 2, 128, false, true, false}, 2, 155);
  build(h100, {Pass::forward, packed_llama, 4, 2048});
  const Index bytes = build(h100, {Pass::backward, packed_llama, 4, 2048});
  CHECK((bytes <= h100.platform().workspace_limit()) == (installation().version >= 92500));
}

TEST_CASE("cuDNN refuses a wrong graph") {
  const Problem good = problem_for({Pass::backward, llama, 4, 2048}, a100.platform());
  const auto refused = [&](const auto& spoil) {
    Problem problem = good;
    spoil(problem);
    CHECK_THROWS_AS(a100.open()->plan(problem), Failure);
  };
  refused([](Problem& p) { p.kv_heads = 5; });
  refused([](Problem& p) { p.query_stride += 1; });
  refused([](Problem& p) { p.head_size = 256; });
  refused([](Problem& p) { p.packed_tokens = 8192; });
}

}  // namespace zeropar::detail::cudnn::plans_test

int main(int argc, char** argv) {
  namespace cudnn = zeropar::detail::cudnn;
  const cudnn::Installation found = cudnn::installation();
  std::puts(found.describe().c_str());
  // NVIDIA does not document the properties, and some versions add one.
  try {
    cudnn::plans_test::h100.open();
  } catch (const cudnn::Failure& failure) {
    std::puts(failure.what());
    constexpr int skipped = 77;
    return found.version >= 92600 ? skipped : 1;
  }
  return doctest::Context(argc, argv).run();
}
