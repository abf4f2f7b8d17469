// Fragment layouts, written out as the PTX manual's formulas in groupID and threadID_in_group, and
// the asynchronous copies that feed them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>

#include "support.hpp"

namespace {

__device__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Each lane's registers come from, and go to, consecutive words.
template <class T>
__global__ void multiply_fragments(const T* a_values, const T* b_values, float* c_values) {
  const uint4 a = reinterpret_cast<const uint4*>(a_values)[threadIdx.x];
  const uint2 b = reinterpret_cast<const uint2*>(b_values)[threadIdx.x];
  float4& c = reinterpret_cast<float4*>(c_values)[threadIdx.x];
#define GPUSIM_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
  if constexpr (std::is_same_v<T, __half>) {
    GPUSIM_MMA("f16");
  } else {
    GPUSIM_MMA("bf16");
  }
}

template <class T>
void check_mma_layout() {
  const auto a = [](int row, int column) {
    return static_cast<float>((row * 37 + column * 11 + row * column) % 23 - 11);
  };
  const auto b = [](int row, int column) {
    return static_cast<float>((row * 13 + column * 29 + row * column) % 19 - 9);
  };
  std::vector<T> a_fragments;
  std::vector<T> b_fragments;
  std::vector<float> c_fragments;
  std::vector<float> expected;
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2;
    const int in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a_fragments.push_back(T(a(row, in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0))));
    }
    for (int i = 0; i < 4; ++i) {
      b_fragments.push_back(T(b(in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0), group)));
      const int row = i < 2 ? group : group + 8;
      const int column = in_group * 2 + (i & 1);
      c_fragments.push_back(static_cast<float>(row * 8 + column) / 4);
      expected.push_back(c_fragments.back());
      for (int k = 0; k < 16; ++k) expected.back() += a(row, k) * b(k, column);
    }
  }
  const Buffer<T> a_buffer(a_fragments);
  const Buffer<T> b_buffer(b_fragments);
  const Buffer<float> c_buffer(c_fragments);
  multiply_fragments<T><<<1, 32>>>(a_buffer, b_buffer, c_buffer);
  CHECK(c_buffer.read() == expected);
  check_clean();
}

/// Element e of shared row r holds 8 r + e, and lane l points at row 31 - l.
__global__ void load_fragments(unsigned* out) {
  __shared__ alignas(16) unsigned short rows[32][8];
  for (unsigned e = 0; e < 8; ++e) rows[threadIdx.x][e] = threadIdx.x * 8 + e;
  __syncwarp();
  const unsigned address = shared_address(rows[31 - threadIdx.x]);
  unsigned* r = out + std::size_t{11} * threadIdx.x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[4]), "=r"(r[5]), "=r"(r[6]), "=r"(r[7])
               : "r"(address));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[8]), "=r"(r[9])
               : "r"(address));
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
               : "=r"(r[10])
               : "r"(address));
}

/// Copies two stages in two groups, waits for the first, and reads a neighbour's part of one.
__global__ void copy_stages(const int4* in, int4* out, int source_bytes, int stage, bool barrier) {
  __shared__ int4 stages[2][64];
  for (auto& target : stages) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;\n cp.async.commit_group;" ::"r"(
                     shared_address(&target[threadIdx.x])),
                 "l"(in + threadIdx.x), "r"(source_bytes)
                 : "memory");
  }
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (barrier) __syncthreads();
  out[threadIdx.x] = stages[stage][threadIdx.x ^ 1];
}

}  // namespace

TEST_SUITE_BEGIN("matrix");

TEST_CASE("mma.m16n8k16 takes its fragments as the manual lays them out") {
  check_mma_layout<__nv_bfloat16>();
  check_mma_layout<__half>();
}

TEST_CASE("ldmatrix gives each group of four lanes a row, or with .trans a column") {
  const Buffer<unsigned> out(std::size_t{32} * 11);
  load_fragments<<<1, 32>>>(out);
  const std::vector<unsigned> found = out.read();
  const auto element = [](unsigned matrix, unsigned row, unsigned column) {
    return (31 - (8 * matrix + row)) * 8 + column;
  };
  std::vector<unsigned> expected;
  for (unsigned lane = 0; lane < 32; ++lane) {
    const unsigned group = lane >> 2;
    const unsigned first = lane % 4 * 2;
    const auto plain = [&](unsigned m) {
      return element(m, group, first) | element(m, group, first + 1) << 16;
    };
    const auto transposed = [&](unsigned m) {
      return element(m, first, group) | element(m, first + 1, group) << 16;
    };
    expected.insert(expected.end(),
                    {plain(0), plain(1), plain(2), plain(3), transposed(0), transposed(1),
                     transposed(2), transposed(3), plain(0), plain(1), transposed(0)});
  }
  CHECK(found == expected);
  check_clean();
}

TEST_CASE("a matrix instruction needs a whole warp") {
  const Buffer<__half> a(256, __half(1.F));
  const Buffer<float> c(128, 0.F);
  multiply_fragments<__half><<<1, 16>>>(a, a, c);
  check_fault({"multiply_fragments", "needs all 32 lanes"});
}

TEST_CASE("cp.async fills with zeros, and needs its wait and then a barrier") {
  std::vector<int4> values(64);
  for (int i = 0; i < 64; ++i) values[i] = {i, 1, 2, 3};
  const Buffer<int4> in(values);
  const Buffer<int4> out(64);
  copy_stages<<<1, 64>>>(in, out, 8, 0, true);
  const int4 found = out.read()[40];
  CHECK(std::vector{found.x, found.y, found.z, found.w} == std::vector{41, 1, 0, 0});
  copy_stages<<<1, 64>>>(nullptr, out, 0, 0, true);
  CHECK(out.read()[40].x == 0);
  check_clean();
  copy_stages<<<1, 64>>>(in, out, 16, 1, true);
  check_fault({"copy_stages", "missing cp.async wait"});
  copy_stages<<<1, 64>>>(in, out, 16, 0, false);
  check_fault({"copy_stages", "shared-memory race"});
}

TEST_SUITE_END();
