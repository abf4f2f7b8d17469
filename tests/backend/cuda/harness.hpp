#pragma once

// Runs one kernel struct on the GPU and on the CPU back end, and compares every array it names.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "zeropar/backend/cpu/isa.hpp"
#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/backend/cuda/queue.hpp"
#include "zeropar/backend/kernels.hpp"

TYPE_TO_STRING(zeropar::BFloat16);
TYPE_TO_STRING(zeropar::Float16);

namespace zeropar::kernel_test {

namespace kernels = detail::kernels;
namespace functions = detail::functions;
using detail::to_size;
using detail::cuda::check;
using detail::cuda::Owned;

inline constexpr float infinity = std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// Where arrays start, relative to a 256-byte boundary.
enum class Alignment : std::uint8_t {
  aligned,
  shifted,    // all by one element, so they reach a 16-byte boundary together
  staggered,  // each by one element more than the last, so they never do
};

inline constexpr Alignment every_alignment[] = {Alignment::aligned, Alignment::shifted,
                                                Alignment::staggered};

enum class Match : std::uint8_t {
  exact,  // the CPU's value, rounded to the stored type
  close,  // one rounding of the stored type apart, plus `fp32_noise`
};

/// Of a value plus the largest in its array: what another order of fp32 operations may change.
inline constexpr float fp32_noise = 2e-6F;

/// The element at an index.
using Values = std::function<float(Index)>;

inline std::uint32_t random_bits(std::uint64_t stream, Index i) {
  return detail::philox(1, stream, static_cast<std::uint64_t>(i)).x;
}

inline Values uniform(std::uint64_t stream, float low = -2.0F, float high = 2.0F) {
  return
      [=](Index i) { return low + ((high - low) * detail::unit_uniform(random_bits(stream, i))); };
}

inline Values constant(float value) {
  return [=](Index) { return value; };
}

/// `values`, but for one element.
inline Values planted(Values values, Index index, float value) {
  return [=, values = std::move(values)](Index i) { return i == index ? value : values(i); };
}

/// An array after a run, between margins that nothing may write.
struct Block {
  static constexpr std::byte untouched{0xff};  // a NaN in every real type

  std::vector<std::byte> bytes;
  std::size_t begin = 0;
  std::size_t end = 0;
  bool is_real = false;  // otherwise its bytes are compared
  DType dtype = DType::fp32;
  Owned<void*, cudaFree> on_device;

  Index count() const { return static_cast<Index>(end - begin) / size_of(dtype); }

  float operator[](Index i) const {
    const auto read = [&](auto element) {
      std::memcpy(&element, &bytes[begin + (to_size(i) * sizeof element)], sizeof element);
      return to_float(element);
    };
    return dtype == DType::fp32   ? read(float{})
           : dtype == DType::bf16 ? read(BFloat16{})
                                  : read(Float16{});
  }

  bool margins_are_untouched() const {
    const auto is_untouched = [](std::byte b) { return b == untouched; };
    return std::all_of(bytes.data(), bytes.data() + begin, is_untouched) &&
           std::all_of(bytes.data() + end, bytes.data() + bytes.size(), is_untouched);
  }
};

/// The arrays of one run: on the GPU if it has a queue, and else on the host.
class Memory {
 public:
  Memory(const detail::cuda::Queue* queue, Alignment alignment)
      : queue_(queue), alignment_(alignment) {}

  /// Elements that must come out as the same bytes.
  template <class E>
  E* copy_of(const std::vector<E>& elements) {
    return place<E>(elements.data(), static_cast<Index>(elements.size()), false);
  }

  /// With no `values`, an output that holds NaNs until it is written.
  template <Real E, Real Rounded = E>
  E* reals(Index count, const Values& values = {}) {
    std::vector<E> elements(values ? to_size(count) : 0);
    for (std::size_t i = 0; i < elements.size(); ++i) {
      elements[i] = from_float<E>(to_float(from_float<Rounded>(values(static_cast<Index>(i)))));
    }
    return place<E>(values ? elements.data() : nullptr, count, true);
  }

  float* floats(Index count, const Values& values = {}) { return reals<float>(count, values); }

  std::vector<Block> finish() && {
    for (Block& block : blocks_) {
      if (queue_ != nullptr) transfer(block.bytes.data(), block.on_device.get(), block);
    }
    return std::move(blocks_);
  }

 private:
  template <class E>
  E* place(const E* elements, Index count, bool is_real) {
    // An aligned array has no margins, so that a tool that checks bounds sees a stray read too.
    const std::size_t margin = alignment_ == Alignment::aligned   ? 0
                               : alignment_ == Alignment::shifted ? 1
                                                                  : blocks_.size() + 1;
    Block& block = blocks_.emplace_back();
    block.begin = margin * sizeof(E);
    block.end = block.begin + (to_size(count) * sizeof(E));
    block.is_real = is_real;
    if constexpr (Real<E>) block.dtype = dtype_of<E>;
    block.bytes.assign(std::max(block.end + (16 * block.begin), sizeof(E)), Block::untouched);
    std::byte* start = block.bytes.data();
    if (elements != nullptr) std::memcpy(start + block.begin, elements, block.end - block.begin);
    if (queue_ != nullptr) {
      void* data = nullptr;
      check(cudaMalloc(&data, block.bytes.size()), "cudaMalloc");
      block.on_device.reset(data);
      transfer(data, start, block);
      start = static_cast<std::byte*>(data);
    }
    return reinterpret_cast<E*>(start + block.begin);
  }

  void transfer(void* to, const void* from, const Block& block) const {
    check(cudaMemcpyAsync(to, from, block.bytes.size(), cudaMemcpyDefault, queue_->stream()),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(queue_->stream()), "cudaStreamSynchronize");
  }

  const detail::cuda::Queue* queue_;
  Alignment alignment_;
  std::vector<Block> blocks_;
};

/// Arrays that are stored as `S` and hold values of `T`. The two differ only on the CPU, whose
/// fp32 kernels, run on the rounded inputs, are the reference for fp16.
template <class S, class T>
struct Arrays : Memory {
  using Memory::Memory;

  S* input(Index count, const Values& values) { return reals<S, T>(count, values); }
  S* output(Index count) { return reals<S>(count); }
};

/// Drops the share `threshold / 65536` of the elements. With none to drop it has no state.
inline kernels::Noise noise_in(Memory& memory, std::uint32_t threshold) {
  if (threshold == 0) return {};
  kernels::StepState state{};
  state.attempted_steps = (Index{1} << 32) + 7;
  state.first_sample = 5;
  const float scale = 65536.0F / static_cast<float>(65536 - threshold);
  return {memory.copy_of(std::vector{state}), 0xfedcba9876543210U, 3, threshold, scale, 2};
}

inline float rounded_to(DType dtype, float x) {
  return dtype == DType::fp32   ? x
         : dtype == DType::bf16 ? to_float(from_float<BFloat16>(x))
                                : to_float(from_float<Float16>(x));
}

/// At least the gap between neighbouring 2-byte values near `x`.
inline float one_rounding(DType dtype, float x) {
  return dtype == DType::fp32   ? 0.0F
         : dtype == DType::bf16 ? std::fabs(x) * 0x1p-7F
                                : std::max(std::fabs(x) * 0x1p-10F, 0x1p-24F);
}

inline void check_block(const Block& actual, const Block& expected, Match match) {
  CHECK(actual.margins_are_untouched());
  if (!actual.is_real) {
    CHECK((actual.bytes == expected.bytes));
    return;
  }
  float largest = 0.0F;
  for (Index i = 0; i < expected.count(); ++i) {
    if (std::isfinite(expected[i])) largest = std::max(largest, std::fabs(expected[i]));
  }
  for (Index i = 0; i < expected.count(); ++i) {
    const float got = actual[i];
    const float want = rounded_to(actual.dtype, expected[i]);
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    const float allowed =
        one_rounding(actual.dtype, want) + (fp32_noise * (std::fabs(want) + largest));
    if (match == Match::close && std::isfinite(want) && std::fabs(got - want) <= allowed) continue;
    FAIL_CHECK(detail::concat("element ", i, " is ", got, ", but the CPU has ", want));
    return;
  }
}

/// Calls `issue`, or captures what it issues and replays that.
inline void run_on(const detail::cuda::Queue& queue, const std::function<void()>& issue,
                   bool captured) {
  cudaStream_t stream = queue.stream();
  if (!captured) {
    issue();
    return;
  }
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "beginning a capture");
  issue();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owned_graph(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
  const Owned<cudaGraphExec_t, cudaGraphExecDestroy> owned_executable(executable);
  check(cudaGraphLaunch(executable, stream), "cudaGraphLaunch");
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

struct FirstGpu {
  explicit FirstGpu(AttentionKernels attention) : gpu({.attention = attention}) {}
  detail::cuda::Device gpu;
};

struct Queue : FirstGpu, detail::cuda::Queue {
  explicit Queue(AttentionKernels attention = AttentionKernels::builtin)
      : FirstGpu(attention), detail::cuda::Queue(gpu, detail::StreamRole::compute) {}
};

class Harness {
 public:
  Index multiprocessors() const { return queue_.multiprocessors(); }
  detail::cuda::Queue& queue() { return queue_; }

  /// `make(arrays)` takes its arrays from `Arrays<S, T>` and returns the kernel struct for `S`.
  /// The GPU runs it twice, the second time as a captured graph, and must repeat every bit.
  template <class T, class Make>
  void compare(Alignment alignment, Match match, const Make& make) {
    Arrays<std::conditional_t<std::is_same_v<T, Float16>, float, T>, T> host(nullptr, alignment);
    const auto reference = make(host);
    if constexpr (std::is_base_of_v<kernels::Serial, decltype(reference)>) {
      reference();
    } else {
      compute(workers_, reference);
    }
    const auto on_gpu = [&](bool captured) {
      Arrays<T, T> device(&queue_, alignment);
      const auto kernel = make(device);
      run_on(queue_, [&] { compute(queue_, kernel); }, captured);
      return std::move(device).finish();
    };
    const std::vector<Block> direct = on_gpu(false);
    check_runs(direct, on_gpu(true), std::move(host).finish(), alignment, match);
  }

  /// At every alignment.
  template <class T, class Make>
  void compare(Match match, const Make& make) {
    for (const Alignment alignment : every_alignment) compare<T>(alignment, match, make);
  }

 private:
  static void check_runs(const std::vector<Block>& direct, const std::vector<Block>& replayed,
                         const std::vector<Block>& expected, Alignment alignment, Match match) {
    CAPTURE(static_cast<int>(alignment));
    REQUIRE(direct.size() == expected.size());
    for (std::size_t array = 0; array < expected.size(); ++array) {
      CAPTURE(array);
      check_block(direct[array], expected[array], match);
      CHECK((direct[array].bytes == replayed[array].bytes));
    }
  }

  Queue queue_;
  detail::cpu::Workers workers_{1, detail::cpu::chosen_isa()};
};

struct MatrixSize {
  Index rows, columns;
};

}  // namespace zeropar::kernel_test
