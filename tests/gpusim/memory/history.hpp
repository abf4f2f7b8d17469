// Happens-before tracking: who last wrote and read each byte range, and whether that is ordered.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace gpusim {

/// For each stream, how many of its operations are known to have finished.
class Clock {
 public:
  std::uint32_t at(std::size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }

  std::uint32_t advance(std::size_t stream) {
    if (stream >= ticks_.size()) ticks_.resize(stream + 1);
    return ++ticks_[stream];
  }

  void join(const Clock& other) {
    if (other.ticks_.size() > ticks_.size()) ticks_.resize(other.ticks_.size());
    for (std::size_t i = 0; i < other.ticks_.size(); ++i) {
      ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
    }
  }

 private:
  std::vector<std::uint32_t> ticks_;
};

/// Identifies one operation.
struct Stamp {
  std::size_t stream;
  std::uint32_t tick;
  std::string name;
};
using StampPtr = std::shared_ptr<const Stamp>;

struct Range {
  std::uint64_t begin;
  std::uint64_t end;
};

/// The accesses to one allocation.
class History {
 public:
  /// Rejects the access if it conflicts with one that `clock` does not cover.
  void record(Range range, bool is_write, const StampPtr& stamp, const Clock& clock);

 private:
  struct Span {
    StampPtr writer;
    std::vector<StampPtr> readers;  // the latest of each stream since the write
  };
  using Spans = std::map<std::uint64_t, Span>;  // a span lasts until the next key

  Spans::iterator split_at(std::uint64_t address);

  Spans spans_{{0, Span{}}};
};

}  // namespace gpusim
