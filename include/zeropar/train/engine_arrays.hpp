#pragma once

// An engine's state as a checkpoint sees it: whole tensors by name, of which a rank has pieces.

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "zeropar/engine/training_state.hpp"
#include "zeropar/io/checkpoint/reader.hpp"
#include "zeropar/io/checkpoint/writer.hpp"

namespace zeropar::detail {

/// The elements of a parameter's tp shard that this rank saves, of those that it owns with others.
inline Range saved_elements(const OwnedPiece& owned) {
  const Range counted = owned.counted();
  const Index first = owned.local.begin + counted.begin - owned.offset;
  return counted.empty() ? Range{} : Range{first, first + counted.size()};
}

/// What decides the model's function, beside its weights.
inline std::map<std::string, std::string> defining_settings(const ModelDescription& model) {
  std::map<std::string, std::string> all;
  for (const SettingRecord& setting : model.settings()) {
    if (setting.kind != Setting::function) continue;
    std::string& value = all[setting.name];
    value += concat(value.empty() ? "" : ", ", setting.value);
  }
  if (const std::optional<LoraOptions>& lora = model.lora()) {
    all["LoRA rank"] = concat(lora->rank);
    all["LoRA tying"] = lora->tying == Tying::weight    ? "weight"
                        : lora->tying == Tying::adapter ? "adapter"
                                                        : "none";
    if (lora->mora) return all;  // It has no scale.
    all["LoRA alpha"] = concat(lora->alpha);
    all["LoRA rslora"] = lora->rank_stabilized ? "true" : "false";
  }
  return all;
}

inline bool has_fitting(const Manifest& saved, const ParameterRecord& record) {
  const auto found = saved.parameters.find(record.name);
  return found != saved.parameters.end() && found->second.shape == record.shape;
}

template <Backend B>
class EngineArrays {
 public:
  explicit EngineArrays(TrainingState<B>& training)
      : training_(training),
        rank_(training.rank()),
        state_(training.state()),
        plan_(training.update_plan()) {}

  /// This rank's part of a checkpoint. Each element is written by one rank, however it is
  /// replicated. The arrays read the engine's memory, and the streams must be idle.
  Manifest describe(const RunPosition& position, bool with_frozen,
                    std::vector<ShardArray>& arrays) const {
    training_.require_reference();
    state_.require_whole();
    Manifest own{position, counters(), plan_ != nullptr ? plan_->rule().name : "",
                 concat(rank_.mesh(), ",shards=", state_.setup().sharding.shards.size())};
    own.history = training_.lineage();
    own.settings = defining_settings(training_.model());
    const auto staging = std::make_shared<std::vector<float>>();
    for (const ParameterRecord& record : training_.model().parameters()) {
      if (!record.held || record.stages.front() != rank_.index(Axis::pp)) continue;
      if (!record.trainable && !with_frozen) continue;
      const OwnedPiece owned = state_.partition().owned_piece(record);
      const Range range = owned.counted();
      if (range.empty() || (!owned.flat.split && rank_.index(Axis::tp) != 0)) continue;
      const SavedPiece piece{rank_.index(), record.split_dim ? record.split : Range{0, 1},
                             saved_elements(owned)};
      own.parameters[record.name] = {record.shape, record.split_dim, arrays_of(record),
                                     {piece},      record.segments,  !record.trainable};
      for (int array = 0; array < arrays_of(record); ++array) {
        const Held held = held_array(owned.flat, array);
        const auto view = [&rank = rank_, held, range, staging](Index at,
                                                                Index count) -> const void* {
          if (held.tier == (B::is_host ? Tier::device : Tier::host))
            return held.at(range.begin + at);
          staging->resize(to_size(count));
          if (held.tier == Tier::disk) {
            auto* to = reinterpret_cast<std::byte*>(staging->data());
            held.file->visit(false, held.from(range.begin + at).start, count * size_of(held.dtype),
                             [to](const std::byte* from, Index done, Index bytes) {
                               std::copy_n(from, bytes, to + done);
                             });
            return to;
          }
          rank.stream().download(staging->data(), held.at(range.begin + at),
                                 count * size_of(held.dtype));
          rank.stream().synchronize();
          return staging->data();
        };
        arrays.push_back({record.name, array, held.dtype, range.size(), view});
      }
    }
    return own;
  }

  /// Throws, naming the first difference, unless `saved` is of this model and optimizer. The
  /// weights alone may be from before it had adapters, and their reference does not matter.
  void require_fitting(const Manifest& saved, const std::string& path, bool with_optimizer) const {
    const char* foreign = " describes another model's checkpoint: ";
    const char* cure = saved.format == 1
                           ? "; format 1 describes no run, so repeat the settings that the run had"
                           : "; give the model the settings that it was saved with";
    const ModelDescription& model = training_.model();
    for (const auto& [name, value] : defining_settings(model)) {
      const auto found = saved.settings.find(name);
      if (found == saved.settings.end()) continue;
      require(found->second == value, path, foreign, "its ", name, " is ", found->second, ", not ",
              value, cure);
    }
    for (const auto& entry : saved.parameters) {
      require(
          model.has(entry.first) || (!with_optimizer && entry.first.starts_with(reference_prefix)),
          path, foreign, "it has the unexpected parameter ", entry.first, cure);
    }
    for (const AdaptedLayer& layer : model.adapted()) {
      if (!layer.first_up || saved.parameters.contains(layer.first_up->name)) continue;
      require(training_.awaits_pissa() && !saved.parameters.contains(layer.adapter.up->name), path,
              " is not of a PiSSA run, so it must have no adapters, and come before start_pissa");
    }
    for (const ParameterRecord& record : model.parameters()) {
      const auto found = saved.parameters.find(record.name);
      if (record.may_be_unsaved && !has_fitting(saved, record)) continue;
      if (found == saved.parameters.end() && !record.is_of_base_model() && !with_optimizer)
        continue;
      require(found != saved.parameters.end(), path, foreign, "it lacks the parameter ",
              record.name, cure);
      require(found->second.shape == record.shape, path, foreign, "its ", record.name, " is ",
              found->second.shape, ", not ", record.shape, cure);
      if (!with_optimizer || !record.trainable) continue;
      require(has_rule_of(saved) && found->second.arrays == arrays_of(record), path, " has ",
              found->second.arrays - 1, " states of ",
              saved.optimizer.empty() ? "no optimizer" : saved.optimizer, " for ", record.name,
              ", but this run needs ", arrays_of(record) - 1, " of ", plan_->rule().name,
              "; load the weights alone, with --weights-only (Restore::weights)");
    }
  }

  /// Throws what `load` would, and changes nothing.
  void verify(CheckpointReader& reader, bool with_optimizer) const {
    for (const ParameterRecord& record : training_.model().parameters()) {
      if (!record.held || !has_fitting(reader.manifest(), record)) continue;
      const Range owned = state_.partition().owned_piece(record).local;
      for (int array = 0; array < (with_optimizer ? arrays_of(record) : 1); ++array) {
        record.shard_map().for_each_run(owned, [&](Index /*local*/, Index first, Index count) {
          reader.read(record.name, array, first, count, nullptr);
        });
      }
    }
  }

  /// Each rank reads what it owns. The weights must be published afterwards.
  void load(CheckpointReader& reader, bool with_optimizer) const {
    for (const ParameterRecord& record : training_.model().parameters()) {
      if (!record.held || !has_fitting(reader.manifest(), record)) continue;
      for (int array = 0; array < (with_optimizer ? arrays_of(record) : 1); ++array) {
        const Held states =
            array > 0 ? held_array(state_.partition().flat_of(record), array) : Held{};
        state_.load(
            record,
            [&](Index first, Index count, float* to) {
              reader.read(record.name, array, first, count, to);
            },
            states);
      }
    }
  }

  /// Whether all it holds follows from its seed, so that `start_over` can undo a load.
  bool is_new() const {
    return !state_.has_loaded() && training_.read_step_state().attempted_steps == 0;
  }

  void start_over() const {
    const auto zeros = [](Index /*first*/, Index count, float* to) {
      std::fill_n(to, count, 0.0F);
    };
    for (const ParameterRecord& record : training_.model().parameters()) {
      if (!record.held) continue;
      state_.initialize(record, training_.noise_seed());
      for (int array = 1; array < arrays_of(record); ++array)
        state_.load(record, zeros, held_array(state_.partition().flat_of(record), array));
    }
  }

  void restore(const SavedCounters& saved) const {
    kernels::StepState step = training_.read_step_state();
    step.applied_updates = saved.applied_updates;
    step.attempted_steps = saved.attempted_steps;
    step.steps_stuck = 0;
    if (saved.loss_scale && training_.loss_scale().dynamic) {
      step.next_loss_scale = std::max(*saved.loss_scale, training_.loss_scale().minimum);
      step.clean_steps = saved.clean_steps;
      step.overflows_tolerated = static_cast<int>(saved.overflows_tolerated);
    }
    training_.resume(step, saved.seed);
  }

  bool has_optimizer() const { return plan_ != nullptr; }

 private:
  bool has_rule_of(const Manifest& saved) const {
    const std::string_view name = plan_->rule().name;
    return saved.optimizer == name ||
           (saved.format == 1 && saved.optimizer == unnamed_rule && name.starts_with(unnamed_rule));
  }

  int arrays_of(const ParameterRecord& record) const {
    return 1 + (plan_ != nullptr && record.trainable ? plan_->rule().rule_for(record).states : 0);
  }

  Held held_array(const Flat& flat, int array) const {
    return array == 0 ? state_.master(flat) : plan_->shard_of(flat).states[to_size(array - 1)];
  }

  SavedCounters counters() const {
    const kernels::StepState step = training_.read_step_state();
    return {step.applied_updates,
            step.attempted_steps,
            training_.noise_seed(),
            training_.loss_scale().dynamic ? std::optional(step.next_loss_scale) : std::nullopt,
            step.clean_steps,
            step.overflows_tolerated};
  }

  TrainingState<B>& training_;
  Rank<B>& rank_;
  ShardedState<B>& state_;
  const UpdatePlan<B>* plan_;  // null for a model with no optimizer
};

}  // namespace zeropar::detail
