#pragma once

// Which run a model's state belongs to, and where its weights came from.

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// What one engine did between loading a checkpoint, or starting, and its next load.
struct Leg {
  std::string id;
  Index saves = 0;

  bool operator==(const Leg&) const = default;
};

struct History {
  /// Those that led to this state, in order. The first one's id is the run's identity.
  std::vector<Leg> legs{};
  /// The identity of the weights that the run started from, by the prefix of their names. Weights
  /// that are not listed started at random, or were given tensor by tensor.
  std::map<std::string, std::string> start{};
  /// Equal in all checkpoints that have the same frozen weights. Empty if none has these.
  std::string frozen{};

  bool is_same_run(const History& other) const {
    return !legs.empty() && !other.legs.empty() && legs.front().id == other.legs.front().id;
  }

  /// Whether this state is the one at the end of `earlier`, or was trained on from it. After a
  /// resume from the middle of a run, that is not so for the run's later checkpoints.
  bool follows(const Leg& earlier) const {
    return std::any_of(legs.begin(), legs.end(), [&](const Leg& leg) {
      return leg.id == earlier.id && leg.saves >= earlier.saves;
    });
  }

  /// The frozen parameter of this name has other values now.
  void replace_frozen(const std::string& name) {
    const std::string mark = ", with frozen weights replaced";
    frozen.clear();
    for (auto& [prefix, identity] : start) {
      if (name.starts_with(prefix) && !identity.ends_with(mark)) identity += mark;
    }
  }
};

/// A live model's history. Only the first rank's is ever stored.
struct Lineage : History {
  std::string engine{};  // an id of this very engine; empty until it is needed
  bool owns_last_leg = false;
  std::string loaded_from{};  // the last checkpoint that was read, and so found to be whole
  Index stored_updates = 0;   // at the last save or load
};

}  // namespace zeropar::detail
