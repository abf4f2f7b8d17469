// The measurements, on kernels whose figures can be worked out on paper.
#include <algorithm>

#include "support.hpp"

namespace {

__global__ void gather(const float* in, float* out, int stride) {
  const std::size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = in[i * stride];
}

template <class T>
__global__ void store_strided(int stride) {
  extern __shared__ __align__(16) char bytes[];
  const auto address =
      static_cast<unsigned>(__cvta_generic_to_shared(bytes + sizeof(T) * threadIdx.x * stride));
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.shared.b32 [%0], 0;" ::"r"(address));
  } else {
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(address));
  }
}

__global__ void launched_late() {}

gpusim::KernelStatistics measured(const char* name) {
  check_clean();
  gpusim::KernelStatistics statistics = gpusim::kernel_statistics(name);
  gpusim::reset_statistics();
  return statistics;
}

}  // namespace

TEST_SUITE_BEGIN("statistics");

TEST_CASE("bytes and sectors of coalesced, strided and broadcast reads") {
  const Buffer<float> in(1024, 1.F);
  const Buffer<float> out(128);
  gpusim::reset_statistics();
  gather<<<2, 64>>>(in, out, 1);
  const auto coalesced = measured("gather");
  CHECK(coalesced.launches == 1);
  CHECK(coalesced.global_accesses == 8);
  CHECK(coalesced.global_bytes_written == 512);
  CHECK(coalesced.distinct_bytes_read == 512);
  CHECK(coalesced.sectors == 32);
  CHECK(coalesced.ideal_sectors == 32);

  gather<<<2, 64>>>(in, out, 8);
  const auto strided = measured("gather");
  CHECK(strided.sectors == 128 + 16);
  CHECK(strided.ideal_sectors == 32);

  gather<<<2, 64>>>(in, out, 0);
  const auto broadcast = measured("gather");
  CHECK(broadcast.global_bytes_read == 512);
  CHECK(broadcast.distinct_bytes_read == 4);
  CHECK(broadcast.sectors == 4 + 16);
}

TEST_CASE("bank conflicts of words and of 16-byte vectors") {
  gpusim::reset_statistics();
  for (const auto [stride, conflicts] : {std::pair{1, 0}, {2, 1}, {32, 31}, {33, 0}}) {
    store_strided<int><<<1, 32, 8192>>>(stride);
    CHECK(measured("store_strided").bank_conflicts == conflicts);
  }
  for (const auto [stride, conflicts] : {std::pair{1, 0}, {8, 4 * 7}, {9, 0}}) {
    store_strided<int4><<<1, 32, 8192>>>(stride);
    CHECK(measured("store_strided").bank_conflicts_by_opcode["st.shared.v4.b32"] == conflicts);
  }
}

TEST_CASE("calls are counted, and kernels that never ran are listed") {
  const auto is_listed = [] {
    return std::ranges::any_of(gpusim::unlaunched_kernels(), [](const std::string& name) {
      return name.find("launched_late") != std::string::npos;
    });
  };
  CHECK(is_listed());
  gpusim::reset_statistics();
  const std::size_t before = gpusim::device_bytes_in_use(0);
  const Buffer<char> buffer(1000);
  launched_late<<<1, 1>>>();
  launched_late<<<1, 1>>>();
  REQUIRE_CUDA(cudaStreamSynchronize(nullptr));
  CHECK_FALSE(is_listed());
  CHECK(gpusim::device_bytes_in_use(0) == before + 1000);
  CHECK(gpusim::counters().kernel_launches == 2);
  CHECK(gpusim::counters().host_synchronizations == 1);
  CHECK(gpusim::counters().device_allocations == 1);
}

TEST_SUITE_END();
