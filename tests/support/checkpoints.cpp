#include "support/checkpoints.hpp"

#include <limits>

template class zeropar::CheckpointSaver<zeropar::Cpu>;
template class zeropar::detail::EngineArrays<zeropar::Cpu>;
template zeropar::RunPosition zeropar::detail::load_checkpoint_into(TrainingState<Cpu>&,
                                                                    const std::string&, Restore);

namespace test {

void State::add(TrainingState& training) {
  static std::mutex mutex;
  const zp::detail::kernels::StepState step = training.read_step_state();
  const std::lock_guard lock(mutex);
  bool alike = applied_updates < 0 ||
               (applied_updates == step.applied_updates && attempted_steps == step.attempted_steps);
  applied_updates = step.applied_updates;
  attempted_steps = step.attempted_steps;
  for (const zp::ParameterRecord& record : training.model().parameters()) {
    if (!record.held) continue;
    const zp::detail::OwnedPiece piece = training.state().partition().owned_piece(record);
    const auto place = [&](Named& all, const std::string& name, const zp::detail::Held& held) {
      const auto [entry, added] = all.try_emplace(name, record.shape);
      Floats& whole = entry->second;
      if (added) std::fill(whole.begin(), whole.end(), std::numeric_limits<float>::quiet_NaN());
      zp::detail::visit_dtype(held.dtype, [&]<class T>(T) {
        for (Index i = 0; i < piece.local.size(); ++i) {
          const float value = zp::to_float(*reinterpret_cast<const T*>(held.at(piece.offset + i)));
          float& known = whole[record.shard_map().global(piece.local.begin + i)];
          alike = alike && (std::isnan(known) || known == value);
          known = value;
        }
      });
    };
    place(weights, record.name, training.state().master(piece.flat));
    const auto* plan = training.update_plan();
    for (int s = 0; plan != nullptr && record.trainable && s < plan->rule().rule_for(record).states;
         ++s) {
      place(moments, concat(record.name, " ", s),
            plan->shard_of(piece.flat).states[zp::detail::to_size(s)]);
    }
  }
  CHECK(alike);
}

bool State::operator==(const State& other) const {
  return !weights.empty() && std::isfinite(total_norm(weights)) &&
         same_bits(weights, other.weights) && same_bits(moments, other.moments) &&
         applied_updates == other.applied_updates && attempted_steps == other.attempted_steps;
}

void with_tower(const Layout& layout, const std::function<void(Rank&, TowerEngine&)>& body,
                const TowerSize& size, const zp::AnyOptimizer& optimizer) {
  with_engine<Tower>(layout, optimizer, body, size.layers, size.size, size.bias);
}

void train_tower(TowerEngine& engine, Index first, Index last) {
  static const auto batches = regression_batches({4, TowerSize().size}, {4, TowerSize().size}, 7);
  for (Index step = first; step < last; ++step) {
    const Regression& batch = batches[zp::detail::to_size(step) % batches.size()];
    engine.step(my_share(batch, engine.rank()), regression_loss);
  }
}

State tower_after(const Layout& layout, Index steps) {
  State state;
  with_tower(layout, [&](Rank&, TowerEngine& engine) {
    train_tower(engine, 0, steps);
    state.add(training_of(engine));
  });
  return state;
}

std::pair<Index, State> load_tower(const Layout& layout, const std::string& path) {
  Layout reseeded = layout;
  reseeded.options.seed = 77;
  std::pair<Index, State> loaded;
  with_tower(reseeded, [&](Rank& rank, TowerEngine& engine) {
    const Index step = zp::load_checkpoint(engine, path).step;
    if (rank.index() == 0) loaded.first = step;
    loaded.second.add(training_of(engine));
  });
  return loaded;
}

std::string contents_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  REQUIRE_MESSAGE(file.good(), path);
  return {std::istreambuf_iterator<char>(file), {}};
}

void overwrite(const std::string& path, const std::string& contents) {
  std::filesystem::remove(path);  // ext4 flushes a file that is truncated and written again
  std::ofstream(path, std::ios::binary) << contents;
}

std::map<std::string, std::string> files_in(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    files[entry.path().lexically_relative(folder)] =
        entry.is_directory() ? "" : contents_of(entry.path());
  }
  return files;
}

Names names_in(const std::string& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename());
  names.erase(".zeropar-lock");
  return names;
}

}  // namespace test
