#include "trainer_options.hpp"

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <stdexcept>

namespace train {
namespace {

namespace fs = std::filesystem;
namespace zp = zeropar;

using Clock = std::chrono::steady_clock;

constexpr Index default_steps = 100;
const Clock::time_point started = Clock::now();

/// The copy gets its name only once it is whole and on the disk, so `--resume` takes that folder
/// too.
void copy_checkpoint(const fs::path& checkpoint, const std::string& to) {
  const zp::detail::CheckpointFolder folder(to);
  folder.create();
  folder.discard_drafts();
  const std::string draft = folder.make_draft();
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint))
    zp::detail::copy_file(entry.path(), draft / entry.path().filename());
  const std::string name = checkpoint.filename();
  folder.commit(draft, std::stoll(name.substr(name.rfind('-') + 1)));
}

}  // namespace

zp::TrainerOptions trainer_options(const Flags& flags) {
  const bool periodic = flags.save_every + flags.save_every_epochs > 0;
  zp::TrainerOptions options{
      .steps = flags.epochs ? flags.steps : flags.steps.value_or(default_steps),
      .epochs = flags.epochs,
      .max_skipped = flags.max_skipped,
      .capture = flags.capture,
      .validate_every = {flags.eval_every, flags.eval_every_epochs},
      .validation_batches = flags.eval_batches,
      .save_to = flags.save,
      .save_every = {flags.save_every, flags.save_every_epochs},
      .saving = {.keep = flags.keep, .background = periodic && !flags.save_foreground},
      .metrics = flags.metrics,
      .tensorboard = flags.tensorboard,
      .on_warning = [](const std::string& text) {
        std::fprintf(stderr, "train: warning: %s\n", text.c_str());
      }};
  options.save_interval = flags.save_interval.value_or(options.save_interval);
  if (flags.stop_after) {
    options.should_stop = [end = started + *flags.stop_after] { return Clock::now() >= end; };
  }
  if (flags.auto_resume && zp::find_checkpoint(flags.save)) {
    options.resume_from = flags.save;
  } else {
    options.resume_from = flags.resume;
    options.restore = flags.weights_only ? zp::Restore::weights : zp::Restore::everything;
    options.reset_data = flags.reset_data;
  }
  if (flags.copy_to.empty()) return options;
  if (fs::weakly_canonical(fs::absolute(flags.copy_to) / "x") ==
      fs::weakly_canonical(fs::absolute(flags.save) / "x"))
    throw std::runtime_error("--copy-to and --save are the same folder");
  options.saving.copy = [to = flags.copy_to](const std::string& from) {
    copy_checkpoint(from, to);
  };
  return options;
}

}  // namespace train
