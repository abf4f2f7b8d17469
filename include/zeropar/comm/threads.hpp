#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "zeropar/comm/staged_calls.hpp"
#include "zeropar/comm/thread_job.hpp"

namespace zeropar {

/// Implements collectives between the threads of one process, which read each other's buffers
/// directly. Sums run in rank order, so results are bit-identical across ranks and runs.
template <Backend B>
class Threads final : public Communicator<B> {
 public:
  static constexpr int max_ranks = detail::kernels::max_summands;

  Threads(detail::ThreadJob& job, typename B::Device& device, const std::vector<int>& members,
          int rank, int generation = 0)
      : job_(job),
        device_(device),
        shared_(job.group<Shared>({generation, members.front()}, members)),
        rank_(rank),
        generation_(generation) {
    for (auto& mark : member(rank_).marks) mark = std::make_unique<typename B::Event>(device);
    member(rank_).copied_by.resize(members.size());
  }

  int size() const override { return static_cast<int>(shared_.members.size()); }
  int rank() const override { return rank_; }

  void run(std::span<const Collective> calls, typename B::Stream& stream) override {
    if (detail::are_transfers(calls, rank_, size())) {
      staged_.compose(calls, stream, [this](auto group, Stream& inner) { transfer(group, inner); });
      return;
    }
    for (const Collective& call : calls) {
      stream.compose([this, call](typename B::Stream& inner) { exchange(call, inner); });
    }
  }

  std::unique_ptr<Communicator<B>> subgroup(std::span<const int> members) override {
    std::vector<int> job_ranks;
    for (const int m : members) job_ranks.push_back(job_rank(m));
    const auto position = std::find(members.begin(), members.end(), rank_) - members.begin();
    return std::make_unique<Threads>(job_, device_, job_ranks, static_cast<int>(position),
                                     (generation_ * max_ranks) + ++subgroups_);
  }

  void abort(const std::exception_ptr& cause) noexcept override { job_.fail(cause); }

  std::string describe(bool /*groups_overlap*/) const override { return "threads"; }

  const char* why_not_capturable() const override {
    return size() > 1 ? "ranks that share a device meet on the host, which a graph cannot record"
                      : nullptr;
  }

 private:
  using Kind = Collective::Kind;
  using Stream = typename B::Stream;

  enum Phase : std::uint8_t { inputs_ready, sums_ready, reads_done };

  struct Member {
    Collective call;
    std::array<std::unique_ptr<typename B::Event>, 3> marks;    // one for each phase
    std::vector<std::unique_ptr<typename B::Event>> copied_by;  // each peer, once it is needed
  };

  struct Shared {
    explicit Shared(const std::vector<int>& ranks) : barrier(ranks), members(ranks.size()) {}

    detail::ThreadJob::Barrier barrier;
    std::vector<Member> members;
  };

  Member& member(int m) const { return shared_.members[detail::to_size(m)]; }
  int job_rank(int m) const { return shared_.barrier.members[detail::to_size(m)]; }

  void exchange(const Collective& call, Stream& stream) {
    job_.rethrow();  // after a failure, peers may still be reading the previous call
    member(rank_).call = call;
    stream.record(*member(rank_).marks[inputs_ready]);
    job_.meet(shared_.barrier, rank_, {&call, 1});

    // From here on this rank must reach every barrier, whatever happens.
    std::exception_ptr error;
    const auto attempt = [&](const auto& work) {
      try {
        if (!error) work();
      } catch (...) {
        error = std::current_exception();
      }
    };
    const auto pass = [&](Phase phase) {
      attempt([&] { stream.record(*member(rank_).marks[phase]); });
      job_.meet_again(shared_.barrier);
      attempt([&] { wait_for_peers(phase, stream); });
    };
    attempt([&] {
      wait_for_peers(inputs_ready, stream);
      read_inputs(call, stream);
    });
    if (call.kind == Kind::all_reduce) {
      pass(sums_ready);
      attempt([&] { read_sums(call, stream); });
    }
    pass(reads_done);
    if (!error) return;
    job_.fail(error);
    std::rethrow_exception(error);
  }

  /// In each pair, the rank that arrives second does the copy. So a transfer finishes as soon as
  /// both have arrived, whatever else their launches wait for.
  void transfer(std::span<const Collective> calls, Stream& stream) {
    job_.rethrow();
    Member& mine = member(rank_);
    for (const Collective& call : calls) {
      auto& copied = mine.copied_by[detail::to_size(call.peer)];
      if (!copied) copied = std::make_unique<typename B::Event>(device_);
    }
    stream.record(*mine.marks[inputs_ready]);
    job_.pair_up(shared_.barrier, rank_, calls, [&](std::span<const Collective* const> theirs) {
      for (std::size_t i = 0; i < calls.size(); ++i) {
        if (theirs[i] == nullptr) continue;
        const bool sends = calls[i].kind == Kind::send;
        const Member& peer = member(calls[i].peer);
        stream.wait(*peer.marks[inputs_ready]);
        copy(sends ? *theirs[i] : calls[i], 0, sends ? calls[i].from : theirs[i]->from,
             {0, calls[i].count}, stream);
        stream.record(*peer.copied_by[detail::to_size(rank_)]);
      }
    });
    for (const Collective& call : calls) stream.wait(*mine.copied_by[detail::to_size(call.peer)]);
  }

  void wait_for_peers(Phase phase, Stream& stream) const {
    for (int m = 0; m < size(); ++m) {
      if (m != rank_) stream.wait(*member(m).marks[phase]);
    }
  }

  /// An all-reduce is cut into one piece for each rank to sum, on cache-line boundaries.
  Range piece(Index count, int m) const {
    constexpr Index line = 32;
    const Range lines = share_of(detail::ceil_div(count, line), size(), m);
    return {std::min(count, lines.begin * line), std::min(count, lines.end * line)};
  }

  void read_inputs(const Collective& call, Stream& stream) const {
    const Index n = call.count;
    if (call.kind == Kind::all_reduce) {
      sum(call, piece(n, rank_).begin, piece(n, rank_), stream);
    } else if (call.kind == Kind::reduce_scatter) {
      sum(call, 0, {rank_ * n, (rank_ + 1) * n}, stream);
    } else {
      const Index first = call.kind == Kind::all_to_all ? rank_ * n : 0;
      for (int m = 0; m < size(); ++m) {
        copy(call, m * n, member(m).call.from, {first, first + n}, stream);
      }
    }
  }

  void read_sums(const Collective& call, Stream& stream) const {
    for (int m = 0; m < size(); ++m) {
      const Range range = piece(call.count, m);
      copy(call, range.begin, member(m).call.to, range, stream);
    }
  }

  void sum(const Collective& call, Index offset, Range range, Stream& stream) const {
    detail::visit_dtype(call.dtype, [&]<class T>(T) {
      detail::kernels::AddMany<T> kernel{
          static_cast<T*>(call.to) + offset, {}, size(), range.size()};
      for (int m = 0; m < size(); ++m) {
        kernel.x[m] = static_cast<const T*>(member(m).call.from) + range.begin;
      }
      stream.run(kernel);
    });
  }

  static void copy(const Collective& call, Index offset, const void* source, Range range,
                   Stream& stream) {
    const Index bytes = size_of(call.dtype);
    std::byte* to = static_cast<std::byte*>(call.to) + (offset * bytes);
    const std::byte* from = static_cast<const std::byte*>(source) + (range.begin * bytes);
    if (to != from) stream.run(detail::kernels::Copy{to, from, range.size() * bytes});
  }

  detail::ThreadJob& job_;
  typename B::Device& device_;
  Shared& shared_;
  int rank_;
  int generation_;  // tells apart groups that have the same first member
  int subgroups_ = 0;
  detail::StagedCalls staged_;
};

}  // namespace zeropar
