#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "zeropar/engine/staged_batch.hpp"
#include "zeropar/engine/training_state.hpp"
#include "zeropar/ops/autocast.hpp"
#include "zeropar/pipeline/executor.hpp"

namespace zeropar::detail {

/// A result in fp32: this cp rank's part, which is empty on all stages but the one that made it.
struct Prediction {
  Buffer values;
  Shape shape;
};

/// The training step, compiled once per back end. It never sees the model's type or the policy.
template <Backend B>
class Runner : public TrainingState<B> {
  using Base = TrainingState<B>;

 public:
  using Fields = std::span<const DeviceField>;
  using LossFunction = std::function<Loss(Context<B>&, Fields)>;
  using Predictor = std::function<Prediction(Context<B>&, Fields)>;

  /// `autocaster` is null for other precisions.
  Runner(Rank<B>& rank, ModelDescription& model, const EngineOptions& options,
         const Autocaster<B>* autocaster, StageChoice<B> stage, int states)
      : Runner(rank, model, options, autocaster, stage, states,
               lay_out(rank, model, options,
                       autocaster != nullptr ? autocaster->dtype : model.dtype())) {}
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() { rank_.drain(); }

  StagedBatch<B> make_batch() const { return {rank_, model_.dtype()}; }
  Context<B>& context() { return context_; }

  /// For a graph, which has their addresses.
  void keep_gradients_in_place() { drops_gradients_ = false; }

  void require_started() {
    require(!this->awaits_pissa(),
            "LoraOptions asks for PiSSA; call start_pissa once the weights are loaded");
    this->require_reference();
    this->state().require_loaded();
  }

  StepReport step(std::span<const HostField> fields, const LossFunction& loss_of);

  Averages evaluate(std::span<const HostField> fields, const LossFunction& loss_of) {
    this->require_reference();
    together([&] {
      batch_.stage(fields, this->micro_batches(), model_.sequence());
      run_micro_batches(evaluation_, Pass::evaluate, batch_, loss_of);
      this->ledger().close(this->step_state(), false);
    });
    return this->report().averages();
  }

  /// The whole result of `predictor` on the whole batch at once, with no gradients. With a
  /// `hook`, every cp rank runs whole sequences.
  HostTensor<float> predict(std::span<const HostField> fields, const Predictor& predictor,
                            SequenceHook<B>* hook = nullptr) {
    HostTensor<float> result;
    this->state().require_loaded();
    together([&] {
      if (hook != nullptr) context_.use(model_.sequence().unsplit(), hook);
      batch_.stage(fields, 1, context_.sequence());
      Prediction prediction;
      const auto forward = [&](int /*micro*/) {  // once for each chunk of this stage
        Prediction made = call(predictor, batch_, 0, false);
        if (!prediction.values) prediction = std::move(made);
      };
      if (executor_.pipelined()) {
        begin_trace(Pass::check, 0);
        forward(0);
      }
      storage().begin_step(false);
      executor_.run(prediction_, Pass::evaluate, std::ref(forward));
      storage().end_step();
      result = assemble(prediction);
    });
    return result;
  }

  /// For a whole step, evaluation or prediction.
  template <class Work>
  void together(const Work& work) {
    this->require_between_steps("another use of the model");
    try {
      Base::together(work);
    } catch (...) {
      executor_.reset();
      end_call();
      throw;
    }
    end_call();
  }

  /// Issues a step's work on the device, and nothing else, so that it can be captured.
  void train(const StagedBatch<B>& batch, const LossFunction& loss_of) {
    context_.noise().begin_step(batch.rows());
    run_micro_batches(training_, Pass::train, batch, loss_of);
    this->update();
  }

  /// Throws what `train` would about a micro-batch, without touching the device.
  Loss check(const StagedBatch<B>& batch, const LossFunction& loss_of, int micro) {
    context_.begin_forward(Pass::check);
    return call(loss_of, batch, micro, true);
  }

  /// The user's function on one micro-batch, within a forward pass that has begun.
  template <class Function>
  auto call(const Function& function, const StagedBatch<B>& batch, int micro, bool training,
            std::uint32_t first_draw = 0) {
    context_.state().noise = {training, batch[micro].front().first_row, first_draw};
    context_.state().peer_rows = batch.peer_rows(micro);
    auto result = function(context_, batch[micro]);
    if (training) context_.state().recomputation.require_found(model_.recomputed());
    context_.end_forward();
    return result;
  }

 private:
  Runner(Rank<B>& rank, const ModelDescription& model, const EngineOptions& options,
         const Autocaster<B>* autocaster, StageChoice<B> stage, int states,
         const PipelineSchedule& schedule)
      : Base(rank, model, options, stage, states),
        rank_(rank),
        model_(model),
        training_(schedule, rank.index(Axis::pp), [](PipelineAction) { return true; }),
        evaluation_(schedule, rank.index(Axis::pp), is_forward),
        prediction_(schedule, rank.index(Axis::pp),
                    [](PipelineAction a) { return is_forward(a) && a.micro_batch == 0; }),
        context_(rank, storage(), model.sequence(), {rank, this->step_state(), this->noise_seed()},
                 autocaster),
        executor_(context_, storage(), schedule),
        batch_(make_batch()),
        uses_fp8_(options.fp8) {
    this->state().begin_loading();
    if (!options.awaits_weights) this->finish_loading();
  }

  Storage& storage() { return this->state().storage(); }

  void end_call() {
    batch_.release();
    context_.use(model_.sequence(), nullptr);
  }

  static bool is_forward(PipelineAction a) { return a.kind == PipelineAction::Kind::forward; }

  void begin_trace(Pass pass, int micro) {
    context_.begin_forward(pass);
    if (executor_.pipelined()) context_.crossings().trace(executor_.route(micro));
  }

  void run_micro_batches(const Program& program, Pass pass, const StagedBatch<B>& batch,
                         const LossFunction& loss_of) {
    this->state().require_loaded();
    const bool training = pass == Pass::train;
    LossLedger<B>& ledger = this->ledger();
    ledger.open();
    // The first backward pass needs the weight of the whole step. Without a pipeline the first
    // micro-batch gives its own during its forward pass, so without accumulation nothing runs
    // twice.
    const bool pipelined = executor_.pipelined();
    for (int micro = pipelined ? 0 : 1; micro < this->micro_batches(); ++micro) {
      begin_trace(Pass::weigh, micro);
      ledger.add_weights(call(loss_of, batch, micro, training));
    }
    if (pipelined) ledger.share_weights();
    const auto forward = [&](int micro) {
      const Loss loss = call(loss_of, batch, micro, training);
      if (!pipelined && micro == 0) {
        ledger.add_weights(loss);
        ledger.share_weights();
      }
      ledger.add_sums(loss, micro);
      if (training) ledger.seed(loss, context_, this->step_state());
    };
    const bool keeps_weights = uses_fp8_ && training && this->state().partition().elements() == 0;
    const Fp8Memory::Step in_fp8(context_.fp8(), keeps_weights ? model_.parameters().size() : 0,
                                 uses_fp8_ && rank_.gpu_bytes() > 0);
    storage().begin_step(training);
    executor_.run(program, pass, std::ref(forward));
    storage().end_step();
  }

  /// Each owner puts its part into a tensor of -0, the one value that no sum is changed by.
  HostTensor<float> assemble(const Prediction& prediction) {
    const Shape& shape = prediction.shape;
    HostTensor<float> result(shape.with(Roles{}));
    if (result.size() == 0) return result;
    const Buffer whole = rank_.memory().template allocate<float>(result.size());
    typename B::Stream& stream = rank_.stream();
    stream.run(kernels::Fill{whole.data<float>(), result.size(), -0.0F});
    const SequenceSplit& split = context_.sequence();
    const bool copy = split.split_dim(shape) == Roles::none && rank_.index(Axis::cp) > 0;
    if (prediction.values && !copy)
      copy_positions(stream, split, shape, bytes_of<float>, whole, prediction.values,
                     Towards::whole);
    for (const Axis axis : {Axis::cp, Axis::pp}) {
      rank_.communicate(axis, {Collective::Kind::all_reduce, whole.data(), whole.data(),
                               result.size(), DType::fp32, "a prediction"});
    }
    stream.download(result.data(), whole.data(), result.size() * bytes_of<float>);
    stream.synchronize();
    return result;
  }

  Rank<B>& rank_;
  const ModelDescription& model_;
  Program training_, evaluation_, prediction_;
  Context<B> context_;
  Executor<B> executor_;
  StagedBatch<B> batch_;
  bool uses_fp8_;
  // With accumulation they are back before the peak. A lone rank outlives a failed step, and may
  // then be asked for them.
  bool drops_gradients_ = this->micro_batches() == 1 && rank_.mesh().size() > 1;
};

template <Backend B>
StepReport Runner<B>::step(std::span<const HostField> fields, const LossFunction& loss_of) {
  const Phase<B> phase(rank_.stream(), phases::step);
  require_started();
  together([&] {
    if (drops_gradients_) storage().drop_gradients();
    batch_.stage(fields, this->micro_batches(), model_.sequence());
    this->rates().before_step();
    train(batch_, loss_of);
  });
  return this->report_step();
}

/// Shared, so that its destructor too is compiled only here.
template <Backend B>
std::shared_ptr<Runner<B>> make_runner(Rank<B>& rank, ModelDescription& model,
                                       const EngineOptions& options,
                                       const Autocaster<B>* autocaster, StageChoice<B> stage,
                                       int states) {
  return std::make_shared<Runner<B>>(rank, model, options, autocaster, stage, states);
}

}  // namespace zeropar::detail
