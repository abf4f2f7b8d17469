#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "zeropar/comm/mpi/requests.hpp"
#include "zeropar/comm/staged_calls.hpp"

namespace zeropar {

/// Implements collectives between processes with MPI, for a back end that computes in host memory.
///
/// MPI's non-blocking collectives move the data. Its reductions are not used, because they do not
/// fix the order of a sum, and would round bf16 at every hop. Instead, each rank receives the
/// summands of its part, and adds them in fp32 in rank order. Results are then bit-identical across
/// ranks and runs, and equal to those of `Threads`. The ranks first compare their calls, and write
/// no result unless they agree.
template <Backend B>
class Mpi final : public Communicator<B> {
 public:
  /// Constructs the communicator of the whole job.
  Mpi(detail::MpiSession& session, detail::Monitor& monitor)
      : Mpi(std::make_shared<Shared>(session, monitor), monitor.journal().everyone()) {}

  int size() const override { return team_.size(); }
  int rank() const override { return team_.index; }

  void run(std::span<const Collective> calls, typename B::Stream& stream) override {
    if (detail::are_transfers(calls, rank(), size())) {
      staged_.compose(calls, stream, [this](auto group, Stream& /*inner*/) {
        supervised(group, [&] { transfer(group); });
      });
      return;
    }
    for (const Collective& call : calls) {
      stream.compose([this, call](Stream& inner) {
        supervised({&call, 1}, [&] { collective(call, inner); });
      });
    }
  }

  /// This does not communicate. The subgroup connects at its first collective.
  std::unique_ptr<Communicator<B>> subgroup(std::span<const int> members) override {
    return std::unique_ptr<Mpi>(new Mpi(shared_, shared_->monitor.journal().split(team_, members)));
  }

  void abort(const std::exception_ptr& cause) noexcept override { shared_->monitor.abort(cause); }

  std::string describe(bool /*groups_overlap*/) const override { return "MPI"; }

  const char* why_not_capturable() const override {
    return "MPI runs on the host, which a graph cannot record";
  }

 private:
  using Kind = Collective::Kind;
  using Stream = typename B::Stream;

  enum class Stage : std::uint8_t { announced, met, moving };

  /// What a rank's communicators share, since they take turns.
  struct Shared {
    Shared(detail::MpiSession& own, detail::Monitor& watcher)
        : session(own), monitor(watcher), requests(own, watcher) {}

    detail::MpiSession& session;
    detail::Monitor& monitor;
    detail::MpiRequests requests;
    std::vector<detail::Operation> headers;
    std::vector<Stage> stages;
  };

  /// Up to this many bytes for all ranks together, an all-reduce saves a round by summing it all on
  /// every rank.
  static constexpr Index small_bytes = Index{1} << 14;
  static constexpr Index longest = detail::MpiRequests::max_message_bytes;

  Mpi(std::shared_ptr<Shared> shared, detail::Team& team)
      : shared_(std::move(shared)),
        requests_(shared_->requests),
        team_(team),
        communicator_(shared_->session.of_team(team.id)) {}

  template <class Work>
  void supervised(std::span<const Collective> calls, const Work& work) {
    detail::Monitor& monitor = shared_->monitor;
    try {
      monitor.job().rethrow();
      const std::uint64_t launch = monitor.journal().issue(team_, calls);
      work();
      monitor.journal().finish(launch);
    } catch (...) {
      // The buffers may be freed next, so nothing may call MPI after this.
      requests_.abandon();
      monitor.abort(std::current_exception());
      throw;
    }
  }

  /// Each send and receive moves its data as soon as its own peer is ready.
  void transfer(std::span<const Collective> calls) {
    std::vector<detail::Operation>& headers = shared_->headers;
    std::vector<Stage>& stages = shared_->stages;
    headers.resize(calls.size());
    stages.assign(calls.size(), Stage::announced);
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].kind == Kind::send) {
        headers[i] = detail::Operation::of(team_, calls[i]);
        requests_.announce(team_[calls[i].peer], headers[i], true);
      } else {
        requests_.expect(team_[calls[i].peer], headers[i]);
      }
    }
    requests_.wait([&](std::size_t met) {
      if (met >= calls.size()) return;
      stages[met] = Stage::met;
      // Data matches in order too, so none may overtake an earlier message of the same route.
      for (std::size_t i = 0; i < calls.size(); ++i) {
        if (calls[i].peer != calls[met].peer || calls[i].kind != calls[met].kind) continue;
        if (stages[i] == Stage::announced) return;
        if (std::exchange(stages[i], Stage::moving) == Stage::met) move(calls[i], headers[i]);
      }
    });
  }

  void move(const Collective& call, const detail::Operation& header) {
    const int peer = team_[call.peer];
    if (call.kind == Kind::send)
      return requests_.send(peer, input(call, 0), bytes(call, call.count));
    detail::require_same(team_[rank()], detail::Operation::of(team_, call), peer, header);
    requests_.receive(peer, output(call, 0), bytes(call, call.count));
  }

  void collective(const Collective& call, Stream& stream) {
    const Index n = call.count;
    if (const std::byte* all = agree_on(call)) {
      if (call.kind == Kind::all_reduce) return sum(call, output(call, 0), all, n, stream);
      std::copy_n(all, bytes(call, n * size()), output(call, 0));
    } else if (call.kind == Kind::all_gather) {
      gather(call, output(call, 0), input(call, 0), n, stream);
    } else if (call.kind == Kind::all_to_all) {
      const Index pitch = bytes(call, n);
      stream.run(detail::kernels::Copy{output(call, rank() * n), input(call, rank() * n), pitch});
      in_rounds(pitch, most_per_member(), [&](Index done, Index part) {
        requests_.trade(team_, communicator_, output(call, 0) + done, pitch, input(call, 0) + done,
                        pitch, part);
      });
    } else if (call.kind == Kind::reduce_scatter) {
      reduce(call, output(call, 0), n, stream);
    } else {
      const Index share = bytes(call, n) * size() <= small_bytes ? 0 : n / size();
      std::byte* mine = output(call, rank() * share);
      reduce(call, mine, share, stream);
      gather(call, output(call, 0), mine, share, stream);
      reduce_everywhere(call, share * size(), stream);
    }
  }

  /// Visits the peers starting with the next rank, so that not all ranks address the same one at
  /// once.
  template <class Visit>
  void for_peers(const Visit& visit) const {
    for (int step = 1; step < size(); ++step) visit((rank() + step) % size());
  }

  /// The members merge envelopes of one size, whatever their calls, in a time that grows with the
  /// logarithm of their number. Each puts in its call's fingerprint and the complement, which share
  /// no bit unless the calls differ. A short gather or all-reduce sends its input along, and this
  /// then returns all members' inputs.
  const std::byte* agree_on(const Collective& call) {
    if (communicator_ == MPI_COMM_NULL) {
      compare_headers(call);
      requests_.connect(team_, communicator_);
    }
    const std::uint64_t fingerprint = detail::Operation::of(team_, call).fingerprint;
    std::array marks{fingerprint, ~fingerprint};
    const Index room = std::min<Index>(Index{256} * size(), small_bytes),
                own = bytes(call, call.count);
    const bool fits =
        (call.kind == Kind::all_gather || call.kind == Kind::all_reduce) && own * size() <= room;
    std::byte* envelope = requests_.blank_envelope(room + bytes_of<decltype(marks)>);
    std::memcpy(envelope + room, marks.data(), sizeof marks);
    if (fits) std::copy_n(input(call, 0), own, envelope + (rank() * own));
    requests_.merge(communicator_);
    std::memcpy(marks.data(), envelope + room, sizeof marks);
    if ((marks[0] & marks[1]) != 0) compare_headers(call);
    return fits ? envelope : nullptr;
  }

  /// Each member writes to every other, and so can name the calls that differ.
  void compare_headers(const Collective& call) {
    std::vector<detail::Operation>& headers = shared_->headers;
    headers.resize(detail::to_size(size()));
    const detail::Operation& mine = headers.back() = detail::Operation::of(team_, call);
    std::size_t next = 0;
    for_peers([&](int m) { requests_.expect(team_[m], headers[next++]); });
    for_peers([&](int m) { requests_.announce(team_[m], mine, false); });
    requests_.wait([&](std::size_t i) {
      if (i >= next) return;
      const int peer = team_[(rank() + 1 + static_cast<int>(i)) % size()];
      detail::require_same(team_[rank()], mine, peer, headers[i]);
    });
  }

  Index most_per_member() const { return std::max(longest / size(), small_bytes); }

  template <class Round>
  static void in_rounds(Index total, Index most, const Round& round) {
    for (Index done = 0; done < total; done += most) round(done, std::min(most, total - done));
  }

  void gather(const Collective& call, std::byte* all, const std::byte* mine, Index count,
              Stream& stream) {
    const Index pitch = bytes(call, count);
    std::byte* place = all + (rank() * pitch);
    if (place != mine && count > 0) stream.run(detail::kernels::Copy{place, mine, pitch});
    in_rounds(pitch, longest, [&](Index done, Index part) {
      requests_.gather(communicator_, all + done, part, pitch);
    });
  }

  /// Member m sums everyone's m-th run of `count` elements. Rounds bound the working memory.
  void reduce(const Collective& call, std::byte* to, Index count, Stream& stream) {
    in_rounds(count, most_per_member() / size_of(call.dtype), [&](Index done, Index part) {
      const Index pitch = bytes(call, part);
      std::byte* summands = requests_.room_for_summands(pitch * size());
      requests_.trade(team_, communicator_, summands, pitch, input(call, done), bytes(call, count),
                      pitch);
      sum(call, to + bytes(call, done), summands, part, stream,
          input(call, (rank() * count) + done));
    });
  }

  /// Every member sums the elements from `first` on.
  void reduce_everywhere(const Collective& call, Index first, Stream& stream) {
    const Index count = call.count - first;
    if (count == 0) return;
    std::byte* summands = requests_.room_for_summands(bytes(call, count * size()));
    gather(call, summands, input(call, first), count, stream);
    sum(call, output(call, first), summands, count, stream);
  }

  /// `summands` is [members, count]. This member's may lie elsewhere, at `own`.
  void sum(const Collective& call, std::byte* to, const std::byte* summands, Index count,
           Stream& stream, const std::byte* own = nullptr) const {
    const auto summand = [&](int m) {
      return m == rank() && own != nullptr ? own : summands + bytes(call, m * count);
    };
    const auto in_a_loop = [&]<class T>(T* sums) {
      for (Index i = 0; i < count; ++i) {
        const auto term = [&](int m) {
          return to_float(reinterpret_cast<const T*>(summand(m))[i]);
        };
        float total = term(0);
        for (int m = 1; m < size(); ++m) total += term(m);
        sums[i] = from_float<T>(total);
      }
    };
    // The kernel takes a limited number of summands.
    detail::visit_dtype(call.dtype, [&]<class T>(T) {
      if (size() > detail::kernels::max_summands) return in_a_loop(reinterpret_cast<T*>(to));
      detail::kernels::AddMany<T> kernel{reinterpret_cast<T*>(to), {}, size(), count};
      for (int m = 0; m < size(); ++m) kernel.x[m] = reinterpret_cast<const T*>(summand(m));
      stream.run(kernel);
    });
  }

  static Index bytes(const Collective& call, Index count) { return count * size_of(call.dtype); }
  static const std::byte* input(const Collective& call, Index first) {
    return static_cast<const std::byte*>(call.from) + bytes(call, first);
  }
  static std::byte* output(const Collective& call, Index first) {
    return static_cast<std::byte*>(call.to) + bytes(call, first);
  }

  std::shared_ptr<Shared> shared_;
  detail::MpiRequests& requests_;
  detail::Team& team_;
  MPI_Comm& communicator_;
  detail::StagedCalls staged_;
};

}  // namespace zeropar
