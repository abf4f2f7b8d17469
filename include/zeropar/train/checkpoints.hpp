#pragma once

#include <chrono>
#include <exception>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/comm/deadline.hpp"
#include "zeropar/io/checkpoint/copier.hpp"
#include "zeropar/train/engine_arrays.hpp"

namespace zeropar {

/// For a `CheckpointSaver`.
struct SaveOptions {
  /// How many checkpoints stay in the folder; 0 keeps all. One is deleted only after a newer one is
  /// whole, and not while it is being copied.
  int keep = 0;
  /// `save` then returns once each rank has copied its share to host memory.
  bool background = false;
  /// Gets each finished checkpoint's path on the first rank, on a thread of its own. If it throws,
  /// it is tried again after a pause that doubles. Its failure does not stop the run.
  std::function<void(const std::string& checkpoint)> copy{};
  int copy_attempts = 4;
  std::chrono::milliseconds copy_pause = std::chrono::seconds(5);
  /// How long shared storage may take to show one host's file to another.
  std::chrono::milliseconds storage_delay = std::chrono::seconds(90);
};

/// Saves checkpoints into a folder that all ranks share, and that no other job writes. All calls
/// are collective. If one fails, every rank gets the error, earlier checkpoints stay as they are,
/// and the engine can go on.
template <Backend B>
class CheckpointSaver {
 public:
  /// Creates the folder, and checks that every rank can write in it and is seen there.
  CheckpointSaver(Rank<B>& rank, const std::string& folder, const SaveOptions& options = {})
      : rank_(rank),
        folder_(folder),
        options_(options),
        copier_(options.copy, options.copy_attempts, options.copy_pause) {
    detail::require(options.keep >= 0 && options.copy_attempts >= 1,
                    "SaveOptions: keep cannot be negative, and copy_attempts must be at least 1");
    require_shared();
  }
  CheckpointSaver(const CheckpointSaver&) = delete;
  CheckpointSaver& operator=(const CheckpointSaver&) = delete;

  /// A save in the background still finishes if its peers do within `storage_delay`, but only
  /// `wait` tells whether it did. It also waits for the copies.
  ~CheckpointSaver() {
    if (!written_.valid() || write_failed()) return;
    // After an exception the peers may be gone, and the error must not wait long.
    const std::chrono::milliseconds patience =
        std::uncaught_exceptions() > 0 ? std::chrono::seconds(5) : options_.storage_delay;
    committed_.wait_for(std::min(patience, options_.storage_delay));
  }

  /// `model` is an `Engine`, a `ParallelModel` or a `ShardedOptimizer`. It first calls `wait`. The
  /// first rank's `position` is the one that is saved.
  template <class Model>
  void save(Model& model, const RunPosition& position) {
    save_state(detail::StateAccess::of(model), position);
  }

  /// Whether `wait` would return or throw at once; the same on every rank. It never waits for the
  /// storage. While a save is under way it waits for the device, and exchanges a few bytes.
  bool ready() {
    if (!written_.valid()) return true;
    if (on_any_rank(!is_ready(written_))) return false;
    if (on_any_rank(write_failed())) return true;
    const auto now = std::chrono::steady_clock::now();
    if (!all_written_) all_written_ = now;
    if (now - *all_written_ > options_.storage_delay) worker_.request_stop();
    return !on_any_rank(!is_ready(committed_));
  }

  /// Ends a save in the background, and throws if it failed. The checkpoint is completed whether or
  /// not this is called. Returns the last saved checkpoint's path.
  const std::string& wait() {
    if (!written_.valid()) return last_;
    try {
      rank_.all_or_none("writing a checkpoint", [&] { std::exchange(written_, {}).get(); });
      std::string path;
      rank_.all_or_none("finishing a checkpoint", [&] { path = await_commit(); });
      last_ = rank_.first_text(path, "a checkpoint's name");
    } catch (...) {
      worker_ = {};
      if (leads()) detail::CheckpointFolder::discard(draft_);
      throw;
    }
    worker_ = {};
    return last_;
  }

  /// Waits for the copies of finished saves, which may take longer than the ranks' deadline.
  void wait_for_copies() {
    while (on_any_rank(copier_.busy())) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }

  /// The copies that have failed for good since the last call. Not collective; only the first rank
  /// has any.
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

  void save_state(detail::TrainingState<B>& training, const RunPosition& position) {
    training.require_between_steps("saving a checkpoint");
    wait();
    detail::Manifest own;
    std::vector<detail::ShardArray> arrays;
    rank_.synchronize();
    rank_.all_or_none("preparing a checkpoint", [&] {
      own = detail::EngineArrays<B>(training).describe(position, arrays);
      detail::ManifestParser::parse(detail::manifest_text({position}), "the run's position");
      if (options_.background) detail::detach(arrays);
    });
    draft_ = make_draft();
    all_written_.reset();

    std::packaged_task<void()> write(
        [this, own = std::move(own), arrays = std::move(arrays)]() mutable {
          await_storage(draft_);
          detail::write_shard(draft_, rank_.index(), std::move(own), std::exchange(arrays, {}));
        });
    std::packaged_task<std::string(std::stop_token)> commit(
        [this](const std::stop_token& stop) { return leads() ? finish(stop) : std::string(); });
    written_ = write.get_future();
    committed_ = commit.get_future();
    if (!options_.background) write();  // here, because it reads the device
    worker_ = std::jthread([write = std::move(write), commit = std::move(commit),
                            writes = options_.background](const std::stop_token& stop) mutable {
      if (writes) write();
      commit(stop);
    });
    if (!options_.background) wait();
  }

  std::string finish(const std::stop_token& stop) {
    const std::optional<std::string> path =
        detail::commit_draft(folder_, draft_, rank_.mesh().size(), stop);
    detail::require(path.has_value(), "rank 0 does not see all ranks' files in ", draft_);
    copier_.add(*path);
    try {
      remove_oldest();
    } catch (const Error& error) {
      throw Error(detail::concat(error.what(), "; the new checkpoint ", *path, " is complete"));
    }
    return *path;
  }

  void remove_oldest() {
    const std::vector<std::string> all = folder_.checkpoints();
    for (Index i = 0; options_.keep > 0 && i < std::ssize(all) - options_.keep; ++i) {
      if (!copier_.needs(all[detail::to_size(i)])) folder_.remove(all[detail::to_size(i)]);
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
  detail::CheckpointCopier copier_;
  std::string draft_, last_;
  std::optional<std::chrono::steady_clock::time_point> all_written_;  // when `ready` first saw it
  std::shared_future<void> written_;  // valid from `save` until `wait`
  std::future<std::string> committed_;
  std::jthread worker_;  // last, so that it ends first
};

/// The checkpoint that was saved last in the folder `path`, or the one that `path` is, or nothing.
inline std::optional<std::string> find_checkpoint(const std::string& path) {
  const detail::CheckpointFolder folder(path);
  if (const std::vector<std::string> all = folder.checkpoints(); !all.empty()) return all.back();
  return folder.is_checkpoint() ? std::optional(path) : std::nullopt;
}

/// Where the run stood at `find_checkpoint(path)`, read without a model; for instance, to work out
/// the length of a schedule.
inline std::optional<RunPosition> find_position(const std::string& path) {
  const std::optional<std::string> found = find_checkpoint(path);
  if (!found) return std::nullopt;
  return detail::ManifestParser::read(*found + detail::manifest_name).position;
}

/// How much of a checkpoint is loaded.
enum class Restore : std::uint8_t {
  everything,
  weights,  // the optimizer, the counters and the loss scale stay as they are
};

namespace detail {

template <Backend B>
RunPosition load_checkpoint_into(TrainingState<B>& training, const std::string& path,
                                 Restore what) {
  training.require_between_steps("loading a checkpoint");
  Rank<B>& rank = training.rank();
  std::string within;  // hosts may know the folder by different paths
  rank.all_or_none("finding a checkpoint", [&] {
    if (rank.index() != 0) return;
    const std::optional<std::string> found = find_checkpoint(path);
    require(found.has_value(), path,
            is_folder(path) ? " has no complete checkpoint" : " is not a folder");
    within = found->substr(path.size());
  });
  const std::string chosen = path + rank.first_text(within, "a checkpoint's name");

  const EngineArrays<B> arrays(training);
  const bool with_optimizer = what == Restore::everything && arrays.has_optimizer();
  std::optional<CheckpointReader> reader;
  rank.all_or_none("opening a checkpoint", [&] {
    arrays.require_fitting(reader.emplace(chosen).manifest(), chosen + manifest_name,
                           with_optimizer);
  });
  const std::string first = rank.first_text(reader->manifest().checksum, "a checkpoint's checksum");
  // Checking first means reading twice, which a run that is only starting can do without.
  const bool is_new = rank.first_text(arrays.is_new() ? "" : "used", "an engine's age").empty();
  rank.all_or_none("checking a checkpoint", [&] {
    require(reader->manifest().checksum == first, chosen, manifest_name, " on rank ", rank.index(),
            " is not the one that rank 0 has; load from a folder that all hosts share");
    if (!is_new) arrays.verify(*reader, with_optimizer);
  });
  try {
    rank.all_or_none("reading a checkpoint", [&] { arrays.load(*reader, with_optimizer); });
  } catch (const Error& error) {
    if (!is_new)
      throw Error(concat(error.what(), "; it was whole a moment ago, so the model is half loaded"));
    training.together([&] { arrays.start_over(); });
    throw;
  }
  training.together([&] {
    training.state().publish();
    if (with_optimizer) arrays.restore(reader->manifest().counters);
  });
  if (training.awaits_pissa()) {
    const std::string& start = training.model().adapted().front().first_up->name;
    training.awaits_pissa() = !reader->manifest().parameters.contains(start);
  }
  return reader->manifest().position;
}

}  // namespace detail

/// Loads `find_checkpoint(path)` into whatever can be saved, under any layout and back
/// end, each rank reading only what it owns. Collective; every rank gets any error.
///
/// One that is damaged or does not fit changes nothing.
template <class Model>
RunPosition load_checkpoint(Model& model, const std::string& path,
                            Restore what = Restore::everything) {
  return detail::load_checkpoint_into(detail::StateAccess::of(model), path, what);
}

}  // namespace zeropar
