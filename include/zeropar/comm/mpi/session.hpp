#pragma once

// MPI's C++ bindings are gone from the standard, and would need a library of their own.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>
#include <unistd.h>
#include <cstdint>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "zeropar/comm/deadline.hpp"
#include "zeropar/comm/process/place.hpp"

namespace zeropar::detail {

inline std::string mpi_error_text(int status) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  return text.data();
}

/// One launch's use of MPI. Whoever calls MPI through it holds its mutex, and makes only calls that
/// do not wait for a peer.
///
/// MPI can start only once in a process, so the first launch starts it, unless the program has, and
/// it ends when the process exits. After a launch that failed, requests may be pending and peers
/// gone: MPI is then neither used again nor finalised, which could hang.
class MpiSession {
 public:
  enum Channel : int { letters, headers, data, groups, channels };

  MpiSession(const ProcessPlace& place, std::chrono::milliseconds deadline)
      : place_(place), deadline_(deadline) {
    require(!process().in_use.exchange(true),
            "MPI cannot serve this launch, because an earlier one has failed or is still running");
    if (process().world == MPI_COMM_NULL) connect();
    communicator_ = process().world;
    choose_tags(process().launches++);
  }

  /// On a copy of the caller's communicator, with no state shared with other sessions.
  MpiSession(MPI_Comm borrowed, std::chrono::milliseconds deadline) : deadline_(deadline) {
    int started = 0;
    int ended = 0;
    int threading = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (started != 0 && ended == 0) MPI_Query_thread(&threading);
    require(threading == MPI_THREAD_MULTIPLE,
            "attach: a rank calls MPI from threads of its own, so MPI must be running, started by "
            "MPI_Init_thread with MPI_THREAD_MULTIPLE");
    require(borrowed != MPI_COMM_NULL, "attach: the communicator is MPI_COMM_NULL");
    MPI_Comm_rank(borrowed, &place_.process);
    MPI_Comm_size(borrowed, &place_.size);

    // This is leaked if the peers never arrive, since MPI may still write to it.
    auto* agreed =
        new Agreed{MPI_COMM_NULL, std::chrono::steady_clock::now().time_since_epoch().count()};
    duplicate(borrowed, agreed->copy);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Ibcast(&agreed->time, 1, MPI_INT64_T, 0, agreed->copy, &request));
    finish(request);
    communicator_ = agreed->copy;
    choose_tags(agreed->time);
    delete agreed;
  }
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  /// Declares that the launch succeeded on every rank.
  void close() {
    free_teams();
    process().in_use = false;
  }

  /// Like `close`, for a session on the caller's communicator.
  void free_copy() {
    free_teams();
    MPI_Comm_free(&communicator_);
  }

  /// The communicator of a team of ranks. It is null until that team's first collective.
  MPI_Comm& of_team(std::uint64_t id) {
    return teams_.try_emplace(id, MPI_COMM_NULL).first->second;
  }
  std::chrono::milliseconds deadline() const { return deadline_; }

  MPI_Comm communicator() const { return communicator_; }
  const ProcessPlace& place() const { return place_; }
  int tag(Channel channel) const { return first_tag_ + channel; }
  std::mutex& mutex() { return mutex_; }

 private:
  enum class Phase : std::uint8_t { starting, running, ending, ended };

  struct Process {
    std::atomic<bool> in_use = false;
    std::atomic<Phase> phase = Phase::starting;  // of an MPI that is started here
    MPI_Comm world = MPI_COMM_NULL;              // a copy, apart from the program's own messages
    pid_t owner = 0;                             // a forked child has no thread to end it
    int launches = 0;
  };

  struct Agreed {
    MPI_Comm copy;
    std::int64_t time;
  };

  static Process& process() {
    static Process one;
    return one;
  }

  void free_teams() {
    for (auto& [id, team] : teams_) {
      if (team != MPI_COMM_NULL) MPI_Comm_free(&team);
    }
  }

  void connect() {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    require(ended == 0, "the processes cannot be connected, because MPI has been finalised");
    if (started == 0) start();

    int threading = 0;
    MPI_Query_thread(&threading);
    require(threading >= MPI_THREAD_SERIALIZED,
            "a rank calls MPI from several threads; start MPI with MPI_Init_thread and "
            "MPI_THREAD_SERIALIZED or more, or leave that to launch");
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(rank == place_.process && size == place_.size, "the launcher made this process ",
            place_.process, " of ", place_.size, ", but to MPI it is ", rank, " of ", size,
            "; use the launcher of the MPI that the program was built with");

    duplicate(MPI_COMM_WORLD, process().world);
  }

  void duplicate(MPI_Comm original, MPI_Comm& copy) const {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(original, &copy, &request));
    finish(request);
    MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
  }

  void finish(MPI_Request& request) const {
    await([&] {
      int done = 0;
      check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
      return done != 0;
    });
  }

  /// Each session has its own tags, because the previous session may have left unread messages.
  void choose_tags(std::int64_t ordinal) {
    constexpr int tags_of_any_mpi = 32767;
    first_tag_ = static_cast<int>(ordinal % (tags_of_any_mpi / channels)) * channels;
  }

  /// MPI_Init waits for every process without a time limit, so it runs on a thread that can be
  /// abandoned. MPI requires the same thread to finalise it.
  void start() {
    std::thread([] {
      int provided = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
      enter(Phase::running);
      process().phase.wait(Phase::running);
      int ended = 0;
      MPI_Finalized(&ended);
      if (ended == 0) MPI_Finalize();
      enter(Phase::ended);
    }).detach();
    await([] { return process().phase == Phase::running; });
    process().owner = getpid();
    std::atexit([] {
      if (process().in_use || process().owner != getpid()) return;
      enter(Phase::ending);
      process().phase.wait(Phase::ending);
    });
  }

  static void enter(Phase phase) {
    process().phase = phase;
    process().phase.notify_all();
  }

  static void check(int status) {
    if (status != MPI_SUCCESS) fail("MPI failed to start: ", mpi_error_text(status));
  }

  template <class Done>
  void await(const Done& done) const {
    for (Deadline limit(deadline_); !done();) {
      require(!limit.expired(), "process ", place_.process, " waited ", deadline_.count(),
              " ms for all ", place_.size, " processes to start MPI");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  ProcessPlace place_{};
  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::map<std::uint64_t, MPI_Comm> teams_;
  std::chrono::milliseconds deadline_;
  int first_tag_ = 0;
  std::mutex mutex_;
};

}  // namespace zeropar::detail
