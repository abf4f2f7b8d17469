// Jobs that are killed while they save. Each is a forked child whose two ranks are threads.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>

#include "support/checkpoints.hpp"
#include "support/file_calls.hpp"

namespace test::kills_test {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

TEST_SUITE_BEGIN("kills");

namespace {

const Layout pair_of_ranks{{.dp = 2}, 3};

pid_t start(const std::function<void()>& job) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const std::string error = error_of(job);
  std::fputs(error.c_str(), stderr);
  _exit(error.empty() ? 0 : 1);
}

/// Or else it ended well.
bool was_killed(pid_t child) {
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return true;
  REQUIRE(status == 0);
  return false;
}

/// Makes each call that `counts`, in turn, the one at which its thread stops dead. The others run
/// on for a moment, as they do until a launcher notices. Returns how many there are.
int kill_at_each_call(const zp::SaveOptions& options,
                      const std::function<bool(const FileCall&)>& counts,
                      std::set<Index>& resumed) {
  const std::map<Index, State> states{{10, tower_after(pair_of_ranks, 10)},
                                      {20, tower_after(pair_of_ranks, 20)}};
  const auto reach_20 = [&](const std::string& folder) {
    with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
      train_tower(engine, zp::load_checkpoint(engine, folder).step, 20);
      Saver saver(rank, folder, options);
      saver.save(engine, {20});
      train_tower(engine, 20, 21);
      saver.confirm();
      saver.wait();
    });
  };
  const TempFolder good;
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    train_tower(engine, 0, 10);
    Saver(rank, good.path()).save(engine, {10});
  });
  for (int fatal = 0;; ++fatal) {
    CAPTURE(fatal);
    const TempFolder folder;
    fs::copy(good.path(), folder.path(), fs::copy_options::recursive);
    const pid_t child = start([&] {
      std::atomic<int> calls = 0;
      const FileCallHook hook([&](const FileCall& call) {
        if (!counts(call) || calls++ != fatal) return 0;
        std::this_thread::sleep_for(10ms);
        return kill(getpid(), SIGKILL);
      });
      reach_20(folder.path());
    });
    if (!was_killed(child)) return fatal;

    resumed.insert(load_tower({}, folder.path()).first);
    for (const std::string& name : names_in(folder.path())) {
      if (name.starts_with('.')) continue;
      const auto [step, state] = load_tower({}, concat(folder.path(), "/", name));
      CHECK(state == states.at(step));
    }
    reach_20(folder.path());
    CHECK(load_tower({}, folder.path()).second == states.at(20));
    CHECK(!names_in(folder.path()).begin()->starts_with('.'));
    if (options.keep > 0) CHECK(std::ssize(names_in(folder.path())) == options.keep);
  }
}

}  // namespace

TEST_CASE(
    "a kill at any write, flush, rename or deletion leaves all of one step or all of the other") {
  // The ranks write at the same time, so each one's calls are counted apart.
  const auto second_rank = [](const FileCall& call) {
    return fs::path(call.path).filename().string().starts_with("rank-1.");
  };
  for (const zp::SaveOptions& options : {zp::SaveOptions{}, {.keep = 1, .background = true}}) {
    CAPTURE(options.background);
    std::set<Index> resumed;
    CHECK(kill_at_each_call(options, second_rank, resumed) > 10);
    CHECK(kill_at_each_call(options, std::not_fn(second_rank), resumed) > 20);
    CHECK(resumed == std::set<Index>{10, 20});
  }
}

TEST_CASE("200 kills at random moments lose no completed checkpoint") {
  struct Progress {
    std::atomic<Index> completed = 0;
    std::atomic<bool> running = false;
  };
  void* shared =
      mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  Progress& progress = *new (shared) Progress;
  const TempFolder folder;
  const auto run = [&](bool background, Index steps) {
    with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
      Index step = progress.completed > 0 ? zp::load_checkpoint(engine, folder.path()).step : 0;
      progress.running = true;
      Saver saver(rank, folder.path(), {.keep = 2, .background = background});
      train_tower(engine, step, step + 1);
      for (const Index end = step + steps; step < end;) {
        saver.save(engine, {++step});
        if (!background) progress.completed = step;
        train_tower(engine, step, step + 1);
        saver.wait();
        progress.completed = step;
      }
    });
  };
  const auto begin = std::chrono::steady_clock::now();
  run(false, 3);
  const auto three_saves = std::chrono::steady_clock::now() - begin;

  std::mt19937 generator(1);
  std::multimap<Index, State> found;
  int within_a_save = 0;
  for (int round = 0; round < 200; ++round) {
    CAPTURE(round);
    progress.running = false;
    const pid_t child = start([&] { run(round % 2 == 1, 1 << 30); });
    for (zp::detail::Deadline limit(20s); !progress.running && !limit.expired();)
      std::this_thread::sleep_for(100us);
    std::this_thread::sleep_for(three_saves * std::uniform_real_distribution()(generator));
    kill(child, SIGKILL);
    REQUIRE(was_killed(child));

    Index newest = -1;
    for (const std::string& name : names_in(folder.path())) {
      if (name.starts_with('.')) continue;
      newest = found.insert(load_tower({}, concat(folder.path(), "/", name)))->first;
    }
    CHECK(newest >= progress.completed);
    CHECK(newest <= progress.completed + 1);
    progress.completed = newest;
    within_a_save += names_in(folder.path()).begin()->starts_with('.') ? 1 : 0;
  }
  CHECK(within_a_save > 20);
  CHECK(progress.completed > 20);

  // Through all those restarts, it was the run that an unbroken job makes.
  std::vector<State> unbroken(zp::detail::to_size(progress.completed + 1));
  with_tower(pair_of_ranks, [&](Rank&, TowerEngine& engine) {
    for (Index step = 1; step < std::ssize(unbroken); ++step) {
      train_tower(engine, step - 1, step);
      unbroken[zp::detail::to_size(step)].add(training_of(engine));
    }
  });
  for (const auto& [step, state] : found) CHECK(state == unbroken.at(zp::detail::to_size(step)));
  munmap(shared, sizeof(Progress));
}

TEST_CASE("a rank that never returns from a failed job ends the process, and does not hang it") {
  const pid_t child = start([] {
    zp::launch<zp::Cpu>({.dp = 2}, {.deadline = 100ms}, [](Rank& rank) {
      if (rank.index() == 1) {
        std::this_thread::sleep_for(2min);
        _exit(2);
      }
      rank.first_text("", "a meeting");
    });
  });
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFEXITED(status) && WEXITSTATUS(status) == 1));
}

}  // namespace test::kills_test
