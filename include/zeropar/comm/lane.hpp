#pragma once

#include <vector>

#include "zeropar/comm/rank.hpp"

namespace zeropar::detail {

/// The stream that overlapping collectives take, and the events that tie it to the compute stream.
/// Without overlap it is the compute stream itself.
template <Backend B>
class Lane {
 public:
  Lane(Rank<B>& rank, bool overlap)
      : rank_(rank),
        stream_(overlap ? rank.side_stream() : rank.stream()),
        ready_(rank.device()),
        done_(rank.device()) {}

  typename B::Stream& stream() const { return stream_; }
  bool overlaps() const { return &stream_ != &rank_.stream(); }

  void add(const Collective& call) { calls_.push_back(call); }

  bool empty() const { return calls_.empty(); }

  /// Makes the lane's stream wait for all computation issued so far, and returns it. That also
  /// orders it after the previous users of any buffer that was just taken from the pool.
  typename B::Stream& follow() {
    if (overlaps()) {
      rank_.stream().record(ready_);
      stream_.wait(ready_);
      busy_ = true;
    }
    return stream_;
  }

  /// Issues the added calls on the lane's stream, as one launch.
  void launch(const Group& group) {
    if (calls_.empty()) return;
    rank_.communicate(group, calls_, follow());
    calls_.clear();
  }

  /// Makes the compute stream wait for everything on the lane.
  void join() {
    if (!busy_) return;
    stream_.record(done_);
    rank_.stream().wait(done_);
    busy_ = false;
  }

 private:
  Rank<B>& rank_;
  typename B::Stream& stream_;
  typename B::Event ready_, done_;
  std::vector<Collective> calls_;
  bool busy_ = false;
};

template <Backend B>
Buffer allocate_cleared(Rank<B>& rank, Index bytes, Use use) {
  Buffer buffer = rank.memory().allocate(bytes, use);
  rank.stream().run(kernels::Clear{buffer.data(), bytes});
  return buffer;
}

}  // namespace zeropar::detail
