#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "support/fitting.hpp"
#include "support/temp_folder.hpp"

namespace test::trainer_test {

TEST_SUITE_BEGIN("train");

namespace {

using Events = std::vector<std::string>;

const Layout spread{{.dp = 3, .pp = 2}, 3, 2};

Regression stacked(std::span<const Regression> samples) { return zp::Stack{}(samples); }

void check_close(const std::vector<float>& losses, const std::vector<float>& reference) {
  REQUIRE(losses.size() == reference.size());
  for (std::size_t i = 0; i < losses.size(); ++i)
    CHECK(losses[i] == doctest::Approx(reference[i]).epsilon(1e-4));
}

}  // namespace

TEST_CASE("the trainer's steps are those of a loop by hand, the short last window included") {
  Fitting fitting{{.epochs = 2}, {}, {.global_batch = 4}};
  const std::span<const Regression> data = fitting.data;
  const Regression a = stacked(data.first(4)), b = stacked(data.subspan(4, 4)),
                   c = stacked(data.last(2));
  const Run by_hand = run_tower({}, {a, b, c, a, b, c}, 2);
  const Fitted alone = fit(fitting);
  CHECK(alone.losses == by_hand.losses);
  CHECK(same_bits(alone.weights, by_hand.final));
  CHECK(alone.result.position == zp::RunPosition{6, 20, "10 samples in order"});
  CHECK_FALSE(alone.result.stopped);

  fitting.layout = spread;
  check_close(fit(fitting).losses, by_hand.losses);
  fitting.options.steps = 4;
  CHECK(fit(fitting).losses.size() == 4);
}

TEST_CASE("callbacks, validation, saves and rates follow steps and epochs") {
  const TempFolder folder;
  Events events;
  Fitting fitting{{.steps = 7,
                   .epoch_lr = [](Index epoch) { return 0.5 / static_cast<double>(1 << epoch); },
                   .validate_every = {.steps = 4, .epochs = 2},
                   .save_to = folder.path(),
                   .save_every = {.steps = 5, .epochs = 1}},
                  spread};
  fitting.held_out = regression_samples(7, 20);
  float epoch_loss = 0.0F;
  fitting.adjust = [&](zp::TrainerOptions& options, TowerEngine& engine) {
    const auto note = [&](const std::string& event) {
      if (engine.rank().index() == 5) events.push_back(event);
    };
    options.on_step = [=](const zp::RunPosition& at, const auto&) { note(concat(at.step)); };
    options.on_epoch = [&, note](Index epochs, const zp::Averages& averages) {
      note(concat("epoch ", epochs));
      if (engine.rank().index() == 0) epoch_loss = averages.loss();
    };
    options.on_validation = [&, note](const zp::RunPosition&, const zp::Averages& averages) {
      note("validation");
      const Regression all = my_share(stacked(fitting.held_out), engine.rank());
      CHECK(averages.loss() ==
            doctest::Approx(engine.evaluate(all, regression_loss).loss()).epsilon(1e-5));
      CHECK(averages.weight() == 7 * 8);
    };
    options.on_checkpoint = [=](const std::string& path) {
      CHECK(zp::find_checkpoint(path) == path);
      note(path.substr(path.rfind("step-")));
    };
  };
  const Fitted fitted = fit(fitting);
  CHECK(events == Events{"1", "2", "3", "epoch 1", "step-3", "4", "validation", "5", "step-5", "6",
                         "validation", "epoch 2", "step-6", "7", "validation", "step-7"});
  CHECK(fitted.rates == std::vector{0.5F, 0.5F, 0.5F, 0.25F, 0.25F, 0.25F, 0.125F});
  const std::vector<float>& losses = fitted.losses;
  CHECK(epoch_loss == doctest::Approx((4 * losses[3] + 4 * losses[4] + 2 * losses[5]) / 10));

  // Neither validation nor saving, in the background or not, leaves a trace in the weights.
  events.clear();
  std::filesystem::remove_all(folder.path());
  fitting.options.saving.background = true;
  CHECK(same_bits(fit(fitting).weights, fitted.weights));
  std::erase_if(events, [](const std::string& event) { return !event.starts_with("step-"); });
  CHECK(events == Events{"step-3", "step-5", "step-6", "step-7"});
  CHECK(same_bits(fit({{.steps = 7, .epoch_lr = fitting.options.epoch_lr}, spread}).weights,
                  fitted.weights));
}

TEST_CASE(
    "a signal or one rank's wish stops all after that step, and the run resumes to its bits") {
  const Layout layout{{.dp = 2, .tp = 2, .pp = 2}, 1, 2};
  const auto by_epoch = [](Index epoch) { return 0.01 / static_cast<double>(1 + epoch); };
  const Fitted unbroken = fit({{.epochs = 3, .epoch_lr = by_epoch}, layout});
  const auto earlier = std::signal(SIGTERM, SIG_IGN);
  const auto on_hangup = std::signal(SIGHUP, SIG_DFL);  // the tests may run under nohup
  for (const int signal_number : {0, SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGXCPU}) {
    const TempFolder folder;
    Fitting fitting{{.epochs = 3, .epoch_lr = by_epoch, .save_to = folder.path()}, layout};
    bool wished = false;
    fitting.adjust = [&](zp::TrainerOptions& options, TowerEngine& engine) {
      if (engine.rank().index() != 7) return;
      options.should_stop = [&] { return wished; };
      options.on_step = [&](const zp::RunPosition& at, const auto&) {
        if (at.step != 4) return;
        wished = signal_number == 0;
        for (int twice = 0; twice < 2 && !wished; ++twice) std::raise(signal_number);
      };
    };
    const zp::TrainingResult stopped = fit(fitting).result;
    CHECK(stopped.stopped);
    CHECK(stopped.signal == signal_number);
    CHECK(stopped.checkpoint == folder.path() + "/000001-step-4");

    fitting.adjust = nullptr;
    fitting.options.resume_from = folder.path();
    const Fitted resumed = fit(fitting);
    CHECK(resumed.losses == std::vector(unbroken.losses.begin() + 4, unbroken.losses.end()));
    CHECK(same_bits(resumed.weights, unbroken.weights));
    CHECK(fit(fitting).losses.empty());  // it is done
  }
  CHECK((std::signal(SIGTERM, earlier) == SIG_IGN));
  CHECK((std::signal(SIGHUP, on_hangup) == SIG_DFL));
}

TEST_CASE("under nohup, a hangup does not stop the run") {
  const TempFolder folder;
  const auto earlier = std::signal(SIGHUP, SIG_IGN);
  const auto hang_up = [](const auto&, const auto&) { std::raise(SIGHUP); };
  CHECK_FALSE(fit({{.steps = 2, .save_to = folder.path(), .on_step = hang_up}}).result.stopped);
  std::signal(SIGHUP, earlier);
}

TEST_CASE("a STOP file in the save folder stops one run") {
  const TempFolder folder;
  folder.write("STOP", "");
  Fitting fitting{{.steps = 3, .save_to = folder.path()}, spread};
  const zp::TrainingResult stopped = fit(fitting).result;
  CHECK((stopped.stopped && stopped.signal == 0));
  CHECK(stopped.checkpoint == folder.path() + "/000001-step-1");
  fitting.options.resume_from = folder.path();
  CHECK(fit(fitting).losses.size() == 2);
}

TEST_CASE("the first rank's clock makes all ranks save") {
  using std::chrono::milliseconds;
  const auto saves = [](milliseconds interval, milliseconds pause) {
    const TempFolder folder;
    Fitting fitting{{.steps = 3, .save_to = folder.path(), .save_interval = interval}, spread};
    fitting.options.on_step = [=](const auto&, const auto&) { std::this_thread::sleep_for(pause); };
    fit(fitting);
    return std::distance(std::filesystem::directory_iterator(folder.path()), {});
  };
  CHECK(saves(milliseconds(2), milliseconds(3)) == 3);
  CHECK(saves(std::chrono::hours(1), milliseconds(3)) == 1);
  CHECK(saves(milliseconds(0), milliseconds(3)) == 1);
}

TEST_CASE("an interim checkpoint lasts until the next, pushes out no other, and may fail") {
  CHECK(zp::TrainerOptions{}.interim_interval == std::chrono::minutes(30));
  const TempFolder folder;
  const std::string saves = folder.path() + "/saves";
  Events found, copied, warnings;
  Fitting fitting{
      {.steps = 6,
       .save_to = saves,
       .save_every = {.steps = 3},
       .saving = {.keep = 2, .copy = [&](const std::string& path) { copied.push_back(path); }},
       .on_warning = [&](const std::string& text) { warnings.push_back(text); },
       .interim_interval = std::chrono::milliseconds(1)}};
  const auto steps_saved = [&] {
    std::string steps;
    for (const std::string& path : zp::detail::CheckpointFolder(saves).checkpoints())
      steps += path.back();
    return steps;
  };
  fitting.options.on_step = [&](const auto&, const auto&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    found.push_back(steps_saved());
  };
  fit(fitting);
  CHECK(found == Events{"", "1", "12", "23", "34", "345"});
  CHECK(steps_saved() == "36");
  CHECK(copied.size() == 2);

  std::filesystem::remove_all(saves);
  fitting.options.on_step = [&](const zp::RunPosition& at, const auto&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (at.step <= 2) std::filesystem::remove_all(saves);
    if (at.step == 1) folder.write("saves", "a file in its place");
  };
  CHECK(fit(fitting).losses.size() == 6);
  REQUIRE(warnings.size() == 1);
  check_mentions(warnings[0], {saves, "without that interim checkpoint"});
}

TEST_CASE("if the last save fails, on_finish still runs, and then the error is thrown") {
  for (const bool background : {false, true}) {
    const TempFolder folder;
    const std::string saves = folder.path() + "/saves";
    Fitting fitting{{.steps = 2, .save_to = saves, .saving = {.background = background}},
                    {{.dp = 2}}};
    std::atomic<int> finished = 0;
    fitting.adjust = [&](zp::TrainerOptions& options, TowerEngine& engine) {
      options.on_finish = [&] { finished += all_weights(engine).empty() ? 0 : 1; };
      if (engine.rank().index() != 0) return;
      options.on_step = [&](const zp::RunPosition& at, const auto&) {
        if (at.step != 1) return;
        std::filesystem::remove_all(saves);
        folder.write("saves", "a file in its place");
      };
    };
    check_mentions(error_of([&] { fit(fitting); }), {saves});
    CHECK(finished == 2);
  }
}

TEST_CASE("a resume whose total is behind its checkpoint is an error, and a finished one is not") {
  const TempFolder folder;
  fit({{.steps = 3, .save_to = folder.path()}});
  const auto error_with = [&](Index steps, bool reset) {
    return error_of(
        [&] { fit({{.steps = steps, .resume_from = folder.path(), .reset_data = reset}}); });
  };
  check_mentions(error_with(2, false), {"already at step 3", "2 steps"});
  check_mentions(error_with(3, true), {"already at step 3"});
  CHECK(error_with(3, false).empty());
  CHECK(error_with(0, false).empty());
}

TEST_CASE("a run whose every step was skipped has failed, however short it is") {
  Fitting fitting{{.steps = 2, .on_finish = [] { FAIL_CHECK("it finished"); }}, {{.dp = 2}}};
  for (Regression& sample : fitting.data) sample.x[0] = NAN;
  check_mentions(error_of([&] { fit(fitting); }), {"not been finite since step 1"});
}

TEST_CASE("a resume on other data must say where to start, or take the weights alone") {
  const TempFolder folder;
  const Fitted first = fit({{.steps = 2, .save_to = folder.path()}});
  Events warnings;
  Fitting fitting{{.steps = 3,
                   .resume_from = folder.path(),
                   .on_warning = [&](const std::string& text) { warnings.push_back(text); }},
                  spread};
  CHECK(fit(fitting).result.position.samples == 10);
  CHECK(warnings.empty());

  fitting.loading.shuffle_seed = 2;
  check_mentions(error_of([&] { fit(fitting); }), {"8 samples of other data", "seed 1", "seed 2"});
  fitting.options.start_sample = 2;
  CHECK(fit(fitting).result.position.samples == 6);

  fitting.options.start_sample.reset();
  fitting.options.reset_data = true;
  CHECK(fit(fitting).result.position == zp::RunPosition{3, 4, "10 samples shuffled by seed 2"});
  fitting.options.restore = zp::Restore::weights;
  CHECK(fit(fitting).losses.size() == 3);
  fitting.options.steps = 0;
  CHECK(same_bits(fit(fitting).weights, first.weights));
  CHECK(warnings.empty());
}

TEST_CASE("a copy that fails is a warning, and training goes on") {
  const TempFolder folder;
  Events warnings;
  const Fitted fitted =
      fit({{.steps = 3,
            .save_to = folder.path(),
            .save_every = {.steps = 2},
            .saving = {.copy = [](const std::string&) { throw std::runtime_error("no route"); },
                       .copy_pause = std::chrono::milliseconds(1)},
            .on_warning = [&](const std::string& text) { warnings.push_back(text); }},
           {{.dp = 2}}});
  CHECK(fitted.losses.size() == 3);
  REQUIRE(warnings.size() == 2);
  check_mentions(warnings[1], {"step-3", "no route"});
}

TEST_CASE("too many steps in a row that are not finite end the run, before it saves") {
  const TempFolder folder;
  Fitting fitting{{.epochs = 2, .max_skipped = 3}, spread, {.global_batch = 1}};
  for (const std::size_t bad : {1U, 2U, 5U, 6U}) fitting.data[bad].x[0] = INFINITY;
  CHECK(fit(fitting).losses.size() == 20);
  fitting.data[7].x[0] = NAN;
  fitting.options.save_to = folder.path();
  fitting.options.save_every.steps = 4;
  check_mentions(error_of([&] { fit(fitting); }),
                 {"not been finite since step 6",
                  "The last good checkpoint is " + folder.path() + "/000001-step-4"});
  CHECK(zp::find_checkpoint(folder.path()) == folder.path() + "/000001-step-4");
}

TEST_CASE("options that cannot work are refused before the first step") {
  const TempFolder folder;
  const auto error_with = [&](zp::TrainerOptions options) {
    options.on_step = [](const auto&, const auto&) { FAIL_CHECK("it trained"); };
    return error_of([&] { fit({options, {{.dp = 2}}}); });
  };
  const std::string file = folder.write("file", "x");
  check_mentions(error_with({}), {"steps or epochs"});
  check_mentions(error_with({.steps = -1}), {"steps cannot be -1"});
  check_mentions(error_with({.steps = 1, .capture = true}), {"no graphs"});
  check_mentions(error_with({.steps = 1, .validate_every = {1}}), {"needs validation data"});
  check_mentions(error_with({.steps = 1, .save_every = {1}}), {"needs save_to"});
  check_mentions(error_with({.steps = 1, .save_to = file}), {file});
  check_mentions(error_with({.steps = 1, .resume_from = folder.path()}),
                 {"no complete checkpoint"});
  check_mentions(error_with({.steps = 1, .metrics = folder.path()}), {"metrics", folder.path()});
  check_mentions(error_with({.steps = 1, .tensorboard = file}), {file});

  Fitting fitting{{}, {{.dp = 2}}};
  fitting.adjust = [](auto& options, auto& engine) { options.steps = 3 + engine.rank().index(); };
  check_mentions(error_of([&] { fit(fitting); }), {"steps = 3", "steps = 4"});
  fitting.options = {.steps = 1, .resume_from = folder.path()};
  fitting.adjust = [](auto& options, auto& engine) {
    options.reset_data = engine.rank().index() == 1;
  };
  check_mentions(error_of([&] { fit(fitting); }), {"from the first sample"});
}

TEST_CASE("a copy may take longer than the ranks' deadline") {
  const TempFolder folder;
  bool copied = false;
  const auto slowly = [&](const std::string&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    copied = true;
  };
  Fitting fitting{{.steps = 1, .save_to = folder.path(), .saving = {.copy = slowly}}, {{.dp = 2}}};
  fitting.layout.launch.deadline = std::chrono::seconds(1);
  CHECK(fit(fitting).losses.size() == 1);  // which ends with a collective
  CHECK(copied);
}

TEST_CASE("a last validation that fails does not cost the run's weights") {
  for (const bool background : {false, true}) {
    const TempFolder folder;
    Fitting fitting{{.steps = 2, .save_to = folder.path(), .saving = {.background = background}},
                    {{.dp = 2}, 3}};
    fitting.held_out = regression_samples(4, 20);
    fitting.options.on_validation = [](const auto&, const auto&) { throw zp::Error("bad data"); };
    check_mentions(error_of([&] { fit(fitting); }), {"bad data"});
    CHECK(zp::find_checkpoint(folder.path()) == folder.path() + "/000001-step-2");
  }
}

TEST_CASE("a signal in the last step is reported, and a closed pipe ends nothing") {
  const TempFolder folder;
  const auto signal = [](const auto&, const auto&) {
    std::raise(SIGPIPE);
    std::raise(SIGTERM);
  };
  const Fitted fitted = fit({{.steps = 1, .save_to = folder.path(), .on_step = signal}});
  CHECK(fitted.result.stopped);
  CHECK(fitted.result.checkpoint == folder.path() + "/000001-step-1");
}

TEST_CASE("neither a finished run nor a new one pushes out the checkpoints that are there") {
  const TempFolder folder;
  Events warnings;
  Fitting fitting{{.steps = 2,
                   .save_to = folder.path(),
                   .save_every = {.steps = 1},
                   .saving = {.keep = 2},
                   .on_warning = [&](const std::string& text) { warnings.push_back(text); }},
                  {{.dp = 2}}};
  fit(fitting);
  check_mentions(error_of([&] { fit(fitting); }), {"checkpoints of another run"});
  fitting.options.resume_from = folder.path() + "/.";
  CHECK(fit(fitting).result.checkpoint == folder.path() + "/000002-step-2");
  CHECK(std::filesystem::exists(folder.path() + "/000001-step-1"));
  CHECK(warnings.empty());

  fitting.loading.global_batch = 2;
  fit(fitting);
  REQUIRE(warnings.size() == 1);
  check_mentions(warnings[0], {"global batch has changed from 4 to 2"});
}

}  // namespace test::trainer_test
