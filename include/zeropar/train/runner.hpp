#pragma once

#include <functional>
#include <span>

#include "zeropar/nn/scope.hpp"
#include "zeropar/train/batch.hpp"
#include "zeropar/train/loss_ledger.hpp"
#include "zeropar/train/options.hpp"
#include "zeropar/train/report.hpp"
#include "zeropar/zero/sharded_optimizer.hpp"

namespace zeropar::detail {

/// The training step, compiled once per back end. It never sees the model's type or the policy.
template <Backend B>
class Runner {
 public:
  using Fields = std::span<const DeviceField>;
  using LossFunction = std::function<Loss(Context<B>&, Fields)>;

  Runner(Rank<B>& rank, const ModelDescription& model, const AdamW& rule,
         const EngineOptions& options, DType dtype, StageChoice<B> stage, int micro_batches)
      : rank_(rank),
        micro_batches_(micro_batches),
        state_(rank, model.parameters(), dtype, stage, options.zero),
        optimizer_(rank, state_, rule, options.clip),
        context_(rank, state_.storage()),
        batch_(rank),
        ledger_(rank),
        step_state_(allocate_cleared(rank, bytes_of<kernels::StepState>, Use::buffers)),
        reporter_(rank) {
    set_learning_rate(rule.lr);
    together([&] {
      for (const ParameterRecord& record : model.parameters())
        state_.initialize(record, options.seed);
      state_.publish();
    });
  }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() { rank_.drain(); }

  Rank<B>& rank() const { return rank_; }
  ShardedState<B>& state() { return state_; }
  int micro_batches() const { return micro_batches_; }
  StepReport report() { return reporter_.report(step_state()); }

  void set_learning_rate(float lr) {
    require_finite_nonnegative(lr, "the learning rate");
    rank_.stream().run(kernels::Fill{&step_state()->learning_rate, 1, lr});
  }

  StepReport step(std::span<const HostField> fields, const LossFunction& loss_of) {
    const typename B::ProfileRange range("zeropar step");
    together([&] {
      batch_.stage(fields, micro_batches_);
      train(batch_, loss_of);
    });
    return report();
  }

  float evaluate(std::span<const HostField> fields, const LossFunction& loss_of) {
    together([&] {
      ledger_.open();
      infer(fields, micro_batches_, [&](Fields micro) {
        const Loss loss = loss_of(context_, micro);
        ledger_.add_weights(loss);
        ledger_.add_sums(loss);
      });
      ledger_.share_weights();
      ledger_.share_sums();
      ledger_.close(step_state());
    });
    return report().loss();
  }

  /// Calls `body` on the whole batch at once, with no gradients.
  void predict(std::span<const HostField> fields,
               const std::function<void(Context<B>&, Fields)>& body) {
    together([&] { infer(fields, 1, [&](Fields all) { body(context_, all); }); });
  }

  /// Runs work that all ranks do in lockstep. If it throws here, the peers cannot go on, so the
  /// job ends; an engine with no peers stays usable.
  template <class Work>
  void together(const Work& work) {
    try {
      work();
    } catch (...) {
      if (rank_.mesh().size() > 1) rank_.abort(std::current_exception());
      rank_.drain();
      context_.begin(Pass::evaluate);
      batch_.release();
      throw;
    }
    batch_.release();
  }

  /// Issues a step's work on the device, and nothing else, so that it can be captured.
  void train(const StagedBatch<B>& batch, const LossFunction& loss_of) {
    ledger_.open();
    // The first backward pass needs the weight of the whole step. The first micro-batch gives its
    // own during its forward pass, so without accumulation nothing runs twice.
    context_.begin(Pass::weigh);
    for (int micro = 1; micro < micro_batches_; ++micro) {
      ledger_.add_weights(loss_of(context_, batch[micro]));
    }
    for (int micro = 0; micro < micro_batches_; ++micro) {
      state_.storage().begin_micro_batch(micro == 0, micro + 1 == micro_batches_);
      forward(loss_of, batch[micro], micro == 0);
      const typename B::ProfileRange range("backward");
      context_.run_backward();
      state_.storage().end_micro_batch();
    }
    const typename B::ProfileRange range("update");
    optimizer_.measure(ledger_.totals());
    ledger_.share_sums();
    ledger_.close(step_state());
    optimizer_.update(step_state(), ledger_.totals());
  }

  /// Throws what `train` would about the batch, without touching the device.
  void check(const StagedBatch<B>& batch, const LossFunction& loss_of) {
    context_.begin(Pass::check);
    for (int micro = 0; micro < micro_batches_; ++micro) loss_of(context_, batch[micro]);
  }

 private:
  kernels::StepState* step_state() const { return step_state_.data<kernels::StepState>(); }

  void forward(const LossFunction& loss_of, Fields micro, bool first) {
    const typename B::ProfileRange range("forward");
    context_.begin(Pass::train);
    const Loss loss = loss_of(context_, micro);
    if (first) {
      ledger_.add_weights(loss);
      ledger_.share_weights();
    }
    ledger_.add_sums(loss);
    ledger_.seed(loss, context_);
  }

  template <class Body>
  void infer(std::span<const HostField> fields, int micro_batches, const Body& body) {
    batch_.stage(fields, micro_batches);
    context_.begin(Pass::evaluate);
    for (int micro = 0; micro < micro_batches; ++micro) {
      state_.storage().begin_evaluation();
      body(batch_[micro]);
      state_.storage().end_evaluation();
    }
  }

  Rank<B>& rank_;
  int micro_batches_;
  ShardedState<B> state_;
  ShardedOptimizer<B> optimizer_;
  Context<B> context_;
  StagedBatch<B> batch_;
  LossLedger<B> ledger_;
  Buffer step_state_;
  Reporter<B> reporter_;
};

}  // namespace zeropar::detail
