#pragma once

// Counts the global-memory traffic of CUDA kernels in the simulator.

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "gpusim/control.hpp"
#include "zeropar/backend/cuda/queue.hpp"

namespace zeropar::benchmark {

// What a block does once weighs less the more rows it takes, so the rows are scaled with the
// machine: 4 multiprocessors with 512 tokens stand for an H100's 132 with about 16,384. The widths
// are those of a 1B-parameter Llama.
using T = BFloat16;
namespace kernels = detail::kernels;
namespace functions = detail::functions;
using detail::concat;

inline constexpr Index tokens = 512;
inline constexpr Index hidden = 2048;
inline constexpr Index n = tokens * hidden;
inline constexpr Index narrow = bytes_of<T>;
inline constexpr Index wide = bytes_of<float>;

inline void shrink_machine() {
  gpusim::Settings settings = gpusim::settings();
  settings.multiprocessors = 4;
  gpusim::configure(settings);
}

inline std::string matrix(Index rows, Index columns) { return concat(rows, " x ", columns); }

/// Prints one row of a Markdown table for each measurement.
///
/// "Moved" assumes no cache at all: it is 32 bytes for each sector that each access of each warp
/// touches, working memory and repeated reads included. "Coalescing" is those sectors against the
/// fewest that could hold the bytes of the same accesses.
class TrafficTable {
 public:
  /// A measurement fails if it moves more than `limit` times what it needs.
  explicit TrafficTable(double limit) : limit_(limit) {
    std::puts("| Kernel | Size | Bytes needed | Bytes moved | Ratio | Coalescing | Launches |");
    std::puts("|---|---|--:|--:|--:|--:|--:|");
  }

  /// A device array that lives until the end of the next measurement.
  template <class Element>
  Element* copy_of(const std::vector<Element>& elements) {
    using detail::cuda::check;
    const std::size_t bytes = elements.size() * sizeof(Element);
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "cudaMalloc");
    arrays_.emplace_back(data);
    check(cudaMemcpyAsync(data, elements.data(), bytes, cudaMemcpyHostToDevice, queue_.stream()),
          "cudaMemcpyAsync");
    synchronize();
    return static_cast<Element*>(data);
  }

  template <class Element>
  Element* filled(Index count, Element value = {}) {
    return copy_of(std::vector<Element>(detail::to_size(count), value));
  }

  template <Real Element = float>
  Element* ones(Index count) {
    return filled(count, from_float<Element>(1.0F));
  }

  /// `needed` counts each byte of the inputs and the outputs once.
  template <class... Kernels>
  void measure(const char* name, const std::string& size, Index needed, const Kernels&... kernels) {
    gpusim::reset_statistics();
    (compute(queue_, kernels), ...);
    synchronize();
    arrays_.clear();
    print_row(name, size, static_cast<double>(needed), gpusim::kernel_statistics(""));
  }

  bool within_limit() const { return within_limit_; }

 private:
  void synchronize() const {
    detail::cuda::check(cudaStreamSynchronize(queue_.stream()), "cudaStreamSynchronize");
  }

  void print_row(const char* name, const std::string& size, double needed,
                 const gpusim::KernelStatistics& counted) {
    constexpr double sector_bytes = 32.0;
    const auto sectors = static_cast<double>(counted.sectors);
    const double moved = sectors * sector_bytes;
    // Below 1, the kernel skipped work or `needed` is wrong.
    const bool passes = moved >= needed && moved <= needed * limit_;
    within_limit_ = within_limit_ && passes;
    std::printf("| %s | %s | %.0f | %.0f | %.3f%s | %.3f | %d |\n", name, size.c_str(), needed,
                moved, moved / needed, passes ? "" : " (fails)",
                sectors / static_cast<double>(counted.ideal_sectors),
                static_cast<int>(counted.launches));
  }

  detail::cuda::Device gpu_{detail::DeviceOptions{.attention = AttentionKernels::builtin}};
  detail::cuda::Queue queue_{gpu_, detail::StreamRole::compute};
  std::vector<detail::cuda::Owned<void*, cudaFree>> arrays_;
  double limit_;
  bool within_limit_ = true;
};

}  // namespace zeropar::benchmark
