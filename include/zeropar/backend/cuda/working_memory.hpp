#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <vector>

#include "zeropar/backend/cuda/device.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::cuda {

/// Uninitialised device memory, 256-byte aligned, for the work of one stream. It grows during
/// warm-up; outgrown blocks are kept, since queued work or a graph may still use them.
class WorkingMemory {
 public:
  /// `cure` ends the message when the GPU is out of memory.
  explicit WorkingMemory(Device& device, const char* cure = "use a smaller micro-batch")
      : device_(device), cure_(cure) {}

  Index bytes() const { return bytes_; }

  /// It grows by half at least, so that it seldom grows, but not beyond `enough`.
  void* at_least(Index bytes, Index enough = std::numeric_limits<Index>::max()) {
    if (bytes > bytes_ || blocks_.empty()) {
      const Index grown =
          std::max({bytes, std::min(bytes_ + (bytes_ / 2), enough), Index{1} << 16});
      blocks_.push_back(allocate(grown));
      bytes_ = grown;
    }
    return blocks_.back().get();
  }

 private:
  std::shared_ptr<void> allocate(Index bytes) {
    void* data = device_.allocate(bytes);
    if (data == nullptr) {
      std::size_t free = 0;
      std::size_t total = 0;
      check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
      fail("out of memory: a kernel needs ", bytes, " bytes of working memory, but the GPU has ",
           free, " of ", total, " free; ", cure_);
    }
    return {data, [&device = device_, bytes](void* used) { device.release(used, bytes); }};
  }

  Device& device_;
  const char* cure_;
  std::vector<std::shared_ptr<void>> blocks_;
  Index bytes_ = 0;
};

}  // namespace zeropar::detail::cuda
