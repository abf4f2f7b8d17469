#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/engine/layout.hpp"
#include "zeropar/engine/loss_ledger.hpp"
#include "zeropar/engine/report.hpp"
#include "zeropar/io/checkpoint/history.hpp"
#include "zeropar/optim/lr_feeder.hpp"
#include "zeropar/zero/updater.hpp"

namespace zeropar {

/// A source of named tensors to load, such as a `Safetensors` folder. `shape(name)` throws if the
/// name is unknown. `read(name, first, count, to)` writes `count` elements of the flattened tensor,
/// from element `first` on, as fp32.
template <class Source>
concept WeightSource = requires(const Source& source, const std::string& name, Index n, float* to) {
  { source.shape(name) } -> std::convertible_to<Shape>;
  source.read(name, n, n, to);
};

namespace detail {

/// Weights, gradients, the optimizer and the counters of a run, known by parameter records alone.
/// The engine and `ShardedOptimizer` differ only in where the gradients come from.
template <Backend B>
class TrainingState {
 public:
  /// `options` are complete: see `with_policy`. `states` is that of the optimizer to come, if it is
  /// known. The weights are left for the caller to write.
  TrainingState(Rank<B>& rank, const ModelDescription& model, const EngineOptions& options,
                StageChoice<B> stage, int states)
      : rank_(rank),
        model_(model),
        micro_batches_(*options.micro_batches),
        max_skipped_(options.max_skipped),
        seed_(options.seed),
        settings_{options.clip, options.clip_order, *options.loss_scale},
        state_(rank, model.parameters(), stage, options.zero, states),
        step_state_(rank.memory().allocate(bytes_of<kernels::StepState>, Use::buffers)),
        rates_(rank, step_state()),
        ledger_(rank),
        reporter_(rank) {
    rates_.set(options.lr_schedule);
    kernels::StepState first{};
    first.loss_scale = first.next_loss_scale = settings_.loss_scale.initial;
    together([&] { resume(first, seed_); });
  }
  TrainingState(const TrainingState&) = delete;
  TrainingState& operator=(const TrainingState&) = delete;
  ~TrainingState() { rank_.drain(); }

  void attach(const UpdateRule<B>& rule);

  Rank<B>& rank() const { return rank_; }
  const ModelDescription& model() const { return model_; }
  int micro_batches() const { return micro_batches_; }
  ShardedState<B>& state() { return state_; }
  LossLedger<B>& ledger() { return ledger_; }
  LrFeeder<B>& rates() { return rates_; }
  const UpdatePlan<B>* update_plan() const { return updater_ ? &updater_->plan() : nullptr; }
  const LossScale& loss_scale() const { return settings_.loss_scale; }
  const std::uint64_t& noise_seed() const { return seed_; }
  Lineage& lineage() { return lineage_; }
  Index& max_skipped() { return max_skipped_; }
  bool& awaits_pissa() { return awaits_pissa_; }
  bool& awaits_reference() { return awaits_reference_; }
  void require_reference() const {
    require(!awaits_reference_,
            "EngineOptions keeps a reference; call take_reference once the weights are loaded");
  }
  kernels::StepState* step_state() const { return step_state_.data<kernels::StepState>(); }
  StepReport report() { return reporter_.report(step_state(), ledger_.names()); }

  /// The report of a training step. Throws, on every rank alike, once the run is stuck.
  StepReport report_step() {
    StepReport result = report();
    const Index stuck = max_skipped_ > 0 ? reporter_.steps_stuck() : 0;
    require(
        stuck == 0 || stuck < max_skipped_, "the gradients have not been finite for ", stuck,
        " steps", loss_scale().dynamic ? " at the least loss scale" : "",
        ", and no update was applied; check the weights and the data, or lower the learning rate",
        loss_scale().dynamic ? ", or train in bf16, which has fp32's range" : "");
    return result;
  }

  kernels::StepState read_step_state() {
    kernels::StepState state{};
    rank_.stream().download(&state, step_state(), bytes_of<kernels::StepState>);
    rank_.stream().synchronize();
    return state;
  }

  void resume(const kernels::StepState& state, std::uint64_t seed) {
    rank_.stream().upload(step_state(), &state, bytes_of<kernels::StepState>);
    seed_ = seed;
    rates_.restart();
  }

  /// Runs work that all ranks do in lockstep. If it throws here, the peers cannot go on, so the
  /// job ends; with no peers only the step is lost.
  template <class Work>
  void together(const Work& work) {
    try {
      work();
    } catch (...) {
      if (rank_.mesh().size() > 1) rank_.abort(std::current_exception());
      rank_.drain();
      open_ = false;
      throw;
    }
  }

  // ---- Whole parameters

  /// The first call is collective, and later ones do nothing.
  void finish_loading() {
    if (state_.is_loading()) together([&] { state_.end_loading(model_.parameters(), seed_); });
  }

  HostTensor<float> gradient(const ParameterRecord& record) {
    require_between_steps("reading a gradient");
    HostTensor<float> values = state_.gradient(record);
    const float scale = read_step_state().loss_scale;
    for (float& value : values) value /= scale;
    return values;
  }

  template <WeightSource Source>
  void load(const Source& source, const std::vector<std::string>& names) {
    require_between_steps("loading weights");
    for (const std::string& name : names) require_shape(model_.find(name), source.shape(name));
    for (const std::string& name : names) note_write(model_.find(name));
    together([&] {
      for (const std::string& name : names) {
        state_.load(model_.find(name), [&](Index first, Index count, float* to) {
          source.read(name, first, count, to);
        });
      }
      state_.publish();
    });
  }

  void assign(const ParameterRecord& record, const HostTensor<float>& values) {
    require_between_steps("assigning weights");
    require_shape(record, values.shape());
    note_write(record);
    if (!record.held) return;
    together([&] {
      state_.load(record, [&](Index first, Index count, float* to) {
        std::copy_n(values.data() + first, count, to);
      });
      state_.publish(&state_.partition().flat_of(record));
    });
  }

  // ---- A step

  /// From reduced gradients to new weights.
  void update() {
    const Phase<B> phase(rank_.stream(), phases::update);
    ledger_.close(step_state(), updater_->measure(ledger_.totals(), step_state()));
    updater_->update(step_state(), ledger_.totals(), rates_.table());
  }

  /// For a loop that the caller drives. Weights can be used from here on.
  void open_step() {
    if (std::exchange(open_, true)) return;
    ledger_.open();
    state_.storage().begin_step(true);
  }

  /// The micro-batches that such a step has had so far.
  int passes() const { return open_ ? ledger_.passes() : 0; }

  void require_room_for_pass() const {
    require(passes() < micro_batches_, "the step has had its ", micro_batches_,
            " micro-batches; call step, or ask for more with Accumulate<N> or micro_batches");
  }

  void add_pass(const Loss& loss, float own_weight = 0.0F) {
    ledger_.add_pass(loss, micro_batches_, own_weight);
    ledger_.add_sums(loss);
  }

  void begin_backward() { state_.storage().begin_backward(passes() == micro_batches_); }

  StepReport close_step() {
    require(passes() > 0, "step has no gradients to apply; run a backward pass first");
    together([&] {
      state_.storage().end_step();
      if (micro_batches_ > 1) updater_->correct(&ledger_.running()->correction);
      rates_.before_step();
      update();
    });
    open_ = false;
    return report_step();
  }

  void require_between_steps(const char* action) const {
    require(passes() == 0, action, " must wait for the step, which has gradients of ", passes(),
            " micro-batches pending; call step first");
  }

  /// Drops every copy of the weights that was made for use since the last step.
  void forget_copies() {
    state_.storage().begin_step(false);
    state_.storage().end_step();
    open_ = false;
  }

 private:
  void note_write(const ParameterRecord& record) {
    if (record.is_reference) {
      lineage_.frozen.clear();  // The weights that the run started from are still the same.
    } else if (!record.trainable) {
      lineage_.replace_frozen(record.name);
    }
  }

  static void require_shape(const ParameterRecord& record, const Shape& given) {
    require(given == record.shape, "the parameter ", record.name, " is ", record.shape,
            ", but the tensor to load into it is ", given);
  }

  Rank<B>& rank_;
  const ModelDescription& model_;
  int micro_batches_;
  Index max_skipped_;
  std::uint64_t seed_;
  UpdateSettings settings_;
  ShardedState<B> state_;
  std::optional<Updater<B>> updater_;
  Buffer step_state_;
  LrFeeder<B> rates_;
  LossLedger<B> ledger_;
  Reporter<B> reporter_;
  Lineage lineage_;
  bool open_ = false;
  bool awaits_pissa_ = model_.lora() && model_.lora()->pissa;
  bool awaits_reference_ = model_.has_references() && !DryBackend<B>;
};

template <Backend B>
void TrainingState<B>::attach(const UpdateRule<B>& rule) {
  rule.validate(model_.parameters());
  together([&] {
    require_same_optimizer(rank_, model_, rule);
    updater_.emplace(state_, model_.parameters(), rule, settings_);
  });
  if (!rates_.has_schedule()) rates_.set(rule.grouping.lr);
}

/// The way to the state of a model, an engine or an optimizer, for the library's other parts.
struct StateAccess {
  template <class Owner>
  static auto& of(Owner& owner) {
    if constexpr (requires { owner.update_plan(); }) {
      return owner;
    } else {
      return owner.training();
    }
  }

  /// For an owner that keeps copies of some of the state.
  template <class Owner>
  static void after_load([[maybe_unused]] Owner& owner) {
    if constexpr (requires { owner.after_load(); }) owner.after_load();
  }
};

}  // namespace detail
}  // namespace zeropar
