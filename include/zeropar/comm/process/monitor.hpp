#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/comm/process/audit.hpp"
#include "zeropar/comm/process/census.hpp"
#include "zeropar/comm/thread_job.hpp"

namespace zeropar::detail {

/// Keeps a job of processes from hanging. In each process a thread reads the rank's journal and
/// exchanges messages with the others, so it answers even while the rank is stalled.
///
/// - A failure is forwarded to every rank, by enough routes to get around dead ones.
/// - A rank that has waited a moment, or has returned, tells rank 0, which looks for deadlocks.
/// - A rank that has waited past the deadline asks all ranks for their status (a liveness check,
///   `roll_call`), and follows the waits to their cause.
/// - No rank leaves until all have returned, so a launch succeeds everywhere or nowhere.
class Monitor {
 public:
  using Milliseconds = std::chrono::milliseconds;

  /// `audits` is for a transport that does not compare calls itself.
  Monitor(Post& post, Roster roster, int process, Milliseconds deadline, bool audits)
      : post_(post),
        roster_(std::move(roster)),
        rank_(roster_.rank_of(process)),
        deadline_(deadline),
        job_(1, deadline),
        journal_(rank_, roster_.size()),
        audits_(audits),
        thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

  int rank() const { return rank_; }
  const Roster& roster() const { return roster_; }
  Journal& journal() { return journal_; }

  /// Holds the first error, whether of this process or of another.
  ThreadJob& job() { return job_; }

  /// Returns how long the diagnosis of a timeout can take after the deadline.
  Milliseconds patience() const { return (4 * answer_time_) + turn_of(roster_.size()); }

  /// Fails the job, and waits until the others have been told and messaging has stopped.
  void abort(const std::exception_ptr& cause) noexcept {
    job_.fail(cause);
    await_end(patience());
  }

  /// Fails the job for an error of the transport, which a peer's death may have caused.
  [[noreturn]] void investigate(const std::string& symptom) {
    {
      const std::lock_guard lock(mutex_);
      if (requests_.symptom.empty()) requests_.symptom = symptom;
    }
    await_end(patience());
    job_.rethrow();
    fail(symptom);
  }

  /// For a rank that has returned and whose streams are idle: waits for the others to do so too.
  void part() {
    journal_.finish(std::numeric_limits<std::uint64_t>::max());
    std::unique_lock lock(mutex_);
    requests_.returned = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return ended_; });
    job_.rethrow();
  }

 private:
  using Clock = std::chrono::steady_clock;

  enum class Topic : std::uint8_t { failure, audit, waiting, farewell, dismissal, roll_call, here };

  /// What the rank's threads want of this one.
  struct Requests {
    bool returned = false;
    std::string symptom;
  };

  static constexpr Milliseconds tick{20};

  void await_end(Milliseconds limit) {
    std::unique_lock lock(mutex_);
    changed_.notify_all();
    changed_.wait_for(lock, limit, [&] { return ended_; });
  }

  void patrol(const std::stop_token& stop) {
    try {
      while (!dismissed_) {
        const Requests requests = await_requests();
        job_.rethrow();
        if (stop.stop_requested()) break;
        follow_rank(requests);
        if (Clock::now() >= next_mail_) exchange_mail();
        if (!dismissed_) keep_deadline();
      }
    } catch (const std::exception& error) {
      job_.fail(std::current_exception());
      spread_failure(error.what());
    } catch (...) {
      spread_failure("an exception that is no std::exception");
    }
    for (Deadline limit(Milliseconds(1000)); !post_.poll() && !limit.expired();) {
      std::this_thread::sleep_for(post_.period() / 20);
    }
    const std::lock_guard lock(mutex_);
    ended_ = true;
    changed_.notify_all();
  }

  Requests await_requests() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, tick);
    return requests_;
  }

  void follow_rank(const Requests& requests) {
    const std::uint64_t finished = journal_.take(entries_);
    if (audits_) {
      for (const Journal::Entry& entry : entries_) audit_.add(entry);
    }
    const bool moved = progress_.advance(entries_, finished);
    if (symptom_.empty() && !requests.symptom.empty()) {
      symptom_ = requests.symptom;
      limit_ = Deadline(turn_of(rank_));
    }
    if (requests.returned && !returned_) {
      returned_ = true;
      restart_timers();
      send_status(0, Letter::of(Topic::farewell, audit_.balance()));
    } else if (moved && symptom_.empty()) {
      restart_timers();
    }
    if (progress_.waiting() && moment_ && moment_->expired()) {
      moment_.reset();
      send_status(0, Letter::of(Topic::waiting));
    }
  }

  void restart_timers() {
    moment_.emplace(std::max(Milliseconds(250), post_.period()));
    limit_ = Deadline(deadline_ + turn_of(rank_));
    roll_.reset();
    deferred_ = false;
  }

  /// Ranks reach a deadline together. Higher ranks act later, so that few start a liveness check.
  Milliseconds turn_of(int rank) const {
    return 3 * post_.period() * static_cast<int>(std::bit_width(static_cast<unsigned>(rank)));
  }

  void exchange_mail() {
    next_mail_ = Clock::now() + post_.period() - (tick / 2);
    audit_.send_news(
        [&](int rank, const Letter& news) { send(rank, Letter::of(Topic::audit, news.bytes())); });
    post_.poll();
    for (; !post_.inbox.empty(); post_.inbox.pop_front()) {
      read(roster_.rank_of(post_.inbox.front().from), post_.inbox.front().letter);
    }
    reports_.require_no_deadlock();
    if (farewells_ < roster_.size()) return;
    if (balance_ == 0) {
      for (int rank = 1; rank < roster_.size(); ++rank) send(rank, Letter::of(Topic::dismissal));
      dismissed_ = true;
    } else {
      // If the calls differed in content rather than in number, the audit will soon name them.
      if (!last_word_) last_word_.emplace(answer_time_);
      require(!last_word_->expired(),
              "all ranks have returned, but one issued a call that its peer never did");
    }
  }

  void read(int from, Letter& letter) {
    switch (letter.get<Topic>()) {
      case Topic::failure: notice_ = letter.get<std::string>(); fail(notice_);
      case Topic::audit: return audit_.read_news(from, Letter(letter.get<std::string>()));
      case Topic::farewell:
        ++farewells_;
        balance_ += letter.get<std::uint64_t>();
        [[fallthrough]];
      case Topic::waiting: return reports_.add(from, Status::read(letter));
      case Topic::dismissal: dismissed_ = true; return;
      case Topic::roll_call: return answer_roll_call(from, letter.get<bool>());
      case Topic::here:
        if (roll_) roll_->answers.add(from, Status::read(letter));
    }
  }

  void answer_roll_call(int caller, bool is_in_trouble) {
    send_status(caller, Letter::of(Topic::here));
    if (roll_) return;
    if (returned_) {
      restart_timers();
    } else if (is_in_trouble && !std::exchange(deferred_, true)) {
      hold_.emplace(2 * answer_time_);  // the other rank's diagnosis will serve for this one too
    }
  }

  void keep_deadline() {
    if (roll_) {
      if (roll_->answers.complete() || roll_->limit.expired()) conclude();
      return;
    }
    if (hold_ && hold_->expired()) hold_.reset();
    const bool watched = progress_.waiting() || returned_ || !symptom_.empty();
    if (!watched || !limit_.expired() || hold_) return;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (rank != rank_) send(rank, Letter::of(Topic::roll_call, !returned_));
    }
    roll_.emplace(Roll{Census(roster_), Deadline(answer_time_)});
    roll_->answers.add(rank_, progress_.status(returned_));
  }

  void conclude() {
    const std::optional<std::string> silence = roll_->answers.silence();
    if (!symptom_.empty()) fail(symptom_, silence ? "; " + *silence : "");
    if (returned_) {
      if (silence) fail("rank ", rank_, " has returned, but ", *silence);
      return restart_timers();  // the others may work on alone for as long as they like
    }
    if (const auto culprit = roll_->answers.culprit(rank_, deadline_.count())) fail(*culprit);
    fail("rank ", rank_, " did not get through ", progress_.operation(), " within ",
         deadline_.count(), " ms", silence ? "; " + *silence : ", and no peer is late for it");
  }

  /// Sends the failure to the ranks 1, 2, 4 and so on ahead, which forward it.
  void spread_failure(std::string_view what) {
    if (constexpr std::string_view prefix = "zeropar: "; what.starts_with(prefix)) {
      what.remove_prefix(prefix.size());
    }
    if (notice_.empty()) notice_ = concat("rank ", rank_, " reports: ", what);
    for (int step = 1; step < roster_.size(); step *= 2) {
      send((rank_ + step) % roster_.size(), Letter::of(Topic::failure, notice_));
    }
  }

  void send_status(int rank, Letter letter) {
    progress_.status(returned_).write(letter);
    send(rank, letter);
  }

  void send(int rank, const Letter& letter) {
    if (rank == rank_) {
      post_.inbox.push_back({roster_[rank].process, letter});
    } else {
      post_.send(roster_[rank].process, letter);
    }
  }

  struct Roll {
    Census answers;
    Deadline limit;
  };

  Post& post_;
  const Roster roster_;
  const int rank_;
  const Milliseconds deadline_;
  const Milliseconds answer_time_ = std::chrono::seconds(3) + (3 * post_.period());
  ThreadJob job_;
  Journal journal_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Requests requests_;
  bool ended_ = false;

  // The rest belongs to the thread.
  const bool audits_;
  std::vector<Journal::Entry> entries_;
  Audit audit_{rank_};
  Progress progress_{rank_};
  Clock::time_point next_mail_{};
  bool returned_ = false, dismissed_ = false;
  std::string symptom_, notice_;

  std::optional<Deadline> moment_;  // until rank 0 is told of this wait
  Deadline limit_{deadline_};
  std::optional<Deadline> hold_;  // while another rank runs a liveness check
  bool deferred_ = false;         // only once in each wait
  std::optional<Roll> roll_;

  // Used on rank 0.
  Census reports_{roster_};
  int farewells_ = 0;
  std::uint64_t balance_ = 0;
  std::optional<Deadline> last_word_;

  std::jthread thread_;  // last: it starts at once
};

}  // namespace zeropar::detail
