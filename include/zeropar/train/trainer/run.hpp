#pragma once

// The trainer's loop, compiled once per back end. It never sees the model, the loss or the data.

#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "zeropar/data/sample_order.hpp"
#include "zeropar/train/trainer/health.hpp"
#include "zeropar/train/trainer/metrics.hpp"
#include "zeropar/train/trainer/options.hpp"
#include "zeropar/train/trainer/progress.hpp"
#include "zeropar/train/trainer/resumption.hpp"
#include "zeropar/train/trainer/vote.hpp"

namespace zeropar::detail {

struct TakenStep {
  StepReport report;
  std::optional<Index> tokens_per_sample;
};

struct TrainingTask {
  SampleOrder order;
  std::string data;  // its identity
  std::function<TakenStep(Index position)> step;
  std::function<float(Index position)> loss_at;  // of a step's batch, without training on it
  std::function<Averages()> validate;            // null without validation data
  std::string validation_data;
};

template <Backend B>
class TrainingRun {
 public:
  /// Resumes, and opens every output, so that a bad path fails before the first step.
  TrainingRun(TrainingState<B>& training, const TrainerOptions& options, const TrainingTask& task)
      : training_(training), rank_(training.rank()), options_(options), task_(task), vote_(rank_) {
    check_options();
    if (!options.save_to.empty()) saver_.emplace(rank_, options.save_to, options.saving);
    result_.position.data = task.data;
    if (!options.resume_from.empty()) resume();
    if (saver_) look_at_save_folder();
    if (options.on_start) options.on_start();
    if (options.steps != 0) at().samples = task.order.resumed_at(at().samples);
    const Index by_epochs = options.epochs ? task.order.steps_until(*options.epochs, at().samples)
                                           : SampleOrder::endless;
    last_step_ =
        std::clamp(options.steps.value_or(SampleOrder::endless), at().step, at().step + by_epochs);
    // Two epochs' steps hold a whole epoch, wherever they start.
    health_.emplace(Range{at().step, last_step_}, task.order.steps_until(2), options.max_skipped,
                    training.loss_scale().dynamic, notes_.learned && !moves_in_data());
    progress_.emplace(leads() ? options.progress : nullptr, Range{at().step, last_step_},
                      options.steps_per_print);
    if (at().step > 0) {
      const bool is_over = at().step == last_step_ && !only_loads(options);
      progress_->print(
          concat("resumed at step ", at().step,
                 is_over ? ", where the run ends; ask for more steps or epochs to go on" : ""));
    }
    rank_.all_or_none("opening the logs", [&] {
      if (leads() && !options.tensorboard.empty())
        events_.emplace(options.tensorboard, at().step + 1);
      if (leads() && !options.metrics.empty())
        metrics_.emplace(options.metrics, at().step, notes_.metrics);
    });
    engines_limit_ = std::exchange(training.max_skipped(), 0);
  }
  TrainingRun(const TrainingRun&) = delete;
  TrainingRun& operator=(const TrainingRun&) = delete;
  ~TrainingRun() { training_.max_skipped() = engines_limit_; }

  TrainingResult run() {
    std::optional<StopSignals> signals;
    if (saver_) signals.emplace();
    const bool claims_a_result = options_.steps != 0 || options_.on_finish;
    if (at().step == last_step_ && at().step > 0 && claims_a_result && !notes_.learned)
      give_up(concat(options_.resume_from, " has had no update in which anything counted"));
    if (at().step == last_step_ && task_.validate) {
      progress_->print_validation(at().step, validate());
    }
    saved_at_ = clock_ = Clock::now();
    while (at().step < last_step_ && !result_.stopped) advance();
    settle();
    if (saver_) {
      save();
      finish_save();
      saver_->wait_for_copies();
      warn_of_failed_copies();
    }
    require_usable_weights();
    if (saver_) {
      vote_.cast({.signal = StopSignals::received()});  // the caller must hear of a late one too
      obey(vote_.outcome());
    }
    signals.reset();
    finish();
    return result_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  /// A GPU must have the next step queued before the host waits for anything of this one.
  static constexpr bool runs_ahead = !B::is_host;
  static constexpr const char* empty_validation =
      "nothing in the validation data counts towards the loss; check its mask and labels";

  bool leads() const { return rank_.index() == 0; }
  RunPosition& at() { return result_.position; }

  void check_options() {
    const TrainerOptions& o = options_;
    Agreement all;
    const auto state = [&](const char* name, std::optional<Index> value, Index least) {
      require(value.value_or(least) >= least && value.value_or(0) <= SampleOrder::endless,
              "TrainerOptions: ", name, " cannot be ", value.value_or(0));
      all.state(name, " = ", value ? concat(*value) : "its default");
    };
    state("steps", o.steps, 0);
    state("epochs", o.epochs, 0);
    state("max_skipped", o.max_skipped, 1);
    state("validate_every.steps", o.validate_every.steps, 0);
    state("validate_every.epochs", o.validate_every.epochs, 0);
    state("validation_batches", o.validation_batches, 1);
    state("save_every.steps", o.save_every.steps, 0);
    state("save_every.epochs", o.save_every.epochs, 0);
    state("steps_per_print", o.steps_per_print, 1);
    state("save_interval", o.save_interval.count(), 0);
    state("interim_interval", o.interim_interval.count(), 0);
    state("start_sample", o.start_sample, 0);
    for (const auto& [name, value] : o.saving.description) {
      // Hosts may know a file by different paths.
      all.state("the run's ", name, value.find('/') == std::string::npos ? " = " + value : "");
    }
    all.state(o.on_finish ? "an on_finish" : "no on_finish");
    all.state("the data ", task_.data);
    all.state("a global batch of ", task_.order.global_batch());
    all.state(task_.validate ? "the validation data " + task_.validation_data : "no validation");
    all.state(o.save_to.empty()     ? "no folder to save to"
              : o.saving.background ? "saves in the background"
                                    : "saves in the foreground");
    all.state(o.resume_from.empty()           ? "a new run"
              : o.restore == Restore::weights ? "a new run from saved weights"
              : o.reset_data                  ? "a resumed run from the first sample"
                                              : "a resumed run");
    rank_.require_agreement(all);
    require(o.steps || o.epochs, "TrainerOptions: set steps or epochs");
    require(!o.save_to.empty() || o.save_every.steps + o.save_every.epochs == 0,
            "TrainerOptions: save_every needs save_to");
    require(task_.validate || o.validate_every.steps + o.validate_every.epochs == 0,
            "TrainerOptions: validate_every needs validation data");
  }

  void resume() {
    RunPosition saved = load_checkpoint(training_, options_.resume_from, options_.restore);
    if (options_.restore == Restore::weights) return;
    notes_ = TrainerNotes::take_from(saved);
    at() = resumed_position(std::move(saved), options_, task_.order, task_.data);
    if (options_.steps == 0) return;
    const std::string batch = concat(task_.order.global_batch());
    if (!notes_.global_batch.empty() && notes_.global_batch != batch)
      warn(concat("the global batch has changed from ", notes_.global_batch, " to ", batch));
    notes_.global_batch = batch;
  }

  bool moves_in_data() const { return options_.reset_data || options_.start_sample; }

  /// The folder must be this run's, and the checkpoint that was just loaded needs no second copy.
  void look_at_save_folder() {
    const TrainerOptions& o = options_;
    const bool resumed = !o.resume_from.empty() && o.restore == Restore::everything;
    std::string loaded;
    rank_.all_or_none("looking at the checkpoint folder", [&] {
      const auto newest = leads() ? find_checkpoint(o.save_to) : std::nullopt;
      if (!newest) return;
      require(*newest != o.save_to, o.save_to,
              " is one checkpoint; save to the folder that holds it");
      const std::string source = resumed ? find_checkpoint(o.resume_from).value_or("") : "";
      std::error_code absent;
      if (!moves_in_data() && std::filesystem::equivalent(*newest, source, absent))
        loaded = *newest;
      // What came after a checkpoint of this folder may be damaged, or of format 1.
      if (!resumed || !std::filesystem::equivalent(source + "/..", o.save_to, absent))
        require_own_folder(o.save_to, training_.lineage());
    });
    result_.checkpoint = rank_.first_text(loaded, "a checkpoint's name");
    if (!result_.checkpoint.empty()) saved_step_ = at().step;
  }

  void advance() {
    const SampleOrder& order = task_.order;
    const Range samples = order.step_from(at().samples);
    const Index epoch = order.epoch_of(samples.begin);
    if (options_.epoch_lr && std::exchange(rated_epoch_, epoch) != epoch)
      training_.rates().set(static_cast<float>(options_.epoch_lr(epoch)));

    if (runs_ahead) vote_.cast(wishes());
    const TakenStep taken = task_.step(samples.begin);
    settle();
    unread_position_ = samples.begin;
    ++at().step;
    at().samples = order.resumed_at(samples.end);
    unread_ =
        StepRecord{at().step, epoch + 1, taken.report, samples.size(), taken.tokens_per_sample};
    if (unread_->tokens) *unread_->tokens *= samples.size();
    if (options_.on_step) options_.on_step(at(), taken.report);

    const Index epochs = order.epoch_of(at().samples);
    const auto is_due = [&](Every every) {
      return (every.steps > 0 && at().step % every.steps == 0) ||
             (every.epochs > 0 && epochs / every.epochs > epoch / every.epochs);
    };
    const bool last = at().step == last_step_;
    const bool validates = task_.validate && (last || is_due(options_.validate_every));
    const bool saves = is_due(options_.save_every);
    const bool pauses = validates || saves || epochs > epoch;
    if (!runs_ahead || pauses) settle(validates);
    if (epochs > epoch) {
      const Averages averages = std::exchange(epoch_, {});
      if (options_.on_epoch) options_.on_epoch(epochs, averages);
    }
    if (saves) save();
    if (saving_ && (!options_.saving.background || saver_->ready())) finish_save();
    if (pauses) clock_ = Clock::now();

    if (!runs_ahead || pauses) vote_.cast(wishes());
    const Wishes wished = vote_.outcome();
    if (last) return;
    obey(wished);
    if (!wished.save || wished.stop) return;
    settle();
    save(options_.save_interval.count() > 0 ? Save::regular : Save::interim);
    if (!options_.saving.background) finish_save();
    clock_ = Clock::now();
  }

  /// A wish to stop that comes between two votes is kept for the next.
  Wishes wishes() {
    wished_ = wished_ || (options_.should_stop && options_.should_stop());
    if (!saver_) return {.stop = wished_};
    wished_ = wished_ || (leads() && path_exists(stop_file()));
    const std::chrono::milliseconds interval =
        options_.save_interval.count() > 0 ? options_.save_interval : options_.interim_interval;
    const auto unsaved =
        std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - saved_at_);
    return {leads() && interval.count() > 0 && unsaved >= interval, wished_,
            StopSignals::received()};
  }

  void obey(const Wishes& wished) {
    result_.stopped = result_.stopped || wished.stop;
    if (result_.signal == 0) result_.signal = wished.signal;
  }

  std::string stop_file() const { return options_.save_to + "/STOP"; }

  /// No later step vouches for the last update, so the batch that it came from is tried again. A
  /// run that has taken no step since its resume does not know that batch, and tries the first two.
  void require_usable_weights() {
    if (at().step == 0 || !(saver_ || options_.on_finish)) return;
    const auto is_finite_at = [&](Index position) {
      return std::isfinite(task_.loss_at(position));
    };
    if (tried_position_ ? !is_finite_at(*tried_position_)
                        : !is_finite_at(0) && !is_finite_at(task_.order.step_from(0).end)) {
      give_up(concat("the weights after step ", at().step,
                     " give a loss that is not finite; lower the learning rate",
                     training_.loss_scale().dynamic ? ", or train in bf16" : ""));
    }
    if (saver_) saver_->confirm();
  }

  void finish() {
    // The file has been obeyed, and must not stop the next run too.
    if (std::error_code absent; saver_ && leads()) std::filesystem::remove(stop_file(), absent);
    if (result_.stopped && last_save_error_.empty()) {
      return progress_->print(
          concat("stopped at step ", at().step, saver_ ? ", saved as " + result_.checkpoint : ""));
    }
    std::string error = last_save_error_;
    if (error.empty() && validation_is_empty_) error = concat("zeropar: ", empty_validation);
    try {
      if (options_.on_finish) options_.on_finish();
    } catch (const Error& later) {
      if (error.empty()) throw;
      error += concat("; and then: ", later.what());
    }
    if (!error.empty()) rank_.all_or_none("the run's end", [&] { throw Error(error); });
  }

  /// Waits for the step whose report is unread, if there is one, and logs it.
  void settle(bool then_validate = false) {
    if (!unread_) return;
    StepRecord record = *std::exchange(unread_, std::nullopt);
    const Averages averages = record.report.averages();
    const Clock::time_point now = Clock::now();
    record.seconds = std::chrono::duration<double>(now - std::exchange(clock_, now)).count();
    if (!record.report.skipped()) epoch_ += averages;
    // Until a step is applied, a skipped one's batch is the best that there is to try.
    has_applied_ = has_applied_ || !record.report.skipped();
    if (!record.report.skipped() || !has_applied_) tried_position_ = unread_position_;
    if (saver_ && !record.report.skipped()) saver_->confirm();
    const std::string fault = health_->fault_after(record);
    if (then_validate && fault.empty()) {
      if (saver_ && record.step == last_step_) save();  // a failed validation must not cost the run
      record.validation = validate();
    }
    progress_->add(record);
    write_to(metrics_, [&] { metrics_->add(record); });
    write_to(events_, [&] { events_->add(record.step, tensorboard_scalars(record)); });
    if (!fault.empty()) give_up(fault);
  }

  /// Training is worth more than its logs, so one that cannot be written is closed.
  template <class Log, class Write>
  void write_to(std::optional<Log>& log, const Write& write) {
    try {
      if (log) write();
    } catch (const Error& error) {
      log.reset();
      warn(concat(error.what(), "; training goes on without that log"));
    }
  }

  /// Every rank gets here, and none may end the job before the first has logged the step.
  void give_up(const std::string& cause) {
    finish_save();
    const Index updates = training_.read_step_state().applied_updates;
    std::string good = saver_ ? saver_->last_good(training_) : "";
    rank_.all_or_none("the run's failure", [&] {
      if (!leads()) return;
      if (good.empty() && !options_.resume_from.empty()) {
        const std::filesystem::path resumed = find_checkpoint(options_.resume_from).value_or(".");
        const CheckpointFolder folder(std::filesystem::canonical(resumed).parent_path());
        good = Retention(folder, 0).last_good(training_.lineage(), updates);
      }
      fail(cause, good.empty() ? "" : ". The last good checkpoint is ", good);
    });
  }

  /// Validation data in which nothing counts fails the run, but only once its work is kept.
  const Averages& validate() {
    const Averages& averages = result_.validation.emplace(task_.validate());
    if (!data_counts(averages) && !std::exchange(validation_is_empty_, true) &&
        at().step != last_step_)
      warn(concat(empty_validation, ". Training goes on, and will end with this error"));
    if (options_.on_validation) options_.on_validation(at(), averages);
    return averages;
  }

  void save(Save kind = Save::regular) {
    if (std::exchange(saved_step_, at().step) == at().step) return;
    finish_save();
    RunPosition position = at();
    notes_.learned = notes_.learned || health_->learned();
    if (metrics_) notes_.metrics = metrics_->identity();
    if (options_.metrics.empty() && notes_.metrics.empty()) notes_.metrics = "none";
    notes_.add_to(position);
    save_kind_ = kind;
    saving_ = attempt([&] { saver_->save(training_, position, kind); });
    saved_at_ = Clock::now();
  }

  void finish_save() {
    if (!std::exchange(saving_, false)) return;
    if (!attempt([&] { result_.checkpoint = saver_->wait(); })) return;
    warn_of_failed_copies();
    if (options_.on_checkpoint) options_.on_checkpoint(result_.checkpoint);
  }

  /// A save's error ends the run at once, except after the last step, where `on_finish` may still
  /// keep the weights, and in a save that nobody asked for.
  template <class Saving>
  bool attempt(const Saving& saving) {
    try {
      saving();
      return true;
    } catch (const Error& error) {
      if (save_kind_ == Save::interim) {
        warn(concat(error.what(), "; training goes on without that interim checkpoint"));
      } else if (at().step == last_step_) {
        last_save_error_ = error.what();
      } else {
        throw;
      }
      return false;
    }
  }

  void warn_of_failed_copies() {
    for (const std::string& failure : saver_->failed_copies()) warn(failure);
  }

  void warn(const std::string& text) {
    if (progress_) progress_->clear_bar();
    if (leads() && options_.on_warning) options_.on_warning(text);
  }

  TrainingState<B>& training_;
  Rank<B>& rank_;
  const TrainerOptions& options_;
  const TrainingTask& task_;
  Vote<B> vote_;
  std::optional<CheckpointSaver<B>> saver_;
  std::optional<ProgressDisplay> progress_;
  std::optional<RunHealth> health_;
  std::optional<MetricsFile> metrics_;
  std::optional<EventFile> events_;

  TrainingResult result_;
  Index last_step_ = 0;
  std::optional<StepRecord> unread_;
  Clock::time_point clock_;  // when the step before `unread_` ended
  Averages epoch_;
  Clock::time_point saved_at_;
  std::string last_save_error_;
  TrainerNotes notes_{concat(task_.order.global_batch())};
  Index rated_epoch_ = -1, saved_step_ = -1;
  Index unread_position_ = 0;            // in the data
  std::optional<Index> tried_position_;  // of the last step that was applied
  Index engines_limit_ = 0;              // on skipped steps, which is off during the run
  Save save_kind_ = Save::regular;
  bool saving_ = false, wished_ = false, has_applied_ = false, validation_is_empty_ = false;
};

template <Backend B>
TrainingResult run_training(TrainingState<B>& training, const TrainerOptions& options,
                            const TrainingTask& task) {
  return TrainingRun<B>(training, options, task).run();
}

}  // namespace zeropar::detail
