#pragma once

// What the tests of checkpoints share.

#include <functional>
#include <mutex>
#include <set>

#include "support/temp_folder.hpp"
#include "support/tower.hpp"
#include "zeropar/train/checkpoints.hpp"

namespace zeropar {

extern template class CheckpointSaver<Cpu>;
extern template class detail::EngineArrays<Cpu>;
extern template RunPosition detail::load_checkpoint_into(detail::TrainingState<Cpu>&,
                                                         const std::string&, Restore);

}  // namespace zeropar

namespace test {

using Rank = zp::Rank<zp::Cpu>;
using TrainingState = zp::detail::TrainingState<zp::Cpu>;
using Saver = zp::CheckpointSaver<zp::Cpu>;

template <class Engine>
TrainingState& training_of(Engine& engine) {
  return zp::detail::StateAccess::of(engine);
}

/// An engine's whole state, taken from its memory and not by way of any checkpoint code. All ranks
/// add their parts to one; read it after they have ended.
struct State {
  Named weights{}, moments{};  // the latter as "<parameter> <0 or 1>"
  Index applied_updates = -1, attempted_steps = -1;

  /// It checks that the replicas of an element have the same bits.
  void add(TrainingState& training);
  bool operator==(const State& other) const;
};

using TowerEngine = zp::Engine<AnyLayout<>, zp::Cpu, Tower>;

struct TowerSize {
  Index layers = 2, size = 6;
  bool bias = true;
};

void with_tower(const Layout& layout, const std::function<void(Rank&, TowerEngine&)>& body,
                const TowerSize& size = {}, const zp::AnyOptimizer& optimizer = zp::AdamW{});

/// Steps [first, last) of the one run that a tower of the default size makes.
void train_tower(TowerEngine& engine, Index first, Index last);

/// That run's state after so many steps, with no checkpoint involved.
State tower_after(const Layout& layout, Index steps);

/// What loading `path` gives to a tower that was seeded differently.
std::pair<Index, State> load_tower(const Layout& layout, const std::string& path);

std::string contents_of(const std::string& path);
void overwrite(const std::string& path, const std::string& contents);

/// The contents of all files below a folder, by relative path.
std::map<std::string, std::string> files_in(const std::string& folder);

using Names = std::set<std::string>;
/// But for the lock of a live or killed job.
Names names_in(const std::string& folder);

}  // namespace test
