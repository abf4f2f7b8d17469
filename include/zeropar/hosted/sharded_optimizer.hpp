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

/// A ZeRO optimizer for weights and gradients that your own code computes. Create one with
/// `shard_optimizer`. Its work is ordered on the rank's stream.
///
/// All ranks must make the same calls, with one exception: below stage 3, a rank may report its
/// gradients in any order, or omit some. If ranks differ in this way, they must call `end_backward`
/// before they run a collective of their own.
template <Backend B>
class ShardedOptimizer {
 public:
  /// Use `shard_optimizer` instead. `options` must already include the policy's settings.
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

  /// Starts one micro-batch's backward pass. `loss` is this rank's mean loss over `weight` samples
  /// or tokens, and the gradients that follow must be those of `loss * loss_scale()`. If this rank
  /// has no samples, pass a weight of 0; its gradient buffers are then not read. A step may have at
  /// most the policy's number of micro-batches.
  void begin_backward(float weight = 1.0F, float loss = 0.0F) {
    parts_->intake->begin(weight, loss);
  }

  /// Like `begin_backward`, but `loss` points to device memory, which is read on the rank's stream.
  void begin_backward_at(float weight, const float* loss) {
    detail::require_usable(rank().device(), loss, 1, DType::fp32, "loss", "a micro-batch");
    parts_->intake->begin(weight, 1.0F, loss);
  }

  /// Reports that a parameter's gradient is complete. Later work on the rank's stream may overwrite
  /// the gradient, unless a tied name with the same gradient pointer has yet to be reported.
  void ready(std::string_view name) {
    const BorrowedParameter& given = parts_->registry[name].given;
    detail::require(given.gradient != nullptr, name,
                    " was registered with no gradient, so ready needs a pointer to it");
    ready(name, given.gradient);
  }

  /// Reports a gradient at the given address. Pass null if this rank has none for the parameter.
  void ready(std::string_view name, const void* gradient) {
    parts_->intake->ready(parts_->registry.index_of(name), gradient);
  }

  /// Ends the micro-batch. Gradients that were not reported count as zero. `begin_backward` and
  /// `step` also end an open micro-batch.
  void end_backward() { parts_->intake->end(); }

  /// Adds one micro-batch in a single call, reading every gradient from its registered address.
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

  /// Updates the weights with the weighted mean of the gradients of all micro-batches and ranks.
  StepReport step() {
    tell(&Observer::before, Change::step);
    require_released("step");
    end_backward();
    detail::adopt_caller_writes(rank(), parts_->training->state());
    StepReport report = parts_->training->close_step();
    tell(&Observer::after, Change::step);
    return report;
  }

  /// Call this if a backward pass failed partway. It rethrows `cause`. With a single rank it
  /// discards the step's gradients; with several it aborts the job.
  void abandon_step(const std::exception_ptr& cause) {
    parts_->training->together([&] { std::rethrow_exception(cause); });
  }

  /// Makes a block's weights available through `data` until `release`. Stage 3 gathers them here;
  /// the other stages need no communication.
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

  /// Returns the weights of a parameter whose block is acquired. `T` must have its dtype's size.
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

  /// Returns the factor by which to multiply the next step's losses. With a dynamic loss scale,
  /// this waits for the stream.
  float loss_scale() const {
    const LossScale& rule = parts_->training->loss_scale();
    return rule.dynamic ? parts_->training->read_step_state().next_loss_scale : rule.initial;
  }
  /// Returns the device address of the loss scale, for your kernels. The address never changes.
  const float* loss_scale_on_device() const {
    return &parts_->training->step_state()->next_loss_scale;
  }

  /// Sets a constant learning rate for all later steps, replacing any schedule.
  void set_lr(float lr) { parts_->training->rates().set(lr); }

  /// Sets the number of updates already applied to the registered moments. Bias correction and the
  /// schedule continue from there.
  void set_updates(Index updates) {
    detail::require(updates >= 0, "the number of updates cannot be ", updates);
    detail::TrainingState<B>& state = between_steps();
    detail::kernels::StepState counters = state.read_step_state();
    counters.applied_updates = counters.attempted_steps = updates;
    state.resume(counters, state.noise_seed());
  }

  // The next four work like those of an `Engine`. Call them only between steps.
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

  /// The library's own adapters, such as the one for LibTorch, use this to learn of state changes.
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

/// Creates a ZeRO optimizer for your own `parameters`. Every rank must list them in the same order,
/// ideally that of the forward pass. All replicas start from the first one's values. The policy's
/// precision only chooses the default loss scale. All ranks must call this together, and all get
/// any error.
template <class ThePolicy, Backend B, class Optimizer = AdamW>
ShardedOptimizer<B> shard_optimizer(Rank<B>& rank, const Optimizer& optimizer,
                                    const std::vector<BorrowedParameter>& parameters,
                                    const EngineOptions& options = {}) {
  const EngineOptions complete = detail::with_policy<ThePolicy>(options);
  return {rank, detail::update_rule<B>(optimizer), complete,
          detail::stage_for_caller<ThePolicy, B>(complete), parameters};
}

}  // namespace zeropar
