// What a saver does with its folder, in the background, and when the storage fails.

#include <atomic>
#include <future>

#include "support/checkpoints.hpp"
#include "support/file_calls.hpp"

namespace test::saver_test {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

TEST_SUITE_BEGIN("saver");

namespace {

const Layout pair_of_ranks{{.dp = 2}, 3};

void barrier(Rank& rank) { rank.first_text("", "a barrier"); }

void await_ready(Saver& saver) {
  while (!saver.ready()) std::this_thread::sleep_for(1ms);
}

/// Holds threads until it is opened.
struct Gate {
  std::promise<void> promise;
  std::shared_future<void> opened = promise.get_future();

  void open() { promise.set_value(); }
  void pass() const { std::shared_future(opened).wait(); }
};

}  // namespace

TEST_CASE("the last K that were saved stay, whatever their steps, and so does all else") {
  for (const bool background : {false, true}) {
    const TempFolder folder;
    folder.write("notes.txt", "mine");
    fs::create_directory(folder.path() + "/best-step-3");
    with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
      Saver saver(rank, folder.path(), {.keep = 2, .background = background});
      for (const Index step : {10, 20, 30, 30, 5}) saver.save(engine, {step});
      CHECK(saver.wait() == folder.path() + "/000005-step-5");
    });
    CHECK(names_in(folder.path()) ==
          Names{"000004-step-30", "000005-step-5", "best-step-3", "notes.txt"});
    CHECK(load_tower({}, folder.path()).first == 5);
  }
}

TEST_CASE("a save flushes its files, then names them, then flushes that, and only then deletes") {
  const TempFolder temporary;
  const std::string root = fs::canonical(temporary.path());
  const std::string folder = root + "/new/run";
  std::mutex mutex;
  Names unflushed{root, root + "/new"};  // files and folders
  int commits = 0, deletions = 0;
  const FileCallHook hook([&](const FileCall& call) {
    const std::lock_guard lock(mutex);
    if (call.path.ends_with(".zeropar-lock")) return 0;
    if (call.kind == "write") unflushed.insert({call.path, fs::path(call.path).parent_path()});
    if (call.kind == "flush") unflushed.erase(call.path);
    if (call.kind != "rename") return 0;
    const bool commit = call.to.find("-step-") != std::string::npos;
    const bool deletion = call.path.find("-step-") != std::string::npos;
    // The check for shared storage leaves a draft that is never flushed or committed.
    std::erase_if(unflushed, [](const std::string& path) { return !fs::exists(path); });
    if (commit || deletion) CHECK(unflushed.empty());
    commits += commit ? 1 : 0;
    deletions += deletion ? 1 : 0;
    unflushed.insert(fs::path(call.to).parent_path());
    return 0;
  });
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder, {.keep = 1});
    for (const Index step : {1, 2}) saver.save(engine, {step});
  });
  CHECK(unflushed.empty());
  CHECK(commits == 2);
  CHECK(deletions == 1);
}

TEST_CASE("a background save holds the state of its moment, and is ready once it is committed") {
  const TempFolder folder;
  Gate writing, committing;
  const FileCallHook hook([&](const FileCall& call) {
    if (call.path.ends_with("rank-1.safetensors")) writing.pass();
    if (call.to.ends_with("-step-2")) committing.pass();
    return 0;
  });
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path(), {.background = true});
    CHECK(saver.ready());
    train_tower(engine, 0, 2);
    saver.save(engine, {2});
    for (Gate* gate : {&writing, &committing}) {
      for (int poll = 0; poll < 20; ++poll) {
        train_tower(engine, 2, 3);
        CHECK(!saver.ready());
        std::this_thread::sleep_for(2ms);
      }
      CHECK(!zp::find_checkpoint(folder.path()));
      barrier(rank);
      if (rank.index() == 0) gate->open();
    }
    await_ready(saver);
    CHECK(zp::find_checkpoint(folder.path()) == folder.path() + "/000001-step-2");
    CHECK(saver.wait() == folder.path() + "/000001-step-2");
    CHECK(saver.ready());
  });
  CHECK(load_tower({}, folder.path()).second == tower_after(pair_of_ranks, 2));
}

TEST_CASE("a background save that nobody waits for still finishes, even with a slow rank") {
  const TempFolder folder;
  const FileCallHook hook([](const FileCall& call) {
    if (call.to.ends_with("rank-1.json")) std::this_thread::sleep_for(100ms);
    return 0;
  });
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver(rank, folder.path(), {.background = true}).save(engine, {4});
  });
  CHECK(names_in(folder.path()) == Names{"000001-step-4"});
}

TEST_CASE(
    "a disk that fills at any call of a save is named, and costs neither a checkpoint nor the "
    "run") {
  for (const bool background : {false, true}) {
    const TempFolder folder;
    std::atomic<int> calls_left = 1 << 30;
    const FileCallHook hook([&](const FileCall& call) {
      // Once the checkpoint has its name, there is nothing left to write.
      if (call.kind == "remove" ||
          fs::path(call.path).filename() == fs::path(folder.path()).filename())
        return 0;
      return --calls_left < 0 ? ENOSPC : 0;
    });
    State last;
    Index steps = 0;
    with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
      Saver saver(rank, folder.path(), {.keep = 1, .background = background});
      saver.save(engine, {0});
      saver.wait();
      const auto good = files_in(folder.path());
      for (int calls = 0;; ++calls) {
        barrier(rank);
        if (rank.index() == 0) calls_left = calls;
        const std::string error = error_of([&] {
          saver.save(engine, {calls + 1});
          await_ready(saver);
          saver.wait();
        });
        check_mentions(error, {folder.path(), "No space left on device"});
        barrier(rank);
        if (error.find("is complete") != std::string::npos) {  // but the old one could not go
          CHECK(names_in(folder.path()).size() == 2);
          barrier(rank);
          if (rank.index() == 0) {
            calls_left = 1 << 30;
            steps = calls + 1;
          }
          train_tower(engine, 0, 1);
          saver.save(engine, {calls + 1});
          saver.wait();
          saver.confirm();
          break;
        }
        REQUIRE(files_in(folder.path()) == good);
      }
      last.add(training_of(engine));
    });
    CHECK(steps > 30);
    CHECK(names_in(folder.path()).size() == 1);
    CHECK(last == tower_after(pair_of_ranks, 1));
    CHECK(load_tower({}, folder.path()).second == last);
  }
}

TEST_CASE("storage that never shows one rank's file to the first fails the save in time") {
  const TempFolder folder;
  std::atomic<bool> hidden = false;
  const FileCallHook hook([&](const FileCall& call) {
    if (!call.to.ends_with("rank-0.json")) return 0;
    const fs::path other = fs::path(call.to).replace_filename("rank-1.json");
    while (!fs::remove(other)) std::this_thread::sleep_for(1ms);
    hidden = true;
    return 0;
  });
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path(), {.background = true, .storage_delay = 50ms});
    saver.save(engine, {});
    await_ready(saver);
    check_mentions(error_of([&] { saver.wait(); }),
                   {folder.path(), "does not see all ranks' files"});
  });
  CHECK(hidden);
  CHECK(names_in(folder.path()).empty());
}

TEST_CASE("a live job holds its folder, and a later one deletes none of its checkpoints") {
  const TempFolder folder;
  const auto second_job = [&] {
    with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
      Saver saver(rank, folder.path(), {.keep = 1});
      for (const Index step : {8, 9}) saver.save(engine, {step});
    });
  };
  with_tower({}, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path());
    Saver(rank, folder.path()).save(engine, {1});  // The job itself may have two.
    check_mentions(error_of(second_job), {"another job is saving to", folder.path()});
    saver.save(engine, {2});
  });
  second_job();
  CHECK(names_in(folder.path()) == Names{"000001-step-1", "000002-step-2", "000004-step-9"});
  CHECK(!fs::exists(folder.path() + "/.zeropar-lock"));
}

TEST_CASE(
    "the last checkpoint that training went on from stays until a newer one has proved usable") {
  const TempFolder folder;
  with_tower({}, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path(), {.keep = 1});
    for (Index step = 0; step < 3; ++step) {
      train_tower(engine, step, step + 1);
      saver.save(engine, {step + 1});
    }
    saver.save(engine, {4});  // as after a step that was skipped
    CHECK(names_in(folder.path()) == Names{"000002-step-2", "000004-step-4"});
    CHECK(saver.last_good(engine) == folder.path() + "/000002-step-2");
    saver.confirm();
    CHECK(names_in(folder.path()) == Names{"000004-step-4"});
  });
}

TEST_CASE("frozen weights are shared until they change, or their file is cut short") {
  const TempFolder folder;
  const auto links = [&](int step) {
    return fs::hard_link_count(
        concat(folder.path(), "/00000", step, "-step-", step, "/frozen-0.safetensors"));
  };
  const Layout layout{{}, 0, 1, {.frozen = {"layers.0.*"}}};
  State last;
  with_tower(layout, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path());
    for (const Index step : {1, 2, 3, 4, 5}) {
      engine.assign(step == 3 ? "layers.0.linear.bias" : "layers.1.linear.bias",
                    random_floats({6}, 1));
      if (step == 5) fs::resize_file(saver.wait() + "/frozen-0.safetensors", 9);
      saver.save(engine, {step});
    }
    last.add(training_of(engine));
  });
  CHECK(std::array{links(1), links(3), links(5)} == std::array<std::uintmax_t, 3>{2, 2, 1});
  CHECK(load_tower(layout, folder.path()).second == last);
}

TEST_CASE(
    "the copy hook gets each whole checkpoint in order, with retries, and may fail for good") {
  const TempFolder folder, elsewhere;
  std::vector<std::string> calls;
  std::vector<std::chrono::steady_clock::time_point> times;
  const auto copy = [&](const std::string& checkpoint) {
    const std::string name = fs::path(checkpoint).filename();
    calls.push_back(name.substr(7));
    times.push_back(std::chrono::steady_clock::now());
    if (calls.size() < 3 || name.ends_with("-2")) throw std::runtime_error("the bucket is away");
    fs::copy(checkpoint, elsewhere.path() + "/" + name);
  };
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path(), {.copy = copy, .copy_attempts = 3, .copy_pause = 10ms});
    for (Index step = 0; step < 3; ++step) {
      train_tower(engine, step, step + 1);
      saver.save(engine, {step + 1});
    }
    saver.wait_for_copies();
    const std::vector<std::string> failures = saver.failed_copies();
    REQUIRE(failures.size() == (rank.index() == 0 ? 1 : 0));
    if (rank.index() == 0) check_mentions(failures[0], {"step-2", "3 times", "the bucket is away"});
    CHECK(saver.failed_copies().empty());
  });
  REQUIRE(calls == std::vector<std::string>{"step-1", "step-1", "step-1", "step-2", "step-2",
                                            "step-2", "step-3"});
  CHECK(times[1] - times[0] >= 10ms);
  CHECK(times[2] - times[1] >= 20ms);
  CHECK(names_in(elsewhere.path()) == Names{"000001-step-1", "000003-step-3"});
  CHECK(load_tower({}, elsewhere.path()).second == tower_after(pair_of_ranks, 3));
}

TEST_CASE("a slow copy holds up no save, and its checkpoint stays until it is done") {
  const TempFolder folder;
  Gate gate;
  const auto copy = [&](const std::string& checkpoint) {
    gate.pass();
    CHECK(fs::exists(checkpoint + "/manifest.json"));
  };
  with_tower({}, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path(), {.keep = 1, .copy = copy});
    for (const Index step : {1, 2, 3}) saver.save(engine, {step});
    CHECK(names_in(folder.path()).size() == 3);
    gate.open();
    saver.wait_for_copies();
    CHECK(saver.failed_copies().empty());
    saver.save(engine, {4});
  });
  CHECK(names_in(folder.path()) == Names{"000004-step-4"});
}

TEST_CASE("a folder that is not shared, or cannot be made, is refused before training") {
  const std::array<TempFolder, 2> disks;
  const std::string file = disks[1].write("file", "x");
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    const auto error_for = [&](const std::string& folder, const zp::SaveOptions& options = {}) {
      return error_of([&] { const Saver saver(rank, folder, options); });
    };
    check_mentions(
        error_for(disks[zp::detail::to_size(rank.index())].path(), {.storage_delay = 30ms}),
        {"rank 1 does not see", disks[1].path(), "all hosts share"});
    check_mentions(error_for(file + "/run"), {"cannot create the folder", file, "Not a directory"});
    check_mentions(error_for(disks[0].path(), {.keep = -1}), {"keep"});
    train_tower(engine, 0, 1);
  });
  CHECK(names_in(disks[0].path()).empty());
}

TEST_CASE("hosts may know the shared folder by different paths") {
  const TempFolder folder, mounts;
  fs::create_directory_symlink(folder.path(), mounts.path() + "/shared");
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    const std::string mine = rank.index() == 0 ? folder.path() + "/" : mounts.path() + "/shared";
    Saver(rank, mine).save(engine, {8});
    CHECK(zp::load_checkpoint(engine, mine).step == 8);
  });
}

TEST_CASE("a position that could not be read back is refused before anything is written") {
  const TempFolder folder;
  with_tower(pair_of_ranks, [&](Rank& rank, TowerEngine& engine) {
    Saver saver(rank, folder.path());
    check_mentions(error_of([&] { saver.save(engine, {-1}); }), {"position", "\"step\""});
    check_mentions(error_of([&] { saver.save(engine, {.data = "\xFF"}); }), {"position"});
    CHECK(saver.wait().empty());
  });
  CHECK(names_in(folder.path()).empty());
}

}  // namespace test::saver_test
