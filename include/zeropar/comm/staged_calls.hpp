#pragma once

#include <span>
#include <vector>

#include "zeropar/comm/communicator.hpp"

namespace zeropar::detail {

/// Passes a group of calls to the thread on which a stream runs its work. The group is too large
/// for one task, and its memory is gone once it has been issued, so each call is copied as its own
/// task.
class StagedCalls {
 public:
  StagedCalls() { calls_.reserve(64); }

  /// Has `stream` call `work(calls, inner_stream)`. Groups must not run at the same time.
  template <class Stream, class Work>
  void compose(std::span<const Collective> calls, Stream& stream, const Work& work) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      stream.compose([this, work, i, size = calls.size(), call = calls[i]](Stream& inner) {
        calls_.resize(size);
        calls_[i] = call;
        if (i + 1 == size) work(std::span<const Collective>(calls_), inner);
      });
    }
  }

 private:
  std::vector<Collective> calls_;
};

}  // namespace zeropar::detail
