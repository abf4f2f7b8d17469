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

const Clock::time_point started = Clock::now();

bool has_whole_frozen_weights(const std::string& checkpoint) {
  try {
    zp::detail::CheckpointReader reader(checkpoint);
    for (const auto& [name, parameter] : reader.manifest().frozen_parameters())
      reader.read(name, 0, 0, parameter.shape.elements(), nullptr);
    return true;
  } catch (const zp::Error&) {
    return false;
  }
}

/// The copy gets its name only once it is whole and on the disk, so `--resume` takes that folder
/// too. Its checkpoints share their frozen weights as the originals do.
void copy_checkpoint(const fs::path& checkpoint, const std::string& to) {
  namespace detail = zp::detail;
  const detail::Manifest manifest =
      detail::ManifestParser::read(checkpoint.string() + detail::manifest_name);
  const detail::CheckpointFolder folder(to);
  folder.create();
  const detail::FolderClaim claim(to);
  detail::require_own_folder(to, manifest.history, /*excused=*/true);
  folder.discard_drafts();
  const std::string draft = folder.make_draft();
  if (const std::vector<std::string> all = folder.checkpoints(); !all.empty()) {
    const std::optional<detail::Manifest> last = detail::readable_manifest(all.back());
    if (last && last->frozen_shards == manifest.frozen_shards &&
        last->frozen_parameters() == manifest.frozen_parameters() &&
        has_whole_frozen_weights(all.back()))
      detail::link_frozen(draft, all.back(), *last);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint)) {
    const fs::path copy = draft / entry.path().filename();
    if (!fs::exists(copy)) detail::copy_file(entry.path(), copy);
  }
  folder.commit(draft, manifest.position.step);
}

}  // namespace

zp::TrainerOptions trainer_options(const Flags& flags) {
  const Outputs& outputs = flags.outputs;
  const Cadence saves = outputs.save.empty() ? Cadence{} : flags.saves;
  const bool periodic = saves.steps + saves.epochs > 0;
  zp::TrainerOptions options{
      .steps = flags.steps,
      .epochs = flags.epochs,
      .max_skipped = flags.max_skipped,
      .capture = flags.machine.capture,
      .save_to = outputs.save,
      .save_every = {saves.steps, saves.epochs},
      .saving = {.keep = outputs.keep, .background = periodic && !saves.foreground},
      .resume_from = flags.weights_only ? "" : flags.resume,
      .reset_data = flags.reset_data,
      .metrics = outputs.metrics,
      .tensorboard = outputs.tensorboard,
      .on_warning =
          [](const std::string& text) {
            std::fprintf(stderr, "train: warning: %s\n", text.c_str());
          },
      .start_sample = flags.start_sample};
  if (flags.validates()) {
    options.validate_every = {flags.eval_every, flags.eval_every_epochs};
    options.validation_batches = flags.eval_batches;
  }
  if (saves.interval) {
    options.save_interval = *saves.interval;
    options.interim_interval = {};
  }
  if (flags.stop_after) {
    options.should_stop = [end = started + *flags.stop_after] { return Clock::now() >= end; };
  }
  if (outputs.copy_to.empty()) return options;
  if (fs::weakly_canonical(fs::absolute(outputs.copy_to) / "x") ==
      fs::weakly_canonical(fs::absolute(outputs.save) / "x"))
    throw std::runtime_error("--copy-to and --save are the same folder");
  options.saving.copy = [to = outputs.copy_to](const std::string& from) {
    copy_checkpoint(from, to);
  };
  return options;
}

}  // namespace train
