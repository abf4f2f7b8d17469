#include <thread>

#include "comm/definitions.hpp"
#include "support/checks.hpp"
#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/launch.hpp"

namespace test::threads_test {

using Rank = zp::Rank<zp::Cpu>;

TEST_SUITE_BEGIN("comm");

namespace {

void all_reduce_one(Rank& rank, zp::Axis axis, const char* subject = "a test") {
  float value = 1.0F;
  rank.communicate(axis, {Kind::all_reduce, &value, &value, 1, zp::DType::fp32, subject});
}

void transfer_one(Rank& rank, Kind kind, int peer, const char* subject = "a test", Index count = 1,
                  zp::DType dtype = zp::DType::fp32) {
  std::array<float, 2> values{};
  rank.communicate(zp::Axis::dp, {kind, values.data(), values.data(), count, dtype, subject, peer});
}

std::string failure(const zp::Mesh& mesh, const std::function<void(Rank&)>& body,
                    std::chrono::milliseconds deadline = std::chrono::hours(1)) {
  return error_of([&] { zp::launch<zp::Cpu>(mesh, {.deadline = deadline}, body); });
}

}  // namespace

TEST_CASE("a mesh names its axes, with tp varying fastest") {
  const zp::Mesh mesh{.dp = 3, .tp = 2};
  CHECK(mesh.peers(3, {zp::Axis::dp}) == std::vector{1, 3, 5});
  CHECK(mesh.peers(3, {zp::Axis::tp}) == std::vector{2, 3});
  const auto refusal = [](zp::Mesh bad) {
    return error_of([&] { zp::launch<zp::Cpu>(bad, [](auto&) {}); });
  };
  check_mentions(refusal({.dp = 0}), {"dp=0"});
  check_mentions(refusal({.dp = 100}), {"100 ranks", "64"});
  check_mentions(refusal({.dp = 1 << 30, .tp = 1 << 30}), {"more than"});
}

TEST_CASE("each collective and transfer gives its definition, in place or not, on either stream") {
  for (const int dp : {1, 2, 3}) {
    CHECK(failure({.dp = dp, .tp = 2}, [](Rank& rank) {
            check_definitions<float>(rank, {0, 1, 37, 200});
            check_definitions<zp::BFloat16>(rank, {37});
          }) == "");
  }
}

TEST_CASE("an exception on one rank ends all ranks with that error") {
  struct Mine : std::runtime_error {
    using runtime_error::runtime_error;
  };
  for (int thrower = 0; thrower < 4; ++thrower) {
    std::atomic<int> ended = 0;
    const auto body = [&](Rank& rank) {
      try {
        for (int round = 0; round < 1000000; ++round) {
          if (round == 3 && rank.index() == thrower) throw Mine("planted");
          all_reduce_one(rank, round % 2 == 0 ? zp::Axis::dp : zp::Axis::tp);
        }
      } catch (const Mine&) {
        ++ended;
        throw;
      }
    };
    CHECK_THROWS_WITH_AS(zp::launch<zp::Cpu>({.dp = 2, .tp = 2}, body), "planted", Mine);
    CHECK(ended == 4);
  }
}

TEST_CASE("ranks that fall out of step get an error, not a hang") {
  const zp::Mesh mesh{.dp = 2, .tp = 2};
  const auto one_returns = [](Rank& rank) {
    if (rank.index() != 3) all_reduce_one(rank, zp::Axis::tp);
  };
  check_mentions(failure(mesh, one_returns),
                 {"rank 2 waits in all-reduce", "rank 3 has already returned"});
  const auto other_subject = [](Rank& rank) {
    all_reduce_one(rank, zp::Axis::tp, rank.index() == 1 ? "pears" : "apples");
  };
  check_mentions(failure(mesh, other_subject),
                 {"rank 0 issued", "apples", "rank 1 issued", "pears"});
  const auto wait_in_a_ring = [](Rank& rank) {
    all_reduce_one(rank, rank.index() % 3 == 0 ? zp::Axis::dp : zp::Axis::tp);
  };
  check_mentions(failure(mesh, wait_in_a_ring),
                 {"wait for each other", "rank 0 waits", "rank 1 waits", "rank 3 waits"});
}

TEST_CASE("a send and a receive that do not belong together are named") {
  const auto received_as = [](const char* subject, Index count, zp::DType dtype) {
    return failure({.dp = 3}, [&](Rank& rank) {
      if (rank.index() == 0) transfer_one(rank, Kind::send, 2, "apples");
      if (rank.index() == 2) transfer_one(rank, Kind::receive, 0, subject, count, dtype);
    });
  };
  const std::string send = "rank 0 issued send of 1 fp32 elements (apples), but rank 2 issued ";
  CHECK(received_as("apples", 1, zp::DType::fp32) == "");
  check_mentions(received_as("pears", 1, zp::DType::fp32), {send, "(pears)"});
  check_mentions(received_as("apples", 2, zp::DType::fp32), {send + "receive of 2"});
  check_mentions(received_as("apples", 1, zp::DType::bf16), {send + "receive of 1 bf16"});
}

TEST_CASE("a transfer whose peer does something else is an error at once") {
  const auto beside_a_send = [](const auto& other) {
    return failure({.dp = 2}, [&](Rank& rank) {
      rank.index() == 0 ? transfer_one(rank, Kind::send, 1) : other(rank);
    });
  };
  check_mentions(beside_a_send([](Rank&) {}), {"rank 0 waits in send", "rank 1 has already"});
  check_mentions(beside_a_send([](Rank&) { throw std::runtime_error("planted"); }), {"planted"});
  check_mentions(beside_a_send([](Rank& rank) { transfer_one(rank, Kind::send, 0); }),
                 {"wait for each other", "rank 0 waits in send", "rank 1 waits in send"});
  check_mentions(beside_a_send([](Rank& rank) { all_reduce_one(rank, zp::Axis::dp); }),
                 {"wait for each other", "rank 0 waits in send", "rank 1 waits in all-reduce"});
  check_mentions(beside_a_send([](Rank& rank) { transfer_one(rank, Kind::receive, 1); }),
                 {"the peer 1, which is not another member"});
}

TEST_CASE("the deadline names the rank that stalls, not those that wait for it") {
  std::atomic<bool> over = false;
  const auto body = [&](Rank& rank) {
    if (rank.index() == 2) return over.wait(false);
    // So that rank 0, which has no dealings with rank 2, is the first to reach its deadline.
    if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const std::string error =
        error_of([&] { transfer_one(rank, Kind::receive, rank.index() + 1); });
    over = true;
    over.notify_all();
    throw std::runtime_error(error);
  };
  check_mentions(failure({.dp = 3}, body, std::chrono::seconds(2)),
                 {"rank 1 waits in receive", "rank 2 did not join it within 2000 ms"});
}

TEST_CASE("a process of a launcher never runs the whole mesh by itself") {
  const std::map<std::string, std::string> variables{
      {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}};
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const std::string error = failure({.dp = 2}, [](Rank&) {});
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  check_mentions(error, {"2 processes were started", "built without MPI"});
}

}  // namespace test::threads_test
