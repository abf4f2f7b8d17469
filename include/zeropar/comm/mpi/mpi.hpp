#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "zeropar/comm/mpi/requests.hpp"
#include "zeropar/comm/staged_calls.hpp"

namespace zeropar {

/// Collectives between processes, for a back end whose memory is the host's.
///
/// They are made of MPI's non-blocking sends and receives, because its collectives cannot be
/// abandoned, do not fix the order of a sum, and would round bf16 at every hop. Ranks first compare
/// their calls, so no data moves unless they agree. Sums run in fp32 and in rank order, so every
/// rank and every run gets the same bits, which are also those of `Threads`.
template <Backend B>
class Mpi final : public Communicator<B> {
 public:
  /// The job's communicator.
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

  /// It needs no word from the others: a header tells which group its data is for.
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
    Shared(detail::MpiSession& session, detail::Monitor& watcher)
        : monitor(watcher), requests(session, watcher) {}

    detail::Monitor& monitor;
    detail::MpiRequests requests;
    std::vector<detail::Operation> headers;
    std::vector<Stage> stages;
    std::vector<std::byte> summands;
  };

  /// Up to this many bytes for all ranks together, an all-reduce saves a round by summing it all on
  /// every rank.
  static constexpr Index small_bytes = Index{1} << 14;

  Mpi(std::shared_ptr<Shared> shared, detail::Team& team)
      : shared_(std::move(shared)), requests_(shared_->requests), team_(team) {}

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

  /// Each send and receive moves its data as soon as its own peer has come.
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
    require_agreement(call);
    const Index n = call.count;
    const auto nth = [n](int member) { return Range{member * n, (member + 1) * n}; };
    const auto whole = [n](int /*member*/) { return Range{0, n}; };
    const auto piece = [&](int member) { return share_of(n, size(), member); };
    if (call.kind == Kind::all_gather) {
      exchange(call, input(call, 0), whole, nth, stream);
    } else if (call.kind == Kind::all_to_all) {
      exchange(call, input(call, 0), nth, nth, stream);
    } else if (call.kind == Kind::reduce_scatter) {
      reduce(call, nth, 0, n, stream);
    } else if (bytes(call, n) * size() <= small_bytes) {
      reduce(call, whole, 0, n, stream);
    } else {
      const Range mine = piece(rank());
      reduce(call, piece, mine.begin, detail::ceil_div(n, size()), stream);
      exchange(call, output(call, 0), [&](int) { return mine; }, piece, stream);
    }
  }

  /// Starting with the next rank, so that not all turn to the same one at once.
  template <class Visit>
  void for_peers(const Visit& visit) const {
    for (int step = 1; step < size(); ++step) visit((rank() + step) % size());
  }

  void require_agreement(const Collective& call) {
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

  /// Member `m` gets the elements `sent(m)` of `source`, and fills `received(m)` of the output.
  template <class Sent, class Received>
  void exchange(const Collective& call, const std::byte* source, const Sent& sent,
                const Received& received, Stream& stream) {
    const auto from = [&](int m) { return source + bytes(call, sent(m).begin); };
    const auto to = [&](int m) { return output(call, received(m).begin); };
    for_peers([&](int m) { requests_.receive(team_[m], to(m), bytes(call, received(m).size())); });
    for_peers([&](int m) { requests_.send(team_[m], from(m), bytes(call, sent(m).size())); });
    if (to(rank()) != from(rank())) {
      stream.run(detail::kernels::Copy{to(rank()), from(rank()), bytes(call, sent(rank()).size())});
    }
    requests_.wait();
  }

  /// Member `m` sums everyone's elements `part(m)`, of which none has more than `longest`. This
  /// rank's go to `offset` in the output. It works in rounds, to bound the working memory.
  template <class Part>
  void reduce(const Collective& call, const Part& part, Index offset, Index longest,
              Stream& stream) {
    constexpr Index budget = detail::MpiRequests::max_message_bytes;
    const Index round = std::min(longest, std::max(budget / bytes(call, size()), Index{4096}));
    std::vector<std::byte>& summands = shared_->summands;
    summands.resize(std::max(summands.size(), detail::to_size(bytes(call, round * size()))));
    const auto slot = [&](int m) { return summands.data() + bytes(call, m * round); };
    for (Index done = 0; done < longest; done += round) {
      const auto from = [&](int m) {
        return input(call, std::min(part(m).begin + done, part(m).end));
      };
      const auto count = [&](int m) { return std::clamp(part(m).size() - done, Index{0}, round); };
      for_peers([&](int m) { requests_.receive(team_[m], slot(m), bytes(call, count(rank()))); });
      for_peers([&](int m) { requests_.send(team_[m], from(m), bytes(call, count(m))); });
      requests_.wait();
      if (count(rank()) == 0) continue;
      const auto summand = [&](int m) { return m == rank() ? from(m) : slot(m); };
      sum(call.dtype, output(call, offset + done), summand, count(rank()), stream);
    }
  }

  template <class Summand>
  void sum(DType dtype, std::byte* to, const Summand& summand, Index count, Stream& stream) const {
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
    detail::visit_dtype(dtype, [&]<class T>(T) {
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
  detail::StagedCalls staged_;
};

}  // namespace zeropar
