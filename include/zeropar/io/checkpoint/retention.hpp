#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/io/checkpoint/folder.hpp"
#include "zeropar/io/checkpoint/manifest_json.hpp"

namespace zeropar::detail {

/// Decides which of a folder's checkpoints a run may delete. Those are only the ones that its own
/// state was trained on from, and never the newest or the last good one.
///
/// A checkpoint counts as good once the run has applied a later update, since that shows that its
/// weights gave finite gradients. `updates` is how many the run has applied.
class Retention {
 public:
  Retention(const CheckpointFolder& folder, int keep) : folder_(folder), keep_(keep) {}

  std::string last_good(const History& run, Index updates) {
    for (const Own& own : newest_first(run)) {
      if (own.updates < updates) return own.path;
    }
    return {};
  }

  /// Oldest first.
  std::vector<std::string> expendable(const History& run, Index updates) {
    const std::string good = last_good(run, updates);
    std::vector<std::string> paths;
    int regular = 0;
    bool newest = true;
    for (const Own& own : newest_first(run)) {
      const bool wanted = !own.interim && (keep_ == 0 || regular++ < keep_);
      if (!wanted && !newest && own.path != good) paths.insert(paths.begin(), own.path);
      newest = false;
    }
    return paths;
  }

 private:
  struct Own {
    std::string path;
    Leg leg;
    Index updates;
    bool interim;
  };

  std::vector<Own> newest_first(const History& run) {
    std::vector<Own> all;
    std::map<std::string, Own> present;
    for (const std::string& path : folder_.checkpoints()) {
      if (!known_.contains(path)) {
        const std::optional<Manifest> m = readable_manifest(path);
        if (!m) continue;
        known_[path] = {path, m->history.legs.back(), m->counters.applied_updates, m->interim};
      }
      const Own& own = present[path] = known_[path];
      if (run.follows(own.leg)) all.insert(all.begin(), own);
    }
    known_.swap(present);
    return all;
  }

  const CheckpointFolder& folder_;
  int keep_;
  std::map<std::string, Own> known_;  // by path, so that each manifest is read once
};

/// Throws if the newest checkpoint in `folder` is not of this run. A resume from the folder would
/// otherwise continue whichever run saved last.
/// Format 1 does not name its run, so such a checkpoint counts as another's unless it is `excused`.
inline void require_own_folder(const std::string& folder, const History& run,
                               bool excused = false) {
  const std::vector<std::string> all = CheckpointFolder(folder).checkpoints();
  if (all.empty()) return;
  const std::optional<Manifest> newest = readable_manifest(all.back());
  require(newest && (newest->history.is_same_run(run) || (excused && newest->format == 1)), folder,
          " has the checkpoints of another run; resume that run, or choose another folder");
}

}  // namespace zeropar::detail
