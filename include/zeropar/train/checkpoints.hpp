#pragma once

// These functions find and load checkpoints. This header also includes `CheckpointSaver`.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "zeropar/train/checkpoint_saver.hpp"
#include "zeropar/train/prebuilt_saver.hpp"

namespace zeropar {

/// Returns the newest checkpoint in the folder `path`, or `path` itself if it is a checkpoint, or
/// nothing.
inline std::optional<std::string> find_checkpoint(const std::string& path) {
  const detail::CheckpointFolder folder(path);
  if (const std::vector<std::string> all = folder.checkpoints(); !all.empty()) return all.back();
  return folder.is_checkpoint() ? std::optional(path) : std::nullopt;
}

/// Returns the run's position as stored in `find_checkpoint(path)`. It needs no model, so you can
/// use it to work out the length of a schedule first.
inline std::optional<RunPosition> find_position(const std::string& path) {
  const std::optional<std::string> found = find_checkpoint(path);
  if (!found) return std::nullopt;
  return detail::ManifestParser::read(*found + detail::manifest_name).position;
}

/// Returns the `SaveOptions::description` stored in `find_checkpoint(path)`, or an empty map.
inline std::map<std::string, std::string> find_description(const std::string& path) {
  const std::optional<std::string> found = find_checkpoint(path);
  if (!found) return {};
  return detail::ManifestParser::read(*found + detail::manifest_name).description;
}

/// Chooses how much of a checkpoint to load.
enum class Restore : std::uint8_t {
  everything,
  weights,  // the optimizer, the counters and the loss scale stay as they are
};

namespace detail {

inline std::string require_checkpoint(const std::string& path) {
  const std::optional<std::string> found = find_checkpoint(path);
  require(found.has_value(), path,
          is_folder(path) ? " has no complete checkpoint" : " is not a folder");
  return *found;
}

template <Backend B>
RunPosition load_checkpoint_into(TrainingState<B>& training, const std::string& path,
                                 Restore what) {
  training.require_between_steps("loading a checkpoint");
  Rank<B>& rank = training.rank();
  std::string within;  // hosts may know the folder by different paths
  rank.all_or_none("finding a checkpoint", [&] {
    if (rank.index() != 0) return;
    within = require_checkpoint(path).substr(path.size());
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
    if (!is_new) {
      training.lineage() = {};
      throw Error(concat(error.what(), "; it was whole a moment ago, so the model is half loaded"));
    }
    training.together([&] { arrays.start_over(); });
    throw;
  }
  training.together([&] {
    training.state().publish();
    if (with_optimizer) arrays.restore(reader->manifest().counters);
  });
  note_load(training.lineage(), training.model(), reader->manifest(), with_optimizer);
  training.lineage().loaded_from = chosen;
  training.lineage().stored_updates = training.read_step_state().applied_updates;
  const bool resumes_reference =
      what == Restore::everything &&
      reader->manifest().parameters.contains(training.model().parameters().back().name);
  training.awaits_reference() = training.model().has_references() && !resumes_reference;
  if (training.awaits_pissa()) {
    const std::string& start = training.model().adapted().front().first_up->name;
    training.awaits_pissa() = !reader->manifest().parameters.contains(start);
  }
  return reader->manifest().position;
}

RunPosition load_checkpoint_into(PrebuiltOptimizer& optimizer, const std::string& path,
                                 Restore what);

}  // namespace detail

/// Loads `find_checkpoint(path)` into an `Engine`, a `ParallelModel` or a `ShardedOptimizer`, and
/// returns the saved position. The layout and back end may differ from those that saved it. Each
/// rank reads only its own shards. All ranks must call this together, and all get any error.
///
/// If the checkpoint is damaged, or belongs to a model with other parameters or settings, this
/// throws and changes nothing.
template <class Model>
RunPosition load_checkpoint(Model& model, const std::string& path,
                            Restore what = Restore::everything) {
  RunPosition position = detail::load_checkpoint_into(detail::StateAccess::of(model), path, what);
  detail::StateAccess::after_load(model);
  return position;
}

}  // namespace zeropar
