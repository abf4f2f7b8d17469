#pragma once

#include <sys/mman.h>
#include <unistd.h>
#include <array>
#include <utility>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "zeropar/backend/backend.hpp"
#include "zeropar/backend/cpu/workers.hpp"
#include "zeropar/core/allocator.hpp"
#include "zeropar/core/host.hpp"

namespace zeropar::detail::cpu {

/// Returns whether matrix products are faster in bf16 than in fp32 on this CPU. Both always work.
inline bool has_bf16_instructions() {
  depend_on(every_unit_or_none_must_have_onednn);
#if defined(__x86_64__) && defined(ZEROPAR_WITH_ONEDNN)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

/// One rank's share of the host.
class Device {
 public:
  static constexpr int max_threads = 1024;

  explicit Device(const DeviceOptions& options, Allocator allocator = {})
      : options_(options),
        allocator_(std::move(allocator)),
        isa_(chosen_isa()),
        threads_(options.threads),
        capacity_(host_memory_bytes() / options.local_ranks) {
    depend_on(every_unit_or_none_must_have_openmp);
    require(threads_ >= 0 && threads_ <= max_threads, "a rank can have 1 to ", max_threads,
            " threads, or 0 for its share of the cores, not ", threads_);
    require(threads_ <= 1 || has_openmp, threads_,
            " threads per rank need OpenMP; link zeropar::cpu or compile with -fopenmp");
    if (threads_ == 0) {
      const int share = options.cores > 0 ? options.cores : available_cores() / options.local_ranks;
      threads_ = has_openmp ? std::clamp(share, 1, max_threads) : 1;
    }
  }

  int threads() const { return threads_; }
  Isa isa() const { return isa_; }
  const DeviceOptions& options() const { return options_; }
  Index capacity() const { return capacity_; }
  Index lazy_bytes() const { return allocator_ ? 0 : std::min(Index{1} << 28, capacity_ / 16); }

  /// Maps memory directly, so that released memory leaves the process and large blocks get huge
  /// pages.
  void* allocate(Index bytes) {
    if (allocator_) return allocator_.allocate(bytes);
    void* data =
        mmap(nullptr, to_size(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return nullptr;
    madvise(data, to_size(bytes), MADV_HUGEPAGE);  // only a hint
    return data;
  }
  void release(void* data, Index bytes) {
    if (allocator_) return allocator_.release(data, bytes);
    munmap(data, to_size(bytes));
  }

  /// Has the operating system read the byte, so that a GPU address gives an error instead of a
  /// crash.
  static bool holds(const void* address) {
    std::array<int, 2> ends{};
    require(pipe(ends.data()) == 0, "checking a pointer needs two free file descriptors");
    const bool readable = write(ends[1], address, 1) == 1;
    for (const int end : ends) close(end);
    return readable;
  }

  static void* allocate_host(Index bytes) { return ::operator new(to_size(bytes)); }
  static void release_host(void* data, Index /*bytes*/) { ::operator delete(data); }

  std::string describe() const {
    return concat("the CPU (", isa_, ", ", threads_, threads_ == 1 ? " thread" : " threads",
                  " and ", capacity_ >> 20, " MiB per rank)");
  }

 private:
  DeviceOptions options_;
  AlignedAllocator allocator_;
  Isa isa_;
  int threads_;
  Index capacity_;
};

}  // namespace zeropar::detail::cpu
