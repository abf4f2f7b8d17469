#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/comm/deadline.hpp"
#include "zeropar/io/checkpoint/claim.hpp"
#include "zeropar/io/checkpoint/copier.hpp"
#include "zeropar/io/checkpoint/retention.hpp"
#include "zeropar/train/engine_arrays.hpp"
#include "zeropar/train/run_identity.hpp"

namespace zeropar {

/// The options of a `CheckpointSaver`.
struct SaveOptions {
  /// The number of this run's checkpoints to keep in the folder; 0 keeps all. An old one is deleted
  /// only after a newer one is complete and has proved usable, and never while it is being copied.
  int keep = 0;
  /// If true, `save` returns as soon as each rank has copied its shards to host memory, and the
  /// files are written in the background. State that is offloaded to a disk would not fit in such
  /// a copy, so it is always saved in the foreground.
  bool background = false;
  /// Called with the path of each finished checkpoint, for example to upload it. It runs on rank 0,
  /// on a separate thread. If it throws, it is tried up to `copy_attempts` times in all, with a
  /// pause that starts at `copy_pause` and doubles. A failed copy does not stop the run.
  std::function<void(const std::string& checkpoint)> copy{};
  int copy_attempts = 4;
  std::chrono::milliseconds copy_pause = std::chrono::seconds(5);
  /// How long a file that one host wrote to shared storage may take to become visible on another.
  std::chrono::milliseconds storage_delay = std::chrono::seconds(90);
  /// Your own key-value pairs, such as the settings that the program needs to resume the run. They
  /// are stored in each checkpoint, and `find_description` reads them back.
  std::map<std::string, std::string> description{};
};

/// Says whether a checkpoint is a regular one or a temporary one.
enum class Save : std::uint8_t {
  regular,
  interim,  // kept only until the next one; it is not copied, and does not count towards `keep`
};

/// Saves checkpoints into a folder that all ranks share, and locks that folder against other jobs.
/// Its calls are collective unless they say otherwise. If one fails, every rank gets the error,
/// earlier checkpoints are untouched, and the engine can continue.
template <class B>
class CheckpointSaver {
 public:
  /// Creates the folder, and checks that every rank can see it and write to it. Throws if another
  /// job is saving there.
  CheckpointSaver(Rank<B>& rank, const std::string& folder, const SaveOptions& options = {})
      : rank_(rank),
        folder_(folder),
        options_(options),
        retention_(folder_, options.keep),
        copier_(options.copy, options.copy_attempts, options.copy_pause) {
    detail::require(options.keep >= 0 && options.copy_attempts >= 1,
                    "SaveOptions: keep cannot be negative, and copy_attempts must be at least 1");
    rank_.all_or_none("claiming the checkpoint folder", [&] {
      if (!leads()) return;
      folder_.create();
      claim_ = detail::FolderClaim::take(folder, &rank);
    });
    require_shared();
  }
  CheckpointSaver(const CheckpointSaver&) = delete;
  CheckpointSaver& operator=(const CheckpointSaver&) = delete;

  /// A background save still completes if the other ranks finish within `storage_delay`, but only
  /// `wait` reports whether it did. The destructor also waits for pending copies.
  ~CheckpointSaver() {
    if (!written_.valid() || write_failed()) return;
    // After an exception the peers may be gone, and the error must not wait long.
    const std::chrono::milliseconds patience =
        std::uncaught_exceptions() > 0 ? std::chrono::seconds(5) : options_.storage_delay;
    committed_.wait_for(std::min(patience, options_.storage_delay));
  }

  /// Saves a checkpoint of `model`, which is an `Engine`, a `ParallelModel` or a
  /// `ShardedOptimizer`. It first calls `wait` for the previous save. Only rank 0's `position` is
  /// stored.
  template <class Model>
  void save(Model& model, const RunPosition& position, Save kind = Save::regular) {
    save_state(detail::StateAccess::of(model), position, kind);
  }

  /// Declares that the last saved weights have proved usable, for example because a later step was
  /// not skipped. The older checkpoint that was kept as a fallback is then deleted now, rather than
  /// at the next save. This call is not collective.
  void confirm() {
    if (std::exchange(confirmed_, true)) return;
    const std::lock_guard lock(pruning_);
    ++proven_updates_;
    if (!committing_) try_to_prune();
  }

  /// Returns the path of this run's newest checkpoint after which training continued with finite
  /// gradients, or an empty string if there is none.
  template <class Model>
  std::string last_good(Model& model) {
    detail::TrainingState<B>& training = detail::StateAccess::of(model);
    const Index updates = training.read_step_state().applied_updates;
    std::string path;
    rank_.all_or_none("looking for a good checkpoint", [&] {
      const std::lock_guard lock(pruning_);
      if (leads()) path = retention_.last_good(training.lineage(), updates);
    });
    return rank_.first_text(path, "a checkpoint's name");
  }

  /// Returns whether `wait` would return or throw without blocking. All ranks get the same answer.
  /// It never waits for the storage, but during a save it waits for the device and exchanges a few
  /// bytes.
  bool ready() {
    if (!written_.valid()) return true;
    if (on_any_rank(!is_ready(written_))) return false;
    if (on_any_rank(write_failed())) return true;
    const auto now = std::chrono::steady_clock::now();
    if (!all_written_) all_written_ = now;
    if (now - *all_written_ > options_.storage_delay) worker_.request_stop();
    return !on_any_rank(!is_ready(committed_));
  }

  /// Waits for a background save, and throws if it failed. Returns the path of the last saved
  /// checkpoint. The save completes whether or not you call this.
  const std::string& wait() {
    if (!written_.valid()) return last_;
    try {
      rank_.all_or_none("writing a checkpoint", [&] { std::exchange(written_, {}).get(); });
      std::string path;
      rank_.all_or_none("finishing a checkpoint", [&] { path = await_commit(); });
      last_ = rank_.first_text(path, "a checkpoint's name");
    } catch (...) {
      worker_ = {};
      committing_ = false;
      if (leads()) detail::CheckpointFolder::discard(draft_);
      throw;
    }
    worker_ = {};
    return last_;
  }

  /// Waits until `SaveOptions::copy` has handled all finished saves. This may take longer than the
  /// deadline of a collective.
  void wait_for_copies() {
    while (on_any_rank(copier_.busy())) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }

  /// Returns the copies that have failed their last attempt since the previous call. This call is
  /// not collective, and only rank 0 has any to report.
  std::vector<std::string> failed_copies() { return copier_.take_failures(); }

 private:
  bool leads() const { return rank_.index() == 0; }

  bool on_any_rank(bool mine) {
    return !rank_.first_text(mine ? "yes" : "", "a checkpoint's progress").empty();
  }

  template <class Future>
  static bool is_ready(const Future& future) {
    return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  /// Waits for this rank's part.
  bool write_failed() const {
    try {
      written_.get();
      return false;
    } catch (...) {
      return true;
    }
  }

  /// Returns its path by way of this rank's own folder, which may not be the one that rank 0 means.
  std::string make_draft() {
    std::string draft;
    rank_.all_or_none("starting a checkpoint", [&] {
      if (!leads()) return;
      folder_.create();
      folder_.discard_drafts();
      draft = folder_.make_draft();
    });
    draft = rank_.first_text(draft, "a checkpoint's name");
    return folder_.path() + draft.substr(draft.rfind('/'));
  }

  void await_storage(const std::string& path) const {
    for (detail::Deadline limit(options_.storage_delay); !detail::path_exists(path);) {
      detail::require(!limit.expired(), "rank ", rank_.index(), " does not see ", path,
                      ", which rank 0 made; save to a folder that all hosts share");
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  void require_shared() {
    const std::string draft = make_draft();
    try {
      rank_.all_or_none("checking the checkpoint folder", [&] {
        await_storage(draft);
        detail::replace_file(detail::concat(draft, "/", rank_.index()), "?", /*flush=*/false);
      });
    } catch (...) {
      if (leads()) detail::CheckpointFolder::discard(draft);
      throw;
    }
    if (leads()) detail::CheckpointFolder::discard(draft);
  }

  void save_state(detail::TrainingState<B>& training, const RunPosition& position, Save kind) {
    training.require_between_steps("saving a checkpoint");
    wait();
    rank_.synchronize();
    detail::note_save(training.lineage(), training.model());
    history_ = training.lineage();
    proven_updates_ = training.read_step_state().applied_updates;
    training.lineage().stored_updates = proven_updates_;
    try_to_prune();  // first, so that the disk need not hold one more
    draft_ = make_draft();
    // State that lives on a disk would not fit in memory as a snapshot.
    const bool background = options_.background && !training.state().uses_disk();
    detail::Manifest own;
    std::vector<detail::ShardArray> arrays;
    try {
      const std::optional<detail::Manifest> linked = link_frozen(training.lineage().loaded_from);
      const bool writes_frozen = !on_any_rank(linked.has_value());
      rank_.all_or_none("preparing a checkpoint", [&] {
        own = detail::EngineArrays<B>(training).describe(position, writes_frozen, arrays);
        own.description = options_.description;
        own.interim = kind == Save::interim;
        if (linked) {
          own.parameters.merge(linked->frozen_parameters());
          own.frozen_shards = linked->frozen_shards;
        }
        detail::ManifestParser::parse(
            detail::manifest_text({.position = position, .history = history_}),
            "the run's position");
        if (background) detail::detach(arrays);
      });
    } catch (...) {
      if (leads()) detail::CheckpointFolder::discard(draft_);
      throw;
    }
    confirmed_ = false;
    committing_ = true;
    all_written_.reset();

    std::packaged_task<void()> write(
        [this, own = std::move(own), arrays = std::move(arrays)]() mutable {
          await_storage(draft_);
          detail::write_shard(draft_, rank_.index(), std::move(own), std::exchange(arrays, {}));
        });
    std::packaged_task<std::string(std::stop_token)> commit(
        [this, kind](const std::stop_token& stop) {
          return leads() ? finish(stop, kind) : std::string();
        });
    written_ = write.get_future();
    committed_ = commit.get_future();
    if (!background) write();  // here, because it reads the device
    worker_ = std::jthread([write = std::move(write), commit = std::move(commit),
                            writes = background](const std::stop_token& stop) mutable {
      if (writes) write();
      commit(stop);
    });
    if (!background) wait();
  }

  /// On the first rank, if the newest checkpoint has the same frozen weights: its manifest, once
  /// the draft shares its files. Only files that this engine has written or read are trusted.
  std::optional<detail::Manifest> link_frozen(const std::string& loaded_from) {
    std::optional<detail::Manifest> linked;
    rank_.all_or_none("sharing the frozen weights", [&] {
      if (!leads() || history_.frozen.empty()) return;
      const std::vector<std::string> all = folder_.checkpoints();
      std::optional<detail::Manifest> newest;
      if (!all.empty()) newest = detail::readable_manifest(all.back());
      if (!newest || newest->history.frozen != history_.frozen) return;
      const auto was_read = [&](const auto& shard) {
        const std::string name = "/" + detail::shard_name(shard.first, /*frozen=*/true);
        std::error_code absent;
        return std::filesystem::equivalent(all.back() + name, loaded_from + name, absent);
      };
      const bool trusted = newest->history.legs.back().id == history_.legs.back().id ||
                           std::ranges::all_of(newest->frozen_shards, was_read);
      if (trusted && detail::link_frozen(draft_, all.back(), *newest)) linked = std::move(newest);
    });
    return linked;
  }

  std::string finish(const std::stop_token& stop, Save kind) {
    const std::optional<std::string> path =
        detail::commit_draft(folder_, draft_, rank_.mesh().size(), stop);
    detail::require(path.has_value(), "rank 0 does not see all ranks' files in ", draft_);
    if (kind == Save::regular) copier_.add(*path);
    try {
      const std::lock_guard lock(pruning_);
      committing_ = false;
      prune();
    } catch (const Error& error) {
      throw Error(detail::concat(error.what(), "; the new checkpoint ", *path, " is complete"));
    }
    return *path;
  }

  void prune() {
    for (const std::string& checkpoint : retention_.expendable(history_, proven_updates_)) {
      if (!copier_.needs(checkpoint)) folder_.remove(checkpoint);
    }
  }

  void try_to_prune() {
    try {
      if (leads()) prune();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next save tries, and reports it
    }
  }

  /// All ranks have written, so only slow storage can still hide a file.
  std::string await_commit() {
    if (committed_.wait_for(options_.storage_delay) != std::future_status::ready)
      worker_.request_stop();
    return committed_.get();
  }

  Rank<B>& rank_;
  detail::CheckpointFolder folder_;
  SaveOptions options_;
  std::shared_ptr<detail::FolderClaim> claim_;  // on the first rank
  // The worker thread prunes too. While it runs, `pruning_` guards the next four.
  std::mutex pruning_;
  detail::Retention retention_;
  detail::History history_;   // of the last save
  Index proven_updates_ = 0;  // checkpoints with fewer updates are known to be good
  bool committing_ = false;
  bool confirmed_ = true;
  detail::CheckpointCopier copier_;
  std::string draft_, last_;
  std::optional<std::chrono::steady_clock::time_point> all_written_;  // when `ready` first saw it
  std::shared_future<void> written_;  // valid from `save` until `wait`
  std::future<std::string> committed_;
  std::jthread worker_;  // last, so that it ends first
};

}  // namespace zeropar
