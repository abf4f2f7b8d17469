#pragma once

// The trainer's loop, compiled once per back end. It never sees the model, the loss or the data.

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "zeropar/train/data/sample_order.hpp"
#include "zeropar/train/trainer/health.hpp"
#include "zeropar/train/trainer/metrics.hpp"
#include "zeropar/train/trainer/options.hpp"
#include "zeropar/train/trainer/progress.hpp"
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
  std::function<Averages()> validate;  // null without validation data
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
    at().samples = task.order.resumed_at(at().samples);
    const Index by_epochs = options.epochs ? task.order.steps_until(*options.epochs, at().samples)
                                           : SampleOrder::endless;
    last_step_ =
        std::clamp(options.steps.value_or(SampleOrder::endless), at().step, at().step + by_epochs);
    // Two epochs' steps hold a whole epoch, wherever they start.
    health_.emplace(Range{at().step, last_step_}, task.order.steps_until(2), options.max_skipped,
                    training.loss_scale().dynamic);
    progress_.emplace(leads() ? options.progress : nullptr, Range{at().step, last_step_},
                      options.steps_per_print);
    if (at().step > 0) progress_->print(concat("resumed at step ", at().step));
    rank_.all_or_none("opening the logs", [&] {
      if (leads() && !options.tensorboard.empty())
        events_.emplace(options.tensorboard, at().step + 1);
      if (leads() && !options.metrics.empty()) metrics_.emplace(options.metrics, at().step);
    });
  }

  TrainingResult run() {
    std::optional<StopSignals> signals;
    if (saver_) signals.emplace();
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
  static constexpr const char* batch_note = "global_batch";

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
    require(saved.step <= SampleOrder::endless && saved.samples <= SampleOrder::endless,
            options_.resume_from, " is at a step or sample that no run reaches");
    // A run that is just at its total is finished, and a total of 0 asks for no step.
    const Index total = options_.steps.value_or(0);
    require(total == 0 || total > saved.step || (total == saved.step && !options_.reset_data),
            options_.resume_from, " is already at step ", saved.step, ", so a run of ", total,
            " steps in all would take none; the total includes the checkpoint's steps");
    if (options_.reset_data) {
      saved.samples = 0;
    } else if (saved.data != task_.data) {
      warn(concat("the data has changed from ", saved.data, " to ", task_.data,
                  "; going on from sample ", saved.samples, ", since its position was not reset"));
    }
    const auto batch = saved.notes.extract(batch_note);
    if (batch && batch.mapped() != concat(task_.order.global_batch()))
      warn(concat("the global batch has changed from ", batch.mapped(), " to ",
                  task_.order.global_batch()));
    saved.data = task_.data;
    at() = std::move(saved);
  }

  /// The checkpoint that was just loaded needs no second copy, and another run's are not ours to
  /// delete.
  void look_at_save_folder() {
    const TrainerOptions& o = options_;
    const bool resumed = !o.resume_from.empty() && o.restore == Restore::everything;
    std::string loaded;
    rank_.all_or_none("looking at the checkpoint folder", [&] {
      const auto newest = leads() ? find_checkpoint(o.save_to) : std::nullopt;
      if (!newest) return;
      if (resumed) {
        std::error_code absent;
        const std::string source = find_checkpoint(o.resume_from).value_or("");
        if (!o.reset_data && std::filesystem::equivalent(*newest, source, absent)) loaded = *newest;
        return;
      }
      const std::string earlier = concat(o.save_to, " has checkpoints of an earlier run");
      require(o.saving.keep == 0, earlier, ", which keeping only ", o.saving.keep,
              " would delete; resume from them, or save elsewhere");
      warn(earlier + "; this one starts anew, and a resume will take its checkpoints instead");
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
    save();
    if (!options_.saving.background) finish_save();
    clock_ = Clock::now();
  }

  /// A wish to stop that comes between two votes is kept for the next.
  Wishes wishes() {
    wished_ = wished_ || (options_.should_stop && options_.should_stop());
    if (!saver_) return {.stop = wished_};
    wished_ = wished_ || (leads() && path_exists(stop_file()));
    const std::chrono::milliseconds interval = options_.save_interval;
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

  void finish() {
    // The file has been obeyed, and must not stop the next run too.
    if (std::error_code absent; saver_ && leads()) std::filesystem::remove(stop_file(), absent);
    if (result_.stopped && last_save_error_.empty()) {
      return progress_->print(
          concat("stopped at step ", at().step, saver_ ? ", saved as " + result_.checkpoint : ""));
    }
    try {
      if (options_.on_finish) options_.on_finish();
    } catch (const Error& error) {
      if (last_save_error_.empty()) throw;
      last_save_error_ += concat("; and then: ", error.what());
    }
    if (last_save_error_.empty()) return;
    rank_.all_or_none("the last save", [&] { throw Error(last_save_error_); });
  }

  /// Waits for the step whose report is unread, if there is one, and logs it.
  void settle(bool then_validate = false) {
    if (!unread_) return;
    StepRecord record = *std::exchange(unread_, std::nullopt);
    const Averages averages = record.report.averages();
    const Clock::time_point now = Clock::now();
    record.seconds = std::chrono::duration<double>(now - std::exchange(clock_, now)).count();
    if (!record.report.skipped()) epoch_ += averages;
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
    rank_.all_or_none("the run's failure", [&] { fail(cause); });
  }

  const Averages& validate() {
    const Averages& averages = result_.validation.emplace(task_.validate());
    if (averages.weight() == 0.0 && averages.loss() == 0.0F) {
      if (saver_) save();
      finish_save();
      give_up("nothing in the validation data counts towards the loss; check its mask and labels");
    }
    if (options_.on_validation) options_.on_validation(at(), averages);
    return averages;
  }

  void save() {
    if (std::exchange(saved_step_, at().step) == at().step) return;
    finish_save();
    RunPosition position = at();
    position.notes[batch_note] = concat(task_.order.global_batch());
    saving_ = attempt([&] { saver_->save(training_, position); });
    saved_at_ = Clock::now();
  }

  void finish_save() {
    if (!std::exchange(saving_, false)) return;
    if (!attempt([&] { result_.checkpoint = saver_->wait(); })) return;
    warn_of_failed_copies();
    if (options_.on_checkpoint) options_.on_checkpoint(result_.checkpoint);
  }

  /// A save's error ends the run at once, except after the last step, where `on_finish` may still
  /// keep the weights.
  template <class Saving>
  bool attempt(const Saving& saving) {
    try {
      saving();
      return true;
    } catch (const Error& error) {
      if (at().step != last_step_) throw;
      last_save_error_ = error.what();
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
  Index rated_epoch_ = -1, saved_step_ = -1;
  bool saving_ = false, wished_ = false;
};

template <Backend B>
TrainingResult run_training(TrainingState<B>& training, const TrainerOptions& options,
                            const TrainingTask& task) {
  return TrainingRun<B>(training, options, task).run();
}

}  // namespace zeropar::detail
