// What watches over processes, with threads in their place so that there can be many.

#include "zeropar/comm/process/monitor.hpp"

#include <cstdlib>
#include <functional>

#include "support/checks.hpp"

namespace test::monitor_test {

using namespace zp::detail;
using Kind = zp::Collective::Kind;

TEST_SUITE_BEGIN("comm");

namespace {

struct PostOffice {
  std::mutex mutex;
  std::map<int, std::deque<Post::Delivery>> boxes;
  Index letters = 0;
};

class MemoryPost final : public Post {
 public:
  MemoryPost(PostOffice& office, int process) : office_(office), process_(process) {}

  void send(int process, const Letter& letter) override {
    const std::lock_guard lock(office_.mutex);
    office_.boxes[process].push_back({process_, letter});
    ++office_.letters;
  }

  bool poll() override {
    const std::lock_guard lock(office_.mutex);
    for (Delivery& delivery : std::exchange(office_.boxes[process_], {})) {
      inbox.push_back(std::move(delivery));
    }
    return true;
  }

  std::chrono::milliseconds period() const override { return std::chrono::milliseconds(20); }

 private:
  PostOffice& office_;
  int process_;
};

struct Outcome {
  std::vector<std::string> errors;  // of the ranks that are alive
  Index letters;
};

/// Ranks below `first_alive` have no monitor. `body` writes the journal, and says whether to part.
Outcome watch(int ranks, int first_alive, std::chrono::milliseconds deadline,
              const std::function<bool(int rank, Journal&)>& body) {
  const Roster roster = Roster::of(std::vector<Introduction>(to_size(ranks), {"host", {0}, 1}));
  PostOffice office;
  std::vector<std::string> errors(to_size(ranks - first_alive));
  std::vector<std::jthread> threads;
  for (int rank = first_alive; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      MemoryPost post(office, rank);
      Monitor monitor(post, roster, rank, deadline, true);
      errors[to_size(rank - first_alive)] = error_of([&] {
        if (body(rank, monitor.journal())) return monitor.part();
        for (;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) monitor.job().rethrow();
      });
    });
  }
  threads.clear();
  return {errors, office.letters};
}

void issue(Journal& journal, const zp::Collective& call) {
  journal.issue(journal.everyone(), {&call, 1});
}

}  // namespace

TEST_CASE("ranks are numbered host by host, and share the cores that they have in common") {
  const auto column = [](const std::vector<Introduction>& processes, int Roster::Entry::* field) {
    std::vector<int> values;
    for (const Roster::Entry& entry : Roster::of(processes).ranks) values.push_back(entry.*field);
    return values;
  };
  const std::vector<Introduction> dealt{
      {"z", {0}, 9}, {"a", {0}, 9}, {"z", {0}, 9}, {"a", {0}, 9}, {"z", {0}, 9}};
  CHECK(column(dealt, &Roster::Entry::process) == std::vector{0, 2, 4, 1, 3});
  CHECK(column(dealt, &Roster::Entry::local_ranks) == std::vector{3, 3, 3, 2, 2});
  CHECK(Roster::of(dealt).whereabouts(3) == "process 1 on a");

  const auto cores = [&](const std::vector<std::vector<int>>& bindings, int quota = 100) {
    std::vector<Introduction> processes;
    processes.reserve(bindings.size());
    for (const std::vector<int>& binding : bindings) processes.push_back({"a", binding, quota});
    return column(processes, &Roster::Entry::cores);
  };
  CHECK(cores({{0, 1, 2, 3}, {0, 1, 2, 3}}) == std::vector{2, 2});
  CHECK(cores({{0, 1, 2, 3}, {4, 5, 6, 7}}) == std::vector{4, 4});
  CHECK(cores({{0, 1, 2, 3}, {4, 5, 6, 7}}, 4) == std::vector{2, 2});
  CHECK(cores({{0, 1, 2, 3}, {4, 5, 6, 7}, {0, 1, 2, 3}}) == std::vector{2, 4, 2});
  CHECK(cores({{0, 1, 2}, {0, 1, 2}, {0, 1, 2}}) == std::vector{1, 1, 1});
  CHECK(cores({{0}, {0}}) == std::vector{0, 0});
}

TEST_CASE("an audit finds the one call that differs among more than it can remember") {
  const auto outcome = [](Index odd_one) {
    return watch(2, 0, std::chrono::hours(1), [&](int rank, Journal& journal) {
      for (Index i = 0; i < 40000; ++i) {  // each count twice
        issue(journal, {.count = rank == 1 && i == odd_one ? 7 : i / 2});
      }
      return true;
    });
  };
  CHECK(outcome(-1).errors == std::vector<std::string>(2));
  for (const std::string& error : outcome(39001).errors) {
    check_mentions(error, {"rank 0 issued all-reduce of 19500", "rank 1 issued all-reduce of 7 "});
  }
}

TEST_CASE("a send that ends with no receive, as a buffered one can, fails the job at its end") {
  const Outcome outcome = watch(2, 0, std::chrono::hours(1), [](int rank, Journal& journal) {
    if (rank == 1) issue(journal, {.kind = Kind::send});
    return true;
  });
  for (const std::string& error : outcome.errors) check_mentions(error, {"its peer never did"});
}

TEST_CASE("a job whose first ranks are dead ends everywhere, with far fewer letters than pairs") {
  const char* wanted = std::getenv("ZEROPAR_TEST_MONITORS");
  const int ranks = wanted != nullptr ? std::stoi(wanted) : 100;
  const Outcome outcome = watch(ranks, 2, std::chrono::seconds(1), [](int, Journal& journal) {
    issue(journal, {.subject = "the loss"});
    return false;
  });
  for (const std::string& error : outcome.errors) {
    check_mentions(error,
                   {"(the loss) for rank 0, but rank 0 (process 0 on host) does not answer"});
  }
  if (wanted != nullptr) MESSAGE(outcome.letters, " letters among ", ranks, " ranks");
  CHECK(outcome.letters < ranks * ranks / 2);
}

}  // namespace test::monitor_test
