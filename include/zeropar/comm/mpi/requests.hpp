#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "zeropar/comm/mpi/session.hpp"
#include "zeropar/comm/process/monitor.hpp"

namespace zeropar::detail {

/// The MPI messages that one rank has in flight. It is used by one thread at a time.
class MpiRequests {
 public:
  /// Longer data is cut up, which keeps every count within an `int`.
  static constexpr Index max_message_bytes = Index{1} << 22;

  MpiRequests(MpiSession& session, Monitor& monitor)
      : session_(session),
        monitor_(monitor),
        spin_(monitor.roster()[monitor.rank()].cores > 0 ? 100 : 0) {}

  // The next two send and receive headers. Requests are numbered from 0 in the order of these
  // calls, and `wait` reports their completion by that number.

  /// Sends a header. If it is `confirmed`, the send does not complete before its receive has begun.
  void announce(int rank, const Operation& operation, bool confirmed) {
    start(confirmed ? MPI_Issend : MPI_Isend, &operation, sizeof operation, rank,
          MpiSession::headers, false);
  }
  void expect(int rank, Operation& operation) {
    start(MPI_Irecv, &operation, sizeof operation, rank, MpiSession::headers, true);
  }

  void send(int rank, const std::byte* from, Index bytes) {
    start(MPI_Isend, from, bytes, rank, MpiSession::data, false);
  }
  void receive(int rank, std::byte* to, Index bytes) {
    start(MPI_Irecv, to, bytes, rank, MpiSession::data, true);
  }

  // The following collectives wait for their own completion. Member m's `bytes` lie at m * `pitch`,
  // and are at most `max_message_bytes`.

  std::byte* room_for_summands(Index bytes) {
    lent_->summands.resize(std::max(lent_->summands.size(), to_size(bytes)));
    return lent_->summands.data();
  }

  /// Memory for `merge`, filled with zeros.
  std::byte* blank_envelope(Index bytes) {
    lent_->envelope.assign(to_size(bytes) / sizeof(std::uint64_t), 0);
    return reinterpret_cast<std::byte*>(lent_->envelope.data());
  }

  /// Replaces the envelope with the bitwise OR of all members' envelopes. MPI does that along a
  /// tree.
  void merge(MPI_Comm team) {
    collective([&](MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, lent_->envelope.data(),
                            static_cast<int>(lent_->envelope.size()), MPI_UINT64_T, MPI_BOR, team,
                            request);
    });
  }

  /// Runs an in-place all-gather: this member's part must already be in `all`.
  void gather(MPI_Comm team, std::byte* all, Index bytes, Index pitch) {
    collective([&](MPI_Request* request) {
      const Parts parts(bytes, pitch);
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, parts.count, parts.type, team,
                            request);
    });
  }

  /// An all-to-all that leaves out this member's own part.
  void trade(const Team& team, MPI_Comm among, std::byte* to, Index to_pitch, const std::byte* from,
             Index from_pitch, Index bytes) {
    collective([&](MPI_Request* request) {
      const Parts sent(bytes, from_pitch), received(bytes, to_pitch);
      const Index n = team.size();
      lent_->places.resize(to_size(4 * n));
      int* const places = lent_->places.data();  // the counts and starts of each side
      for (int m = 0; m < n; ++m) {
        for (int* side = places; const Parts* parts : {&sent, &received}) {
          side[m] = m == team.index ? 0 : parts->count;
          side[n + m] = m * parts->count;
          side += 2 * n;
        }
      }
      return MPI_Ialltoallv(from, places, places + n, sent.type, to, places + (2 * n),
                            places + (3 * n), received.type, among, request);
    });
  }

  /// Creates a team's communicator. MPI has only a blocking call for this, so the caller must know
  /// that every member is about to make it. If one dies just then, the others can only end their
  /// processes.
  void connect(const Team& team, MPI_Comm& made) {
    std::vector<int> processes;
    processes.reserve(team.members.size());
    for (const int rank : team.members) processes.push_back(monitor_.roster()[rank].process);
    const std::jthread guard([this](const std::stop_token& connected) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any never;
      for (Deadline limit(session_.deadline()); !limit.expired();) {
        never.wait_for(lock, connected, std::chrono::milliseconds(20), [] { return false; });
        if (connected.stop_requested()) return;
      }
      monitor_.job().fail(std::make_exception_ptr(Error(
          concat("rank ", monitor_.rank(), " could not connect a group within the deadline"))));
      end_failed_process(monitor_.job(), "the process ends, because MPI cannot give that up");
    });
    locked([&] {
      MPI_Group all = MPI_GROUP_NULL, part = MPI_GROUP_NULL;
      MPI_Comm_group(session_.communicator(), &all);
      MPI_Group_incl(all, team.size(), processes.data(), &part);
      const int status = MPI_Comm_create_group(session_.communicator(), part,
                                               session_.tag(MpiSession::groups), &made);
      MPI_Group_free(&part);
      MPI_Group_free(&all);
      return status == MPI_SUCCESS ? MPI_Comm_set_errhandler(made, MPI_ERRORS_RETURN) : status;
    });
  }

  /// Polls until all have ended, or the job fails. `ended(number)` may start more.
  template <class Ended>
  void wait(const Ended& ended) {
    Clock::time_point last_news = Clock::now();
    for (int count = 0; (count = test()) != MPI_UNDEFINED;) {
      for (int i = 0; i < count; ++i) ended(to_size(indices_[to_size(i)]));
      if (count > 0) {
        last_news = Clock::now();
      } else {
        monitor_.job().rethrow();
        pause(Clock::now() - last_news);
      }
    }
    requests_.clear();
    receiving_.clear();
  }
  void wait() {
    wait([](std::size_t) {});
  }

  /// Gives up all requests after a failure. MPI cannot cancel a send or a collective, but moves no
  /// data unless it is called again. A program that uses MPI itself may call it again, so the
  /// working memory of a pending collective is never freed.
  void abandon() noexcept {
    const std::lock_guard lock(session_.mutex());
    if (!requests_.empty()) std::ignore = lent_.release();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (receiving_[i] && requests_[i] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[i]);
    }
    requests_.clear();
    receiving_.clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Working memory that MPI uses during a collective.
  struct Lent {
    std::vector<std::uint64_t> envelope;
    std::vector<int> places;
    std::vector<std::byte> summands;
  };

  /// One member's part as MPI's count and type. A type may be freed while a request uses it.
  struct Parts {
    Parts(Index bytes, Index pitch) : count(static_cast<int>(bytes)) {
      if (pitch == bytes) return;
      MPI_Datatype dense = MPI_DATATYPE_NULL;
      MPI_Type_contiguous(std::exchange(count, 1), MPI_BYTE, &dense);
      MPI_Type_create_resized(dense, 0, pitch, &type);
      MPI_Type_commit(&type);
      MPI_Type_free(&dense);
    }
    Parts(const Parts&) = delete;
    Parts& operator=(const Parts&) = delete;
    ~Parts() {
      if (type != MPI_BYTE) MPI_Type_free(&type);
    }

    int count;
    MPI_Datatype type = MPI_BYTE;
  };

  template <class Start>
  void collective(const Start& begin) {
    receiving_.push_back(false);
    MPI_Request& request = requests_.emplace_back(MPI_REQUEST_NULL);
    locked([&] { return begin(&request); });
    wait();
  }

  template <class Call, class Byte>
  void start(Call call, Byte* data, Index bytes, int rank, MpiSession::Channel channel,
             bool receives) {
    using Raw = std::conditional_t<std::is_const_v<Byte>, const std::byte, std::byte>;
    for (Index first = 0; first < bytes; first += max_message_bytes) {
      receiving_.push_back(receives);
      MPI_Request& request = requests_.emplace_back(MPI_REQUEST_NULL);
      locked([&] {
        return call(reinterpret_cast<Raw*>(data) + first,
                    static_cast<int>(std::min(max_message_bytes, bytes - first)), MPI_BYTE,
                    monitor_.roster()[rank].process, session_.tag(channel), session_.communicator(),
                    &request);
      });
    }
  }

  int test() {
    int count = MPI_UNDEFINED;
    if (requests_.empty()) return count;
    indices_.resize(requests_.size());
    locked([&] {
      return MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                          indices_.data(), MPI_STATUSES_IGNORE);
    });
    return count;
  }

  template <class Call>
  void locked(const Call& call) {
    std::unique_lock lock(session_.mutex());
    const int status = call();
    lock.unlock();
    if (status == MPI_SUCCESS) return;
    monitor_.investigate(
        concat("rank ", monitor_.rank(), ": MPI failed: ", mpi_error_text(status)));
  }

  /// A rank with a core of its own spins for a moment. Beyond that it sleeps for a sixteenth of the
  /// wait so far, which leaves the core to a late peer or to the compute stream.
  void pause(Clock::duration waited) const {
    if (waited < spin_) return;
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        waited / 16, std::chrono::microseconds(1), std::chrono::milliseconds(1)));
  }

  MpiSession& session_;
  Monitor& monitor_;
  std::chrono::microseconds spin_;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  std::vector<MPI_Request> requests_;
  std::vector<bool> receiving_;
  std::vector<int> indices_;
};

}  // namespace zeropar::detail
