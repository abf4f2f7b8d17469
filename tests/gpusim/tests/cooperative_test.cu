// Reconvergence, warp-level instructions, atomics and CUB.
#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <numeric>

#include "support.hpp"

namespace {

constexpr unsigned everyone = 0xFFFFFFFF;

__host__ __device__ int collatz_steps(int n) {
  int steps = 0;
  for (; n > 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  return steps;
}

__host__ __device__ __noinline__ int divergent_work(int lane) {
  switch (lane % 7) {
    case 0: return collatz_steps(lane);
    case 1: return collatz_steps(lane * lane);
    case 2: return -lane;
    case 3: return 1000 / lane;
    case 4: return lane << (lane % 3);
    default: return lane > 16 ? collatz_steps(lane + 5) : 9;
  }
}

__global__ void shuffle_after_divergence(int* out, unsigned* active) {
  const int lane = static_cast<int>(threadIdx.x);
  int value = divergent_work(lane);
  active[lane] = __activemask();
  for (int round = 0; round < 3; ++round) {
    if ((lane + round) % 3 == 0) value += collatz_steps(lane + round);
    value += __shfl_xor_sync(everyone, value, 1 << round);
  }
  out[lane] = value;
}

__global__ void shuffle_in_halves(int* out) {
  const int lane = static_cast<int>(threadIdx.x);
  if (lane >= 24) return;
  if (lane < 16) {
    out[lane] = __shfl_sync(0xFFFF, lane, 3, 8);
  } else {
    out[lane] = static_cast<int>(__reduce_add_sync(0xFF0000, threadIdx.x));
  }
  out[24 + lane] =
      __popc(__ballot_sync(everyone, lane % 2)) + 100 * __shfl_up_sync(everyone, lane, 2);
}

__global__ void shuffle_among(int* out, int arriving, unsigned mask) {
  const int lane = static_cast<int>(threadIdx.x);
  int value = lane;
  if (lane < arriving) value = __shfl_xor_sync(mask, value, 1);
  __syncthreads();
  out[lane] = value;
}

__global__ void syncwarp_per_branch(int* out) {
  __shared__ int staged[32];
  const int lane = static_cast<int>(threadIdx.x);
  if (lane % 2 == 0) {
    staged[lane] = collatz_steps(lane);
    __syncwarp();
  } else {
    __syncwarp();
    out[lane / 2] = staged[lane - 1];
  }
}

__global__ void barrier_per_branch(int* out, int split) {
  if (static_cast<int>(threadIdx.x) < split) {
    out[threadIdx.x] = __syncthreads_count(static_cast<int>(threadIdx.x % 2));
  } else {
    __syncthreads();
  }
}

__global__ void histogram(int* counts, float* total, int* largest) {
  __shared__ int bins[4];
  if (threadIdx.x < 4) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[threadIdx.x % 4], 1);
  atomicAdd(total, 0.5F);
  atomicMax(largest, static_cast<int>(blockIdx.x * threadIdx.x) - 7);
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}

constexpr int threads = 96;

__global__ void use_cub(const int* in, int valid, double* sums, int* prefixes, int* sorted) {
  using Reduce = cub::BlockReduce<float, threads>;
  using WarpReduce = cub::WarpReduce<double>;
  using Scan = cub::BlockScan<int, threads>;
  using Sort = cub::BlockRadixSort<int, threads, 2>;
  __shared__ Reduce::TempStorage reduce;
  __shared__ WarpReduce::TempStorage warp_reduce[threads / 32];
  __shared__ Scan::TempStorage scan;
  __shared__ Sort::TempStorage sort;
  const unsigned t = threadIdx.x;
  const float block_sum = Reduce(reduce).Sum(static_cast<float>(in[t]), valid);
  const double warp_sum = WarpReduce(warp_reduce[t / 32]).Sum(static_cast<double>(in[t]));
  if (t == 0) sums[0] = block_sum;
  if (t == 32) sums[1] = warp_sum;
  Scan(scan).ExclusiveSum(in[t], prefixes[t]);
  int keys[2] = {in[t], in[threads + t]};
  Sort(sort).Sort(keys);
  reinterpret_cast<int2*>(sorted)[t] = {keys[0], keys[1]};
}

}  // namespace

TEST_SUITE_BEGIN("cooperative");

TEST_CASE("lanes reconverge after loops, switches and calls") {
  std::vector<int> expected(32);
  for (int lane = 0; lane < 32; ++lane) expected[lane] = divergent_work(lane);
  for (int round = 0; round < 3; ++round) {
    for (int lane = 0; lane < 32; ++lane)
      expected[lane] += (lane + round) % 3 == 0 ? collatz_steps(lane + round) : 0;
    const std::vector<int> before = expected;
    for (int lane = 0; lane < 32; ++lane) expected[lane] += before[lane ^ (1 << round)];
  }
  const Buffer<int> out(32);
  const Buffer<unsigned> active(32);
  shuffle_after_divergence<<<1, 32>>>(out, active);
  CHECK(out.read() == expected);
  CHECK(active.read() == std::vector<unsigned>(32, everyone));
  check_clean();
}

TEST_CASE("partial masks work, and exited lanes are not waited for") {
  const Buffer<int> out(48);
  shuffle_in_halves<<<1, 32>>>(out);
  const std::vector<int> found = out.read();
  for (int lane = 0; lane < 24; ++lane) {
    CHECK(found[lane] == (lane < 16 ? lane / 8 * 8 + 3 : 156));
    CHECK(found[24 + lane] == 12 + 100 * (lane < 2 ? lane : lane - 2));
  }
  check_clean();
}

TEST_CASE("a shuffle must be reached by the lanes that it names and reads") {
  const Buffer<int> out(32);
  shuffle_among<<<1, 32>>>(out, 16, 0xFFFF);
  check_clean();
  shuffle_among<<<1, 32>>>(out, 16, everyone);
  check_fault({"shuffle_among", "divergent warp", "shfl.sync"});
  shuffle_among<<<1, 32>>>(out, 16, 0xFF);
  check_fault({"shuffle_among", "not in its own member mask"});
  shuffle_among<<<1, 32>>>(out, 15, 0x7FFF);
  check_fault({"shuffle_among", "absent lane", "thread (14,0,0)"});
}

TEST_CASE("__syncwarp calls in different branches meet each other") {
  const Buffer<int> out(16);
  syncwarp_per_branch<<<1, 32>>>(out);
  CHECK(out.read()[7] == collatz_steps(14));
  check_clean();
}

TEST_CASE("a block must meet at one barrier") {
  const Buffer<int> out(64);
  barrier_per_branch<<<1, 64>>>(out, 64);
  CHECK(out.read() == std::vector<int>(64, 32));
  barrier_per_branch<<<1, 64>>>(out, 32);
  check_fault({"barrier_per_branch", "divergent barrier"});
}

TEST_CASE("atomics in shared and global memory") {
  const Buffer<int> counts(4, 0);
  const Buffer<float> total(1, 0.F);
  const Buffer<int> largest(1, -100);
  histogram<<<3, 70>>>(counts, total, largest);
  CHECK(counts.read() == std::vector<int>{54, 54, 51, 51});
  CHECK(total.read()[0] == 105.F);
  CHECK(largest.read()[0] == 2 * 69 - 7);
  check_clean();
}

TEST_CASE("CUB reductions, scan and sort") {
  std::vector<int> values(std::size_t{2} * threads);
  for (int i = 0; i < 2 * threads; ++i) values[i] = i * 7919 % 1009 - 500;
  const Buffer<int> in(values);
  const Buffer<double> sums(2);
  const Buffer<int> prefixes(threads);
  const Buffer<int> sorted(values.size());
  use_cub<<<1, threads>>>(in, 41, sums, prefixes, sorted);
  const auto first = values.begin();
  CHECK(sums.read() == std::vector{std::accumulate(first, first + 41, 0.0),
                                   std::accumulate(first + 32, first + 64, 0.0)});
  std::vector<int> expected(threads);
  std::exclusive_scan(first, first + threads, expected.begin(), 0);
  CHECK(prefixes.read() == expected);
  std::ranges::sort(values);
  CHECK(sorted.read() == values);
  check_clean();
}

TEST_SUITE_END();
