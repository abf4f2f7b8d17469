#include <algorithm>

#include "support/tower.hpp"

namespace test::schedule_test {

using Kind = zp::PipelineAction::Kind;
using zp::ScheduleKind;

TEST_SUITE_BEGIN("pipeline");

namespace {

/// Runs all stages' launches with no buffering: one ends only when each of its handovers has met
/// its other end in the peer's current launch.
bool handovers_complete(const zp::PipelineSchedule& schedule) {
  std::vector<std::deque<std::vector<zp::detail::Handover>>> launches(schedule.stages.size());
  for (std::size_t stage = 0; stage < launches.size(); ++stage) {
    const zp::detail::Program program(schedule, static_cast<int>(stage), [](auto) { return true; });
    for (const auto& instruction : program.instructions()) {
      if (!instruction.handovers.empty()) launches[stage].push_back(instruction.handovers);
    }
  }
  const auto meet = [&](std::size_t stage) {
    if (launches[stage].empty()) return false;
    auto& mine = launches[stage].front();
    const auto send = std::find_if(mine.begin(), mine.end(), [](auto h) { return h.sends; });
    if (send == mine.end() || launches[zp::detail::to_size(send->peer)].empty()) return false;
    auto& theirs = launches[zp::detail::to_size(send->peer)].front();
    const auto receive = std::find_if(theirs.begin(), theirs.end(), [&](auto h) {
      return !h.sends && zp::detail::to_size(h.peer) == stage;
    });
    if (receive == theirs.end()) return false;
    CHECK(to_string(receive->source) == to_string(send->source));
    theirs.erase(receive);
    mine.erase(send);
    for (auto& queue : launches) {
      if (!queue.empty() && queue.front().empty()) queue.pop_front();
    }
    return true;
  };
  for (bool advanced = true; advanced;) {
    advanced = false;
    for (std::size_t stage = 0; stage < launches.size(); ++stage)
      advanced = meet(stage) || advanced;
  }
  return std::all_of(launches.begin(), launches.end(), [](const auto& q) { return q.empty(); });
}

std::string refusal(const zp::PipelineSchedule& schedule) {
  return error_of([&] { const zp::Timeline timeline(schedule); });
}

}  // namespace

TEST_CASE("every schedule completes with unbuffered transfers, for any number of micro-batches") {
  for (const ScheduleKind kind : all_schedules) {
    for (int stages = 2; stages <= 6; ++stages) {
      for (int micro_batches = 1; micro_batches <= (3 * stages) + 1; ++micro_batches) {
        for (int chunks = 1; chunks <= (kind == ScheduleKind::interleaved ? 4 : 1); ++chunks) {
          INFO(concat(kind, " ", stages, " ", micro_batches, " ", chunks));
          CHECK(handovers_complete(zp::make_schedule(kind, stages, micro_batches, chunks)));
        }
      }
    }
  }
}

TEST_CASE("each schedule idles as its paper says") {
  for (const int p : {2, 4, 8}) {
    const int m = 3 * p;
    const auto length = [&](ScheduleKind kind, int chunks = 1) {
      return zp::Timeline(zp::make_schedule(kind, p, m, chunks)).length();
    };
    CHECK(length(ScheduleKind::gpipe) == 3 * (m + p - 1));
    CHECK(length(ScheduleKind::one_f_one_b) == 3 * (m + p - 1));
    CHECK(length(ScheduleKind::interleaved, 3) == 3 * ((3 * m) + p - 1));
    CHECK(length(ScheduleKind::zero_bubble) == (3 * m) + p - 1);
  }
}

TEST_CASE("a schedule that is incomplete, misplaced or would deadlock is refused") {
  const zp::PipelineSchedule good = zp::make_schedule(ScheduleKind::gpipe, 2, 2);
  CHECK(refusal(good).empty());
  auto changed = good;
  changed.stages[1].pop_back();
  check_mentions(refusal(changed), {"lacks the backward of micro-batch 1 in chunk 1"});
  changed.stages[1].push_back({Kind::forward, 0, 1});
  check_mentions(refusal(changed), {"forward of micro-batch 0 in chunk 1 twice"});
  changed.stages[1].back() = {Kind::backward, 1, 0};
  check_mentions(refusal(changed), {"gives stage 1", "in chunk 0"});
  changed = good;
  std::swap(changed.stages[0][1], changed.stages[0][2]);  // stage 1 wants both forwards first
  check_mentions(refusal(changed),
                 {"would deadlock", "stage 0 cannot start the backward of micro-batch 0",
                  "stage 1 cannot start the forward of micro-batch 1"});
  check_mentions(error_of([] { zp::make_schedule(ScheduleKind::gpipe, 1 << 20, 1 << 20); }),
                 {"limit"});
  check_mentions(error_of([] { zp::make_schedule(ScheduleKind::gpipe, 2, 2, 2); }),
                 {"use interleaved"});
}

TEST_CASE("an engine runs a user's schedule, and refuses one that would deadlock") {
  const auto batches = regression_batches({6, 5}, {6, 5}, 2);
  zp::PipelineSchedule schedule = zp::make_schedule(ScheduleKind::gpipe, 2, 3);
  for (auto& actions : schedule.stages) std::reverse(actions.begin() + 3, actions.end());
  const auto run = [&] {
    return run_tower({{.dp = 2, .pp = 2}, 1, 3, {.pipeline = {.custom = schedule}}}, batches, 3);
  };
  check_agrees(run(), run_tower({}, batches, 3));
  std::swap(schedule.stages[0].front(), schedule.stages[0].back());
  check_mentions(error_of(run), {"would deadlock"});
}

}  // namespace test::schedule_test
