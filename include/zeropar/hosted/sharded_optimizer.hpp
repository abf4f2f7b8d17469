#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/hosted/caller_writes.hpp"
#include "zeropar/hosted/first_values.hpp"
#include "zeropar/hosted/gradient_intake.hpp"
#include "zeropar/zero/borrowed_weights.hpp"

namespace zeropar {

/// ZeRO over the caller's own weights and gradients. Made by `shard_optimizer`.
///
/// It works in order on the rank's stream. All ranks make the same calls, except that below stage 3
/// a rank's gradients may come in any order, or not at all. Ranks that differ so must call
/// `end_backward` before the next collective of their own.
template <Backend B>
class ShardedOptimizer {
 public:
  /// `options` are complete: see `with_policy`.
  ShardedOptimizer(Rank<B>& rank, const detail::UpdateRule<B>& rule, EngineOptions options,
                   detail::StageChoice<B> stage, const std::vector<BorrowedParameter>& parameters)
      : parts_(std::make_unique<Parts>(rank)) {
    Parts& p = *parts_;
    rank.all_or_none("registering parameters", [&] {
      require_applicable(rank.mesh(), options);
      p.registry.fill(p.model, parameters, rank.device(), stage.borrows, rule.most_states());
    });
    // With a size of its own, a bucket is never cut short by what a rank happens to hold.
    options.zero.reduce_bucket = options.zero.reduce_bucket.value_or(average_block(p.model));
    detail::lay_out(rank, p.model, options, DType::fp32);
    p.training.emplace(rank, p.model, options, stage, rule.fewest_states()).attach(rule);
    p.intake.emplace(*p.training, p.registry);
    p.acquired.resize(parameters.size());
    p.training->together([&] { detail::take_first_values(*p.training, p.registry); });
  }

  /// Announces one micro-batch's gradients: those of this rank's mean `loss`, times the loss scale,
  /// where the mean is over a `weight` of samples or tokens. With a weight of 0 none is read. A
  /// step has up to the policy's count of micro-batches.
  void begin_backward(float weight = 1.0F, float loss = 0.0F) {
    parts_->intake->begin(weight, loss);
  }

  /// The same for a loss on the device, which is read in the order of the rank's stream.
  void begin_backward_at(float weight, const float* loss) {
    detail::require_usable(rank().device(), loss, 1, DType::fp32, "loss", "a micro-batch");
    parts_->intake->begin(weight, 1.0F, loss);
  }

  /// The gradient is complete. Later work on the rank's stream may overwrite it, unless a tied name
  /// that was registered with the same gradient is still to come.
  void ready(std::string_view name) {
    const BorrowedParameter& given = parts_->registry[name].given;
    detail::require(given.gradient != nullptr, name,
                    " was registered with no gradient, so ready needs a pointer to it");
    ready(name, given.gradient);
  }

  /// The same for one that lies elsewhere. Null if this rank has none.
  void ready(std::string_view name, const void* gradient) {
    parts_->intake->ready(parts_->registry.index_of(name), gradient);
  }

  /// Gradients that have not come count as zero. `begin_backward` and `step` imply it.
  void end_backward() { parts_->intake->end(); }

  /// A whole micro-batch at once, from the registered gradients.
  void add_gradients(float weight = 1.0F, float loss = 0.0F) {
    const auto& entries = parts_->registry.entries();
    for (const auto& entry : entries) {
      detail::require(!entry.record->trainable || entry.given.gradient != nullptr, entry.given.name,
                      " was registered with no gradient; use begin_backward and ready");
    }
    begin_backward(weight, loss);
    for (std::size_t e = entries.size(); e-- > 0;) {
      if (entries[e].record->trainable) parts_->intake->ready(e, entries[e].given.gradient);
    }
  }

  /// Applies the weighted mean of the gradients of all micro-batches and ranks.
  StepReport step() {
    tell(&Observer::before, Change::step);
    require_released("step");
    end_backward();
    detail::adopt_caller_writes(rank(), parts_->training->state());
    StepReport report = parts_->training->close_step();
    tell(&Observer::after, Change::step);
    return report;
  }

  /// For a backward pass that has failed halfway. A lone rank forgets the step's gradients, and any
  /// other ends the job. It throws `cause`.
  void abandon_step(const std::exception_ptr& cause) {
    parts_->training->together([&] { std::rethrow_exception(cause); });
  }

  /// Gathers a block's weights at stage 3, for `data` until `release`. Below it both only check.
  void acquire(std::string_view block) {
    Parts& p = *parts_;
    const std::vector<std::size_t>& members = p.registry.members_of(block);
    detail::require(!p.acquired[members[0]], "the block ", block, " is already acquired");
    p.training->together([&] {
      p.training->open_step();
      for (const std::size_t e : members)
        p.acquired[e] = p.training->state().storage().value(*p.registry.entries()[e].record);
    });
  }

  void release(std::string_view block) {
    const std::vector<std::size_t>& members = parts_->registry.members_of(block);
    detail::require(parts_->acquired[members[0]].has_value(), "the block ", block,
                    " is not acquired");
    for (const std::size_t e : members) parts_->acquired[e].reset();
  }

  /// The weights of a parameter whose block is acquired. `T` must have the size of its dtype.
  template <class T>
  const T* data(std::string_view name) const {
    const std::size_t index = parts_->registry.index_of(name);
    const BorrowedParameter& given = parts_->registry.entries()[index].given;
    detail::require(bytes_of<T> == size_of(given.dtype), name, " is in ", given.dtype,
                    ", not in a type of ", sizeof(T), " bytes");
    detail::require(parts_->acquired[index].has_value(), name, " lies in the block ", given.block,
                    ", which is not acquired");
    return parts_->acquired[index]->template data<T>();
  }

  /// What to multiply the coming step's losses by. Reading a dynamic one waits for the stream.
  float loss_scale() const {
    const LossScale& rule = parts_->training->loss_scale();
    return rule.dynamic ? parts_->training->read_step_state().next_loss_scale : rule.initial;
  }
  /// The same for kernels, always at this address.
  const float* loss_scale_on_device() const {
    return &parts_->training->step_state()->next_loss_scale;
  }

  /// For the steps from now on, in place of any schedule.
  void set_lr(float lr) { parts_->training->rates().set(lr); }

  /// How many updates the registered moments have seen, for bias correction and the schedule.
  void set_updates(Index updates) {
    detail::require(updates >= 0, "the number of updates cannot be ", updates);
    detail::TrainingState<B>& state = between_steps();
    detail::kernels::StepState counters = state.read_step_state();
    counters.applied_updates = counters.attempted_steps = updates;
    state.resume(counters, state.noise_seed());
  }

  // Between steps, as those of an `Engine`.
  HostTensor<float> weights(std::string_view name) {
    return between_steps().state().weights(record(name));
  }
  HostTensor<float> gradient(std::string_view name) {
    return between_steps().gradient(record(name));
  }
  void assign(std::string_view name, const HostTensor<float>& values) {
    tell(&Observer::before, Change::weights);
    between_steps().assign(record(name), values);
    tell(&Observer::after, Change::weights);
  }
  template <WeightSource Source>
  void load(const Source& source) {
    std::vector<std::string> names;
    for (const ParameterRecord& each : parts_->model.parameters()) {
      if (!each.may_be_unsaved) names.push_back(each.name);
    }
    tell(&Observer::before, Change::weights);
    between_steps().load(source, names);
    tell(&Observer::after, Change::weights);
  }

  Rank<B>& rank() const { return parts_->training->rank(); }

  /// For the library's own adapters.
  void observe(detail::StateObserver* observer) { parts_->observer = observer; }

 private:
  friend struct detail::StateAccess;
  using Observer = detail::StateObserver;
  using Change = Observer::Change;

  struct Parts {
    explicit Parts(Rank<B>& rank)
        : model(detail::SequenceSplit{rank.mesh(), rank.index(Axis::cp)}, rank.index(),
                DType::fp32) {}

    detail::ModelDescription model;
    detail::Registry registry;
    std::optional<detail::TrainingState<B>> training;
    std::optional<detail::GradientIntake<B>> intake;
    std::vector<std::optional<Buffer>> acquired;  // by entry
    Observer* observer = nullptr;
  };

  static void require_applicable(const Mesh& mesh, const EngineOptions& options) {
    detail::require(mesh.pp == 1 && mesh.ep == 1,
                    "shard_optimizer knows no stages or experts, but the mesh is ", mesh);
    detail::require(
        !options.lora && options.recompute.region.value_or(Region::none) == Region::none,
        "shard_optimizer runs no layers, so it can neither add LoRA nor recompute");
  }

  static Index average_block(const detail::ModelDescription& model) {
    Index elements = 0;
    int blocks = 1;
    for (const ParameterRecord& each : model.parameters()) {
      elements +=
          each.trainable ? each.shape.elements() / (each.split_dim ? model.mesh().tp : 1) : 0;
      blocks = std::max(blocks, each.unit + 1);
    }
    return elements / blocks;
  }

  const ParameterRecord& record(std::string_view name) const {
    return *parts_->registry[name].record;
  }

  void require_released(const char* action) const {
    for (std::size_t e = 0; e < parts_->acquired.size(); ++e) {
      detail::require(!parts_->acquired[e], action, " cannot go on while the block ",
                      parts_->registry.entries()[e].given.block, " is acquired; release it first");
    }
  }

  void tell(void (Observer::*moment)(Change), Change change) const {
    if (parts_->observer != nullptr) (parts_->observer->*moment)(change);
  }

  // For checkpoints.
  detail::TrainingState<B>& training() const {
    tell(&Observer::before, Change::checkpoint);
    return between_steps();
  }
  void after_load() const { tell(&Observer::after, Change::checkpoint); }

  /// For what reads or writes whole parameters. The caller may have changed its weights.
  detail::TrainingState<B>& between_steps() const {
    constexpr const char* action = "reading or writing the optimizer's state";
    require_released(action);
    parts_->training->require_between_steps(action);
    parts_->training->forget_copies();
    detail::adopt_caller_writes(rank(), parts_->training->state());
    return *parts_->training;
  }

  std::unique_ptr<Parts> parts_;  // on the heap, so that moving this moves no record
};

namespace detail {

/// Without accumulation, stage 1 reduces what stage 2 does.
template <class ThePolicy, Backend B>
StageChoice<B> stage_for_caller(const EngineOptions& options) {
  const int stage = *options.zero_stage;
  require(stage >= 0 && stage <= 3, "the ZeRO stage must be 0, 1, 2 or 3, not ", stage);
  constexpr int fixed = ThePolicy::zero_stage;
  if constexpr (fixed == 3) {
    return choose_stage<B, 3>();
  } else {
    if constexpr (fixed == dynamic) {
      if (stage == 3) return choose_stage<B, 3>();
    }
    if constexpr (fixed != 2) {
      if (stage == 0 || (stage == 1 && *options.micro_batches > 1))
        return choose_borrowing_stage<B, false>(stage);
    }
    return choose_borrowing_stage<B, true>(2);
  }
}

}  // namespace detail

/// Shards `optimizer` over the caller's `parameters`, listed alike on every rank and best in the
/// order of the forward pass. All ranks start from the values of the first. Of the policy's
/// precision it takes only the default loss scale. Collective; every rank gets any error.
template <class ThePolicy, Backend B, class Optimizer = AdamW>
ShardedOptimizer<B> shard_optimizer(Rank<B>& rank, const Optimizer& optimizer,
                                    const std::vector<BorrowedParameter>& parameters,
                                    const EngineOptions& options = {}) {
  const EngineOptions complete = detail::with_policy<ThePolicy>(options);
  return {rank, detail::update_rule<B>(optimizer), complete,
          detail::stage_for_caller<ThePolicy, B>(complete), parameters};
}

}  // namespace zeropar
