#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "zeropar/comm/nccl_aborts.hpp"
#include "zeropar/comm/nccl_launches.hpp"
#include "zeropar/comm/nccl_version.hpp"
#include "zeropar/comm/thread_job.hpp"

namespace zeropar::detail {

/// A thread that enforces one rank's deadline.
///
/// Behind a stuck collective the launch queue fills up, and the rank's thread blocks in the driver.
/// Any other thread that calls CUDA may then block too. So this thread never calls CUDA or NCCL,
/// and never takes a lock that is held across such a call. It only reads what the others publish.
class NcclTimekeeper {
 public:
  struct Watched {
    ThreadJob& job;
    const BlockingCall& call;
    const NcclLaunches& launches;
    const NcclAborts& aborts;
  };

  using Abort = std::function<void(const std::exception_ptr&)>;

  /// It calls `abort` once the job has failed. With `ends_process`, a rank that is still stuck some
  /// time after that ends the process.
  NcclTimekeeper(const Watched& watched, int rank, std::chrono::milliseconds deadline,
                 std::chrono::milliseconds margin, bool ends_process, Abort abort)
      : watched_(watched),
        rank_(rank),
        deadline_(deadline + margin),
        grace_(std::clamp<std::chrono::milliseconds>(deadline, std::chrono::seconds(10),
                                                     std::chrono::minutes(1))),
        ends_process_(ends_process),
        abort_(std::move(abort)),
        thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

 private:
  static constexpr std::chrono::milliseconds period{20};

  void patrol(const std::stop_token& stop) const {
    try {
      keep_deadline(stop);
    } catch (...) {
      abort_(std::current_exception());
      if (ends_process_) await_release(stop);
    }
  }

  void keep_deadline(const std::stop_token& stop) const {
    Standstill launch(deadline_);
    Standstill call(deadline_);
    Standstill polls(deadline_ / 2);
    for (; !stop.stop_requested(); std::this_thread::sleep_for(period)) {
      watched_.job.rethrow();
      const bool unsure = polls.expired(watched_.launches.polls());
      if (launch.expired(watched_.launches.oldest())) miss(watched_.launches.oldest_name(), unsure);
      if (call.expired(watched_.call.number())) miss(watched_.call.name(), unsure);
    }
  }

  /// Reports a missed deadline. `unsure` means that the observer's queries block, so the GPU may
  /// have advanced unnoticed.
  [[noreturn]] void miss(const std::string& what, bool unsure) const {
    fail("rank ", rank_, " did not get through ", what, " within ", deadline_.count(),
         " ms; a peer has died, stalled or issued a different collective",
         version_.reports_network_errors()
             ? ""
             : concat(", or the network has failed, which ", version_.name(), " does not report"),
         unsure ? "; the driver answers no queries, so another collective may be the stuck one"
                : "");
  }

  void await_release(const std::stop_token& stop) const {
    Standstill abort(grace_);
    Standstill launch(grace_);
    Standstill call(grace_);
    for (; !stop.stop_requested(); std::this_thread::sleep_for(period)) {
      if (abort.expired(watched_.aborts.running() ? Standstill::Place(0) : std::nullopt)) {
        end_process("ncclCommAbort did not return",
                    version_.abort_can_hang()
                        ? concat(version_.name(), " is known to hang there, so use 2.26 or newer")
                        : "");
      }
      if (watched_.aborts.running()) continue;
      if (launch.expired(watched_.launches.oldest()))
        end_process("the abort did not end " + watched_.launches.oldest_name());
      if (call.expired(watched_.call.number()))
        end_process("the abort did not end " + watched_.call.name());
    }
  }

  [[noreturn]] void end_process(const std::string& symptom, const std::string& cure = {}) const {
    end_failed_process(watched_.job,
                       concat("rank ", rank_, " ends its process, because ", symptom, " within ",
                              grace_.count(), " ms", cure.empty() ? "" : "; ", cure));
  }

  Watched watched_;
  NcclVersion version_;
  int rank_;
  std::chrono::milliseconds deadline_, grace_;
  bool ends_process_;
  Abort abort_;
  std::jthread thread_;  // last: it starts at once
};

}  // namespace zeropar::detail
