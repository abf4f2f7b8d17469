// Faults inside a kernel or its launch, each beside the correct form.
#include <cassert>

#include "support.hpp"

namespace {

__global__ void add_one(const float* in, float* out) { out[threadIdx.x] = in[threadIdx.x] + 1; }

__global__ void copy_vector(const float* in, float4* out) {
  *out = *reinterpret_cast<const float4*>(in);
}

__global__ void reverse(int* out, int writers, int shift, bool barrier) {
  __shared__ int staged[64];
  const int t = static_cast<int>(threadIdx.x);
  if (t < writers) staged[t + shift] = t;
  if (barrier) __syncthreads();
  out[t] = staged[63 - t];
}

__global__ void reuse_buffer(int* out, bool barrier) {
  __shared__ volatile int staged[64];
  staged[threadIdx.x] = 1;
  __syncthreads();
  out[threadIdx.x] = staged[63 - threadIdx.x];
  if (barrier) __syncthreads();
  staged[threadIdx.x] = 2;
}

__global__ void swap_neighbours(int* out, unsigned mask) {
  __shared__ volatile unsigned char staged[32];
  staged[threadIdx.x] = static_cast<unsigned char>(threadIdx.x);
  if (((mask >> threadIdx.x) & 1) != 0) __syncwarp(mask);
  out[threadIdx.x] = staged[threadIdx.x ^ 1];
}

__global__ void select_written(int* out, int written, int used) {
  __shared__ volatile int staged[32];
  const int t = static_cast<int>(threadIdx.x);
  if (t < written) staged[t] = t;
  const int loaded = staged[t];
  out[t] = t < used ? 2 * loaded : -1;
}

__global__ void __launch_bounds__(128) touch_dynamic(int* out, int index) {
  extern __shared__ volatile int dynamic[];
  if (threadIdx.x != 0) return;
  dynamic[index] = 5;
  *out = dynamic[index];
}

__global__ void refuse(int value) {
  if (value == 1) __trap();
  assert(value != 2);
}

__global__ void use_missing_opcode(unsigned* out) {
  asm("vabsdiff4.u32.u32.u32 %0, 1, 2, 0;" : "=r"(*out));
}

__global__ void use_missing_modifier(int* out) { asm("add.sat.s32 %0, %0, 1;" : "+r"(*out)); }

}  // namespace

TEST_SUITE_BEGIN("kernel_faults");

TEST_CASE("global accesses stay inside live, initialised device memory") {
  const Buffer<float> in(10, 1.F);
  const Buffer<float> out(10);
  add_one<<<1, 10>>>(out, in);
  check_fault({"add_one", "uninitialised read at offset 0"});
  add_one<<<1, 10>>>(in, out);
  CHECK(out.read() == std::vector(10, 2.F));
  check_clean();
  add_one<<<1, 11>>>(in, out);
  check_fault({"add_one", "out-of-bounds read", "offset 40 of the 40-byte", "thread (10,0,0)"});
  add_one<<<1, 10>>>(in, out - 1);
  check_fault({"add_one", "out-of-bounds write", "offset -4"});
  const std::vector<float> host(10);
  add_one<<<1, 10>>>(host.data(), out);
  check_fault({"add_one", "host pointer"});
  float* stale = Buffer<float>(10, 0.F);
  add_one<<<1, 10>>>(stale, out);
  check_fault({"add_one", "use after free"});
  gpusim::mark_uninitialized(in + 3, sizeof(float));
  add_one<<<1, 10>>>(in, out);
  check_fault({"add_one", "uninitialised read at offset 12"});
}

TEST_CASE("a vector access is aligned to its size") {
  const Buffer<float> in(8, 1.F);
  const Buffer<float4> out(1);
  copy_vector<<<1, 1>>>(in + 4, out);
  check_clean();
  copy_vector<<<1, 1>>>(in + 1, out);
  check_fault({"copy_vector", "misaligned"});
}

TEST_CASE("another device's memory needs peer access") {
  REQUIRE_CUDA(cudaSetDevice(6));
  const Buffer<float> remote(4, 1.F);
  REQUIRE_CUDA(cudaSetDevice(7));
  const Buffer<float> out(4);
  add_one<<<1, 4>>>(remote, out);
  check_fault({"add_one", "on device 6 without peer access"});
  REQUIRE_CUDA(cudaDeviceEnablePeerAccess(6, 0));
  add_one<<<1, 4>>>(remote, out);
  CHECK(out.read() == std::vector(4, 2.F));
  check_clean();
  REQUIRE_CUDA(cudaSetDevice(0));
}

TEST_CASE("shared-memory faults are found whichever warp runs first") {
  const Buffer<int> out(64);
  for (int seed = 0; seed < 4; ++seed) {
    gpusim::set_seed(seed);
    reverse<<<1, 64>>>(out, 64, 0, true);
    CHECK(out.read()[1] == 62);
    reuse_buffer<<<1, 64>>>(out, true);
    check_clean();
    reverse<<<1, 64>>>(out, 64, 1, true);
    check_fault({"reverse", "out-of-bounds shared-memory access", "offset 256 of a 256-byte"});
    reverse<<<1, 64>>>(out, 63, 0, true);
    check_fault({"reverse", "uninitialised shared memory", "thread (0,0,0)"});
    reverse<<<1, 64>>>(out, 64, 0, false);
    check_fault({"reverse", "shared memory"});
    reuse_buffer<<<1, 64>>>(out, false);
    check_fault({"reuse_buffer", "shared-memory race"});
  }
}

TEST_CASE("lanes of a warp are ordered only by a __syncwarp that names them") {
  const Buffer<int> out(32);
  swap_neighbours<<<1, 32>>>(out, 0xFFFFFFFF);
  CHECK(out.read()[4] == 5);
  swap_neighbours<<<1, 16>>>(out, 0xFFFF);
  check_clean();
  swap_neighbours<<<1, 32>>>(out, 0xFFFF);
  check_fault({"swap_neighbours", "shared-memory race", "thread (16,0,0)"});
}

TEST_CASE("an uninitialised shared value may be loaded but not used") {
  const Buffer<int> out(32);
  select_written<<<1, 32>>>(out, 5, 5);
  CHECK(out.read()[4] == 8);
  check_clean();
  select_written<<<1, 32>>>(out, 5, 6);
  check_fault({"select_written", "uninitialised shared memory", "thread (5,0,0)"});
}

TEST_CASE("launch limits") {
  const Buffer<int> out(1);
  refuse<<<dim3(2, 2, 2), dim3(4, 4, 64)>>>(0);
  check_clean();
  refuse<<<0, 1>>>(0);
  CHECK(cudaGetLastError() == cudaErrorInvalidConfiguration);
  check_fault({"refuse", "grid x is 0"});
  refuse<<<dim3(1, 65536), 1>>>(0);
  check_fault({"refuse", "grid y is 65536"});
  refuse<<<1, dim3(1, 1, 65)>>>(0);
  check_fault({"refuse", "block z is 65"});
  refuse<<<1, dim3(33, 32)>>>(0);
  check_fault({"refuse", "threads per block is 1056"});
  touch_dynamic<<<1, 129, 4>>>(out, 0);
  check_fault({"touch_dynamic", "allowed 1 to 128"});

  const Stream stream;
  REQUIRE_CUDA(cudaSetDevice(1));
  refuse<<<1, 1, 0, stream>>>(0);
  REQUIRE_CUDA(cudaSetDevice(0));
  check_fault({"refuse", "belongs to device 0"});
}

TEST_CASE("dynamic shared memory above 48 KiB needs an opt-in that the architecture allows") {
  const Buffer<int> out(1);
  constexpr int bytes = 100 * 1024;
  const auto opt_in = [] {
    return cudaFuncSetAttribute(touch_dynamic, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  touch_dynamic<<<1, 1, bytes>>>(out, 0);
  check_fault({"touch_dynamic", "dynamic shared memory"});
  REQUIRE_CUDA(opt_in());
  touch_dynamic<<<1, 1, bytes>>>(out, bytes / 4 - 1);
  CHECK(out.read()[0] == 5);
  touch_dynamic<<<1, 1, bytes>>>(out, bytes / 4);
  check_fault({"touch_dynamic", "out-of-bounds shared-memory"});
  const gpusim::ScopedSettings smaller({.compute_capability = 86});
  CHECK(opt_in() == cudaErrorInvalidValue);
  check_fault({"touch_dynamic", "sm_86 has at most 101376"});
}

TEST_CASE("a trap appears at a later call and poisons the device") {
  const gpusim::ScopedSettings held_back({.runs_unasked = false});
  refuse<<<1, 1>>>(1);
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
  void* pointer = nullptr;
  CHECK(cudaMalloc(&pointer, 4) == cudaErrorLaunchFailure);
  check_fault({"refuse", "trap"});
  refuse<<<1, 1>>>(2);
  check_fault({"refuse", "assertion 'value != 2' failed"});
}

TEST_CASE("unknown opcodes and modifiers are refused") {
  use_missing_opcode<<<1, 1>>>(nullptr);
  check_fault({"use_missing_opcode", "unknown opcode 'vabsdiff4"});
  use_missing_modifier<<<1, 1>>>(nullptr);
  check_fault({"use_missing_modifier", "unknown opcode 'add.sat.s32'"});
}

TEST_SUITE_END();
